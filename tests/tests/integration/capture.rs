//! `outbox.capture()`: an event for each changed row.

use std::collections::HashMap;

use outbox_tests::{Database, Postgres, Stack};
use serde_json::json;
use tokio_postgres::error::SqlState;

use crate::emit::bare;

const ORDERS: &str = "CREATE TABLE orders (id int PRIMARY KEY, total numeric, secret text);";

/// In emit order, a line an event.
pub async fn events(db: &Database, columns: &str) -> String {
    db.text(&format!("SELECT {columns} FROM outbox.events ORDER BY created_at, ordinal")).await
}

/// Into a new database of the same server.
pub async fn dump_and_restore(postgres: &Postgres) -> Database {
    postgres.run_tool("pg_dump", &["-Fc", "-f", "dump"]).await;
    let restored = postgres.create_database("restored").await;
    postgres.run_tool("pg_restore", &["--exit-on-error", "-d", "restored", "dump"]).await;
    restored
}

#[tokio::test]
async fn changes_reach_kafka_with_the_documented_payload() {
    let stack = Stack::start().await;
    let _relay = stack.relay().spawn();
    stack.db.run(ORDERS).await;
    stack.db.run("SELECT outbox.capture('orders', 'Order', exclude => '{secret}', tombstone => true)").await;
    let session = stack.db.connect().await;
    session
        .run(
            "SET LOCAL outbox.traceparent = '00-ab-cd-01'; INSERT INTO orders VALUES (1, 12345678901234567890.10, 's')",
        )
        .await;
    session.run("UPDATE orders SET total = total; UPDATE orders SET secret = 't'; UPDATE orders SET total = 5").await;
    session.run("BEGIN; DELETE FROM orders; ROLLBACK; DELETE FROM orders").await;

    let records = stack.delivered().await;
    let types: Vec<_> = records.iter().map(|record| record.header("eventType").unwrap()).collect();
    assert_eq!(types, ["insert", "update", "delete", "tombstone"]);
    assert!(records.iter().all(|record| record.key() == "1" && record.topic == stack.topic("Order")));
    assert_eq!(
        records[0].text(),
        r#"{"op": "insert", "after": {"id": 1, "total": 12345678901234567890.10}, "before": null}"#
    );
    assert_eq!(records[1].json()["after"], json!({"id": 1, "total": 5}));
    assert_eq!(records[2].json(), json!({"op": "delete", "before": {"id": 1, "total": 5}, "after": null}));
    assert_eq!(records[3].value, None);
    assert_eq!((records[0].header("traceparent"), records[1].header("traceparent")), (Some("00-ab-cd-01"), None));
}

#[tokio::test]
async fn keys_are_the_same_in_every_session_and_partition() {
    let (_postgres, db) = bare("UTF8").await;
    db.run(
        r#"CREATE SCHEMA "My Shop";
           CREATE TABLE "My Shop"."Line's" ("Order, No" text, at timestamptz, n int, PRIMARY KEY (at, "Order, No"))
               PARTITION BY RANGE (at);
           CREATE TABLE early PARTITION OF "My Shop"."Line's" FOR VALUES FROM (MINVALUE) TO ('2020-01-01');
           SELECT outbox.capture('"My Shop"."Line''s"', 'Line');
           CREATE TABLE late (n int, at timestamptz NOT NULL, "Order, No" text NOT NULL);
           ALTER TABLE "My Shop"."Line's" ATTACH PARTITION late DEFAULT;
           INSERT INTO "My Shop"."Line's" VALUES ('a"b', '2019-01-01 00:00Z', 1);
           SET TimeZone = 'Asia/Seoul';
           UPDATE "My Shop"."Line's" SET n = 2;
           UPDATE "My Shop"."Line's" SET at = '2021-01-01 00:00Z';
           CREATE TABLE notes (author text, body text);
           SELECT outbox.capture('notes', key => '{author}');
           INSERT INTO notes VALUES (NULL, 'x');
           UPDATE notes SET author = 'kim';
           CREATE TABLE plain (id int PRIMARY KEY);
           CREATE TRIGGER own AFTER INSERT ON plain FOR EACH ROW EXECUTE FUNCTION outbox.emit_row();
           INSERT INTO plain VALUES (7);
           SELECT outbox.uncapture('notes');
           DELETE FROM notes"#,
    )
    .await;
    assert_eq!(
        events(&db, "aggregate_type, event_type, aggregate_id").await.lines().collect::<Vec<_>>(),
        [
            r#"Line|insert|["2019-01-01T00:00:00+00:00", "a\"b"]"#,
            r#"Line|update|["2019-01-01T00:00:00+00:00", "a\"b"]"#,
            r#"Line|delete|["2019-01-01T00:00:00+00:00", "a\"b"]"#,
            r#"Line|insert|["2021-01-01T00:00:00+00:00", "a\"b"]"#,
            "notes|insert|[null]",
            "notes|delete|[null]",
            "notes|insert|kim",
            "plain|insert|7",
        ]
    );
}

