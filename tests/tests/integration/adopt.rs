//! `outbox.adopt()`: an application's own outbox table.

use outbox_tests::Stack;
use tokio_postgres::error::SqlState;

use crate::capture::{dump_and_restore, events};
use crate::emit::bare;

const TABLE: &str = "
    CREATE TABLE outbox_events (
        id text PRIMARY KEY, aggregate_type text DEFAULT 'Order', aggregate_id text DEFAULT '1',
        event_type varchar(20) DEFAULT 'Placed', payload jsonb DEFAULT '{}', status text DEFAULT 'PENDING',
        created_at timestamptz DEFAULT now());";

#[tokio::test]
async fn rows_of_the_usual_tables_arrive_with_their_ids_and_bytes() {
    let stack = Stack::start().await;
    let _relay = stack.relay().spawn();
    stack
        .db
        .run(
            r#"CREATE TABLE a (id uuid, aggregatetype varchar(9), aggregateid varchar(9), type varchar(9), payload jsonb);
            CREATE TABLE "B b" ("eventId" char(26), "aggregateType" text, "aggregateId" bigint, "eventType" text, body json,
                trace text, version int, at timestamptz, meta jsonb);
            CREATE DOMAIN document AS text;
            CREATE TABLE c (id bigserial, aggregate_type text, aggregate_id uuid, event_type text, payload document)
                PARTITION BY RANGE (id);
            CREATE TABLE d (n int, blob bytea);
            SELECT outbox.adopt('a'), outbox.adopt('c'),
                outbox.adopt('"B b"', schema_version => 'version', headers => '{"traceId": "trace", "at": "at"}', headers_from => 'meta'),
                outbox.adopt('d', id => 'n', aggregate_type => '''D''', aggregate_id => 'n / 10', event_type => '''Made''', payload => 'blob');
            CREATE TABLE c_all PARTITION OF c DEFAULT;
            INSERT INTO a VALUES ('00000000-0000-4000-8000-000000000001', 'A', '1', 'Made', '{"b":1.10,"a":[]}');
            DELETE FROM a;
            SET LOCAL TimeZone = 'Asia/Seoul';
            INSERT INTO "B b" VALUES ('01ARZ3NDEKTSV4RRFFQ69G5FAV', 'B', 2, 'Made', ' {"b":1,  "a":2}', 't-1', 3, '2026-01-01 00:00Z', '{"tenant": "x"}');
            SET LOCAL outbox.traceparent = '00-ab-cd-01';
            INSERT INTO c VALUES (DEFAULT, 'C', NULL, NULL, '<é/>');
            INSERT INTO d VALUES (41, '\x00ff'), (42, NULL)"#,
        )
        .await;

    let records = stack.delivered().await;
    let seen: Vec<_> = records.iter().map(|record| (record.id(), record.key(), record.value.as_deref())).collect();
    assert_eq!(
        seen,
        [
            ("00000000-0000-4000-8000-000000000001", "1", Some(r#"{"a": [], "b": 1.10}"#.as_bytes())),
            ("01ARZ3NDEKTSV4RRFFQ69G5FAV", "2", Some(br#" {"b":1,  "a":2}"#)),
            ("1", "1", Some("<é/>".as_bytes())),
            ("41", "4", Some(&[0, 255])),
            ("42", "4", None),
        ]
    );
    let headers = ["schemaVersion", "traceId", "at", "tenant", "traceparent"].map(|name| records[1].header(name));
    assert_eq!(headers, [Some("3"), Some("t-1"), Some("2026-01-01T00:00:00+00:00"), Some("x"), None]);
    assert_eq!(records[2].header("traceparent"), Some("00-ab-cd-01"));
}

#[tokio::test]
async fn old_rows_are_sent_only_when_asked_and_then_first() {
    let (_postgres, db) = bare("UTF8").await;
    db.run(TABLE).await;
    db.run(
        "INSERT INTO outbox_events (id, event_type, status, created_at) VALUES ('late', 'Placed', 'PENDING', '2026-01-02'),
             ('early', 'Placed', 'PENDING', '2026-01-01'), ('sent', 'Placed', 'SENT', now()), ('other', 'Paid', 'PENDING', now())",
    )
    .await;
    let options =
        "condition => $$event_type LIKE 'Pla%'$$, backfill => $$status = 'PENDING'$$, mark => $$status = '100%'$$";
    assert_eq!(db.one::<i64>(&format!("SELECT outbox.adopt('outbox_events', {options}, dry_run => true)")).await, 2);
    db.run("INSERT INTO outbox_events (id, status) VALUES ('unseen', 'SENT')").await;
    assert_eq!(db.one::<i64>("SELECT outbox.adopt('outbox_events')").await, 0);
    assert_eq!(events(&db, "id").await, "");

    assert_eq!(db.one::<i64>(&format!("SELECT outbox.adopt('outbox_events', {options})")).await, 2);
    db.run("INSERT INTO outbox_events (id, event_type) VALUES ('new', 'Placed'), ('left', 'Paid')").await;
    db.run(
        "INSERT INTO outbox_events (id) VALUES ('new') ON CONFLICT DO NOTHING; UPDATE outbox_events SET payload = '1'",
    )
    .await;
    db.run("SELECT outbox.unadopt('outbox_events'); INSERT INTO outbox_events (id) VALUES ('after')").await;
    assert_eq!(events(&db, "id").await, "early\nlate\nnew");
    assert_eq!(db.text("SELECT id FROM outbox_events WHERE status = '100%' ORDER BY id").await, "early\nlate\nnew");
    assert_eq!(db.text("SELECT count(*) FROM pg_proc WHERE pronamespace = 'outbox_adopted'::regnamespace").await, "0");
}

#[tokio::test]
async fn a_role_that_may_only_insert_sees_one_row_inserted_also_after_a_restore() {
    let (postgres, db) = bare("UTF8").await;
    db.run("CREATE ROLE owner LOGIN; CREATE ROLE app LOGIN; CREATE ROLE dba LOGIN IN ROLE outbox_admin, owner").await;
    db.run("GRANT CREATE ON SCHEMA public TO owner").await;
    let owner = postgres.database("postgres", "owner");
    owner.run(&TABLE.replace(");", ") PARTITION BY LIST (id);")).await;
    owner.run("CREATE TABLE rest PARTITION OF outbox_events DEFAULT; GRANT INSERT ON outbox_events TO app").await;
    owner.run("INSERT INTO outbox_events (id) VALUES ('old')").await;
    postgres.database("postgres", "dba").run("SELECT outbox.adopt('outbox_events', delete_rows => true)").await;
    owner.run("CREATE TABLE ones PARTITION OF outbox_events FOR VALUES IN ('1')").await;

    let restored = dump_and_restore(&postgres).await;
    for (name, db) in [("postgres", &db), ("restored", &restored)] {
        let app = postgres.database(name, "app").connect().await;
        assert_eq!(app.execute("INSERT INTO outbox_events (id) VALUES ('1')", &[]).await.unwrap(), 1);
        db.run("ALTER TABLE outbox_events ALTER event_type TYPE text, ADD note text, DROP status").await;
        app.run("INSERT INTO outbox_events (id) VALUES ('2')").await;
        assert_eq!(events(db, "id").await, "1\n2");
        assert_eq!(db.text("SELECT id FROM outbox_events").await, "old");

        let function = db.text("SELECT DISTINCT tgfoid::regproc FROM pg_trigger WHERE tgname = '_outbox_adopt'").await;
        db.run("GRANT USAGE ON SCHEMA outbox_adopted TO app").await;
        let forgery = format!(
            "CREATE TEMP TABLE t (); CREATE TRIGGER t AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION {function}()"
        );
        assert_eq!(app.error(&forgery).await.code(), &SqlState::INSUFFICIENT_PRIVILEGE);
    }
    let refused = owner.error("ALTER TABLE outbox_events RENAME payload TO body").await;
    assert_eq!(refused.message(), "the events of public.outbox_events need the column \"payload\"");
}

#[tokio::test]
async fn a_row_that_moves_to_another_partition_is_sent_once() {
    let (_postgres, db) = bare("UTF8").await;
    db.run(&TABLE.replace(" PRIMARY KEY", "").replace(");", ") PARTITION BY LIST (status);")).await;
    db.run(
        "CREATE TABLE pending PARTITION OF outbox_events FOR VALUES IN ('PENDING');
         CREATE TABLE done PARTITION OF outbox_events DEFAULT;
         SELECT outbox.adopt('outbox_events');
         INSERT INTO outbox_events (id) VALUES ('a'), ('b');
         UPDATE outbox_events SET status = 'SENT';
         DELETE FROM outbox_events WHERE id = 'a';
         INSERT INTO outbox_events (id) VALUES ('c');
         DELETE FROM outbox_events WHERE id = 'c';
         INSERT INTO outbox_events (id) VALUES ('c');
         SELECT outbox.adopt('outbox_events', backfill => $$status = 'PENDING'$$, mark => $$status = 'SENT'$$);
         INSERT INTO outbox_events (id) VALUES ('d'), ('e')",
    )
    .await;
    // The application inserted c twice, and the backfill asked for it once more.
    assert_eq!(events(&db, "id").await, "a\nb\nc\nc\nc\nd\ne");
    assert_eq!(db.text("SELECT id FROM done ORDER BY id").await, "b\nc\nd\ne");
}

#[tokio::test]
async fn the_owners_rights_reach_no_other_table() {
    let (_postgres, db) = bare("UTF8").await;
    db.run(TABLE).await;
    db.run(
        "SELECT outbox.adopt('outbox_events', delete_rows => true); CREATE TABLE other AS SELECT 1; CREATE ROLE heir",
    )
    .await;
    let function = db
        .text("SELECT proname FROM pg_proc JOIN pg_trigger ON tgfoid = pg_proc.oid WHERE tgname = '_outbox_adopt'")
        .await;
    let misled =
        db.error(&format!("SET ROLE outbox_trigger; SELECT outbox_adopted.{function}('other', '(0,1)')")).await;
    assert_eq!(misled.message(), "public.other is not the adopted table of postgres");
    assert!(db.error("ALTER TABLE outbox_events OWNER TO heir").await.hint().unwrap().contains("unadopt"));
}

#[tokio::test]
async fn what_is_ambiguous_or_wrong_is_refused_by_name() {
    let (_postgres, db) = bare("UTF8").await;
    db.run(TABLE).await;
    db.run("CREATE TABLE two (LIKE outbox_events, type text); CREATE TABLE none (id int, kind text)").await;
    for (arguments, cause) in [
        ("'two'", "could be any of \"event_type\", \"type\""),
        ("'none'", "looks like the aggregate_type"),
        ("'outbox_events', aggregate_id => 'agregate_id'", "\"agregate_id\" does not exist"),
        ("'outbox_events', payload => 'created_at'", "of type timestamp"),
        ("'outbox_events', condition => 'status'", "must be type boolean"),
        ("'outbox_events', condition => 'ctid > ''(0,0)'''", "\"ctid\" does not exist"),
        (
            "'outbox_events', condition => 'status IN (SELECT kind FROM public.none)'",
            "permission denied for table none",
        ),
        ("'outbox_events', mark => 'state = 1'", "\"state\""),
        ("'outbox_events', mark => 'status = 1', delete_rows => true", "at most one"),
        ("'outbox_events', headers => '{\"eventType\": \"status\"}'", "headers are not valid"),
        ("'outbox_events', headers => '[\"status\"]'", "must map each name"),
    ] {
        let error = db.error(&format!("SELECT outbox.adopt({arguments})")).await;
        assert!(error.message().contains(cause), "{arguments}: {error:?}");
    }
    assert!(db.error("SELECT outbox.unadopt('two')").await.message().contains("not adopted"));
}