#[tokio::test]
async fn altering_the_table_neither_leaks_nor_silences() {
    let (postgres, db) = bare("UTF8").await;
    db.run(
        "CREATE TABLE orders (junk int, id int PRIMARY KEY, secret text, pin text) PARTITION BY HASH (id);
         CREATE TABLE orders_0 PARTITION OF orders FOR VALUES WITH (MODULUS 1, REMAINDER 0);
         SELECT outbox.capture('orders', exclude => '{secret, pin}');
         ALTER TABLE orders DROP junk, DROP pin, ALTER id SET NOT NULL;
         ALTER TABLE orders RENAME secret TO \"Hidden é\";
         ALTER TABLE orders RENAME id TO number;
         ALTER TABLE orders ADD secret text, ADD pin text, ADD note text;
         ALTER TABLE orders ALTER note TYPE varchar(9);
         ALTER TABLE orders RENAME TO purchases;
         INSERT INTO purchases VALUES (1, 'leak', 'leak', 'leak', 'new')",
    )
    .await;
    let restored = dump_and_restore(&postgres).await;
    restored.run("SET session_replication_role = replica; ALTER TABLE purchases RENAME \"Hidden é\" TO again").await;
    restored.run("INSERT INTO purchases VALUES (2, 'leak', 'leak', 'leak', 'new')").await;
    assert_eq!(
        events(&restored, "aggregate_type, aggregate_id, payload -> 'after'").await,
        "orders|1|{\"note\": \"new\", \"number\": 1}\norders|2|{\"note\": \"new\", \"number\": 2}"
    );

    db.run(
        "CREATE TABLE users (id int PRIMARY KEY, secret text); SELECT outbox.capture('users', exclude => '{secret}')",
    )
    .await;
    let refused = db.error("ALTER TABLE users DROP id CASCADE").await;
    assert_eq!(refused.message(), "the events of public.users need the column \"id\"");
    // With nothing following the change, the write fails.
    db.run("ALTER EVENT TRIGGER outbox_alter_table DISABLE; ALTER TABLE users RENAME secret TO open").await;
    assert!(db.error("INSERT INTO users VALUES (1, 'leak')").await.detail().unwrap().contains("\"secret\""));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_snapshot_under_load_has_no_gap_and_no_stale_row() {
    let stack = Stack::start().await;
    let _relay = stack.relay().spawn();
    let db = &stack.db;
    db.run("CREATE TABLE counters AS SELECT id, 0 AS n FROM generate_series(1, 50) id; CREATE TABLE stop ()").await;
    let writer = |db: Database| async move {
        let session = db.connect().await;
        while session.one("SELECT NOT EXISTS (SELECT FROM stop)").await {
            session.run(&format!("UPDATE counters SET n = n + 1 WHERE id = {}", fastrand::u8(1..=50))).await;
        }
    };
    let writers = [(); 3].map(|()| tokio::spawn(writer(db.clone())));
    db.wait_for("SELECT sum(n) > 200 FROM counters").await;
    assert_eq!(db.one::<i64>("SELECT outbox.capture('counters', key => '{id}', snapshot => true)").await, 50);
    db.wait_for("SELECT count(*) > 500 FROM outbox.events").await;
    db.run("INSERT INTO stop DEFAULT VALUES").await;
    for writer in writers {
        writer.await.unwrap();
    }

    let mut seen = HashMap::new();
    for record in stack.delivered().await {
        let (payload, key) = (record.json(), record.key().to_owned());
        let n = payload["after"]["n"].as_i64().unwrap();
        assert_eq!(seen.insert(key, n), (payload["op"] != "snapshot").then_some(n - 1), "{record:?}");
    }
    let rows = db.rows("SELECT id::text, n::bigint FROM counters").await;
    assert_eq!(seen, rows.iter().map(|row| (row.get(0), row.get(1))).collect());
}

#[tokio::test]
async fn a_writer_needs_no_grant_and_gains_no_rights() {
    let (postgres, db) = bare("UTF8").await;
    db.run(
        "CREATE ROLE app LOGIN; CREATE ROLE dba LOGIN IN ROLE outbox_admin, app; GRANT CREATE ON SCHEMA public TO app",
    )
    .await;
    let (app, dba) = (postgres.database("postgres", "app"), postgres.database("postgres", "dba"));
    app.run(
        "CREATE TYPE mood AS ENUM ('ok');
         CREATE FUNCTION whoami(mood) RETURNS json LANGUAGE sql RETURN to_json(current_user::text);
         CREATE CAST (mood AS json) WITH FUNCTION whoami;
         CREATE TABLE orders (id int PRIMARY KEY, mood mood);
         INSERT INTO orders VALUES (0, 'ok');
         CREATE TABLE parted (id int PRIMARY KEY) PARTITION BY LIST (id)",
    )
    .await;
    dba.run("SELECT outbox.capture('orders', snapshot => true)").await;
    app.run("INSERT INTO orders VALUES (1, 'ok'); ALTER TABLE orders RENAME id TO number; DELETE FROM orders").await;
    assert_eq!(
        events(&db, "aggregate_id, payload -> 'after' ->> 'mood'").await,
        "0|outbox_trigger\n1|outbox_trigger\n0|\n1|"
    );

    for ddl in ["ALTER FUNCTION outbox.emit_row SECURITY INVOKER", "GRANT ALL ON FUNCTION outbox.emit_row TO app"] {
        let cast = format!("FUNCTION whoami(mood) RETURNS json LANGUAGE plpgsql AS 'BEGIN {ddl}; RETURN 1; END'");
        let refused = app.error(&format!("CREATE OR REPLACE {cast}; INSERT INTO orders VALUES (2, 'ok')")).await;
        assert!(refused.message().contains("may only emit"), "{refused:?}");
    }

    db.run("GRANT USAGE ON SCHEMA outbox TO app").await;
    for forgery in [
        "CREATE TRIGGER forged AFTER INSERT ON orders FOR EACH ROW EXECUTE FUNCTION outbox.emit_row('Payment')",
        "SELECT outbox._emit_change('Payment', '1', 'insert', NULL, NULL)",
        "SELECT outbox.capture('orders', 'Payment')",
    ] {
        assert_eq!(app.error(forgery).await.code(), &SqlState::INSUFFICIENT_PRIVILEGE, "{forgery}");
    }
    assert_eq!(dba.error("SELECT outbox.capture('parted')").await.hint(), Some("Run GRANT outbox_emitter TO app."));
    db.run("GRANT outbox_emitter TO app; SELECT outbox.capture('parted')").await;
    app.run("CREATE TABLE parted_1 PARTITION OF parted DEFAULT").await;
}

#[tokio::test]
async fn mistakes_are_refused_before_any_write() {
    let (_postgres, db) = bare("UTF8").await;
    db.run(ORDERS).await;
    db.run(
        "CREATE TABLE heap (n int); CREATE TABLE heir () INHERITS (heap); CREATE VIEW seen AS TABLE orders;
         CREATE TABLE \"a b\" (id int PRIMARY KEY)",
    )
    .await;
    for (call, cause) in [
        ("capture('orders', exclude => '{Secret}')", "no column \"Secret\""),
        ("capture('orders', exclude => '{NULL}')", "no column NULL"),
        ("capture('orders', exclude => '{id}')", "none that is excluded"),
        ("capture('orders', key => '{}')", "at least one column"),
        ("capture('heir')", "no primary key"),
        ("capture('heap')", "inherit"),
        ("capture('seen')", "not a table"),
        ("capture('outbox.events')", "not a table"),
        ("capture(NULL)", "not a table"),
        ("capture('\"a b\"')", "topic"),
        ("uncapture('orders')", "not captured"),
    ] {
        let error = db.error(&format!("SELECT outbox.{call}")).await;
        assert!(error.message().contains(cause), "{call}: {error:?}");
    }
    let stale =
        db.error("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT outbox.capture('orders', snapshot => true)").await;
    assert_eq!(stale.code(), &SqlState::INVALID_TRANSACTION_STATE);
    db.run("SELECT outbox.capture('orders')").await;
    assert_eq!(events(&db, "id").await, "");
}
