//! `outbox.emit()`: what it takes, what it refuses, and what becomes of it.

use outbox_tests::{Database, Postgres, Record, Stack};
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;

/// As in an application's own CI: the extension, but no workers.
pub async fn bare(encoding: &str) -> (Postgres, Database) {
    let postgres = Postgres::options().without_preload().encoding(encoding).start().await;
    let db = postgres.db();
    db.run("CREATE EXTENSION outbox").await;
    (postgres, db)
}

fn texts(records: &[Record]) -> Vec<&str> {
    records.iter().map(Record::text).collect()
}

#[tokio::test]
async fn bad_input_is_refused_with_its_cause_and_a_hint() {
    let (_postgres, db) = bare("UTF8").await;
    let (null, invalid, large) =
        (SqlState::NULL_VALUE_NOT_ALLOWED, SqlState::INVALID_PARAMETER_VALUE, SqlState::PROGRAM_LIMIT_EXCEEDED);
    let cases = [
        ("NULL, 1, 'E', '{}'", &null, "aggregate_type must not be NULL"),
        ("'A', NULL, 'E', '{}'", &null, "aggregate_id must not be NULL"),
        ("'A', 1, NULL, '{}'", &null, "event_type must not be NULL"),
        ("'A', 1, 'E', NULL", &null, "payload must not be NULL"),
        ("'A', 1, 'E', NULL::jsonb", &null, "payload must not be NULL"),
        ("'A', 1, 'E', NULL::bytea", &null, "payload must not be NULL"),
        ("'', 1, 'E', '{}'", &invalid, "aggregate_type must not be empty"),
        ("'A', '', 'E', '{}'", &invalid, "aggregate_id must not be empty"),
        ("'A', 1, '', '{}'", &invalid, "event_type must not be empty"),
        ("'A', 1, 'E', '{}', id => ''", &invalid, "id must not be empty"),
        ("'A', 1.5, 'E', '{}'", &SqlState::DATATYPE_MISMATCH, "numeric"),
        ("'A', 1::float8, 'E', '{}'", &SqlState::DATATYPE_MISMATCH, "double precision"),
        ("'A', (1, 2), 'E', '{}'", &SqlState::DATATYPE_MISMATCH, "record"),
        ("'A', 1, 'E', '{\"a\": }'", &SqlState::INVALID_TEXT_REPRESENTATION, "column 7"),
        ("'A', 1, 'E', ''", &SqlState::INVALID_TEXT_REPRESENTATION, "not valid JSON"),
        ("'A', 1, 'E', '{} {}'", &SqlState::INVALID_TEXT_REPRESENTATION, "trailing"),
        ("'Order Line', 1, 'E', '{}'", &invalid, "the character ' '"),
        ("repeat('a', 237), 1, 'E', '{}'", &invalid, "237 characters"),
        ("'A', 1, 'E', '{}', '[]'", &invalid, "a JSON object"),
        ("'A', 1, 'E', '{}', '{\"a\": {}}'", &invalid, "an array or an object"),
        ("'A', 1, 'E', '{}', '{\"eventType\": \"x\"}'", &invalid, "built-in"),
        ("'A', 1, 'E', to_json(repeat('x', 1000000))", &large, "outbox.max_event_bytes is 1000000"),
        ("'A', repeat('k', 600000), 'E', to_json(repeat('x', 600000))", &large, "too large"),
        ("'A', 1, 'E', to_json(repeat('x', 600000)), json_build_object('h', repeat('x', 600000))", &large, "too large"),
    ];
    let session = db.connect().await;
    for (arguments, code, cause) in cases {
        let error = session.error(&format!("SELECT outbox.emit({arguments})")).await;
        let text = format!("{} {}", error.message(), error.detail().unwrap_or_default());
        assert!(error.code() == code && text.contains(cause) && error.hint().is_some(), "{arguments}: {error:?}");
    }
    let too_deep = "SELECT outbox.emit('A', 1, 'E', repeat('[', 400000) || repeat(']', 400000))";
    assert_eq!(session.error(too_deep).await.code(), &SqlState::STATEMENT_TOO_COMPLEX);
    let read_only = db.error("BEGIN READ ONLY; SELECT outbox.emit('A', 1, 'E', '{}')").await;
    assert_eq!(read_only.code(), &SqlState::READ_ONLY_SQL_TRANSACTION);
    assert_eq!(db.text("SELECT count(*) FROM outbox.events").await, "0");
}

#[tokio::test]
async fn no_argument_needs_a_cast() {
    let (_postgres, db) = bare("UTF8").await;
    let session = db.connect().await;
    session.run("CREATE DOMAIN order_id AS bigint").await;
    let uuid = "0198c0de-0000-7000-8000-000000000001";
    for id in ["'42'", "42", "42::smallint", "42::bigint", "42::numeric", "42::order_id", "'42'::char(5)", "'42'::name"]
    {
        session
            .run(&format!("SELECT outbox.emit('A', {id}, 'E', '{{}}'::varchar, '{{}}'::jsonb, 3, '{uuid}'::uuid)"))
            .await;
    }
    let stored = "SELECT DISTINCT aggregate_id, id, schema_version, payload::text FROM outbox.events";
    assert_eq!(session.text(stored).await, format!("42|{uuid}|3|{{}}"));

    // JDBC sends strings as varchar, and other drivers leave them untyped.
    let sql = "SELECT outbox.emit($1, $2, $3, $4, headers => $5, id => $6)";
    let statement = session.prepare_typed(sql, &[const { Type::VARCHAR }; 6]).await.unwrap();
    let row =
        session.query_one(&statement, &[&"A", &"k", &"E", &"[]", &"{}", &"01ARZ3NDEKTSV4RRFFQ69G5FAV"]).await.unwrap();
    assert_eq!(row.get::<_, &str>(0), "01ARZ3NDEKTSV4RRFFQ69G5FAV");
    let row = session
        .query_one("SELECT outbox.emit_bytes($1, $2, $3, $4)", &[&"A", &"k", &"E", &&b"\0\xff"[..]])
        .await
        .unwrap();
    assert_eq!(row.get::<_, &str>(0).parse::<uuid::Uuid>().unwrap().get_version_num(), 7);
}

#[tokio::test]
async fn without_the_preload_events_are_stored_and_delivered_later() {
    let mut stack = Stack::with(Postgres::options().without_preload()).await;
    let session = stack.db.connect().await;
    session.run("BEGIN; SELECT outbox.emit('A', 1, 'E', '{\"total\": 5}')").await;
    assert_eq!(session.text("SELECT payload ->> 'total' FROM outbox.events").await, "5");
    session.run("COMMIT").await;
    let status = "SELECT state, pending_events, problem LIKE '%shared_preload_libraries%' FROM outbox.status";
    assert_eq!(session.text(status).await, "workers_off|1|t");

    stack.postgres.configure("shared_preload_libraries", "outbox");
    stack.postgres.restart().await;
    let _relay = stack.relay().spawn();
    assert_eq!(texts(&stack.delivered().await), ["{\"total\": 5}"]);
}

#[tokio::test]
async fn only_what_commits_is_delivered_from_sql_functions_and_triggers() {
    for wal_level in ["logical", "replica"] {
        let stack = Stack::with(Postgres::options().set("wal_level", wal_level)).await;
        if wal_level == "logical" {
            stack.db.wait_for("SELECT reader = 'decoder' FROM outbox.status").await;
        }
        let session = stack.db.connect().await;
        for sql in [
            "CREATE FUNCTION e(n int) RETURNS text LANGUAGE sql RETURN outbox.emit('A', 1, 'E', n::text);
             CREATE TABLE t (n int);
             CREATE FUNCTION on_t() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM e(NEW.n); RETURN NULL; END';
             CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON t INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION on_t()",
            "BEGIN; SELECT e(-1); ROLLBACK",
            "BEGIN; SAVEPOINT a; SELECT e(-2); ROLLBACK TO a; COMMIT",
            "BEGIN; SAVEPOINT a; SELECT e(-3); ROLLBACK TO a; SELECT e(1); SAVEPOINT b; SELECT e(2); RELEASE b;
             SAVEPOINT c; SAVEPOINT d; SELECT e(-4) FROM generate_series(1, 3000); RELEASE d; ROLLBACK TO c; SELECT e(3); COMMIT",
            "DO 'BEGIN FOR n IN 4..7 LOOP BEGIN PERFORM e(n); PERFORM e(-5); RAISE division_by_zero; EXCEPTION WHEN OTHERS THEN PERFORM e(n); END; END LOOP; END'",
            "BEGIN; INSERT INTO t VALUES (9); SELECT e(8); COMMIT",
            "BEGIN; SELECT e(-6); PREPARE TRANSACTION 'no'",
            "BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT e(10); PREPARE TRANSACTION 'yes'",
            "ROLLBACK PREPARED 'no'",
            "COMMIT PREPARED 'yes'",
            "DO 'BEGIN PERFORM e(11); COMMIT; PERFORM e(-7); ROLLBACK; PERFORM e(12); END'",
        ] {
            session.run(sql).await;
        }
        let _relay = stack.relay().spawn();
        assert_eq!(texts(&stack.delivered().await).join(" "), "1 2 3 4 5 6 7 8 9 10 11 12", "with {wal_level}");
    }
}

#[tokio::test]
async fn the_largest_event_that_emit_takes_fits_a_default_broker() {
    let stack = Stack::start().await;
    let _relay = stack.relay().spawn();
    let session = stack.db.connect().await;
    let noise: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(1_000_000).collect();
    let sql = "SELECT outbox.emit_bytes('A', repeat('k', 100), 'E', $1, '{\"h\": \"v\"}', 1)";
    let mut length = noise.len() - 300;
    while session.execute(sql, &[&&noise[..length]]).await.is_err() {
        length -= 1;
    }
    assert!((noise.len() - 600..noise.len() - 300).contains(&length), "{length}");
    let records = stack.delivered().await;
    assert!(records.len() == 1 && records[0].value.as_deref() == Some(&noise[..length]));
}

#[tokio::test]
async fn text_reaches_kafka_as_utf8_from_any_encoding() {
    for wal_level in ["logical", "replica"] {
        let stack = Stack::with(Postgres::options().encoding("LATIN1").set("wal_level", wal_level)).await;
        if wal_level == "logical" {
            stack.db.wait_for("SELECT reader = 'decoder' FROM outbox.status").await;
        }
        let _relay = stack.relay().spawn();
        let id: String = stack.db.one("SELECT outbox.emit('A', 'é', 'ß', '\"ü\"', '{\"ñ\": \"å\"}', id => 'ø')").await;
        let record = &stack.delivered().await[0];
        let seen = [
            &id,
            record.id(),
            record.key(),
            record.header("eventType").unwrap(),
            record.text(),
            record.header("ñ").unwrap(),
        ];
        assert_eq!(seen, ["ø", "ø", "é", "ß", "\"ü\"", "å"]);
    }
    let (_postgres, db) = bare("SQL_ASCII").await;
    let error = db.error("SELECT outbox.emit('A', E'\\xe9', 'E', '{}')").await;
    assert_eq!(error.code(), &SqlState::CHARACTER_NOT_IN_REPERTOIRE);
}

#[tokio::test]
async fn added_indexes_are_maintained_and_a_changed_table_is_refused() {
    let (_postgres, db) = bare("UTF8").await;
    let session = db.connect().await;
    session.run("SELECT outbox.emit('A', 1, 'E', '{}')").await;
    session.run("CREATE INDEX ON outbox.events ((payload ->> 'n')) WHERE event_type = 'E'").await;
    session.run("SELECT outbox.emit('A', n, 'E', json_build_object('n', n)) FROM generate_series(1, 100) n").await;
    session.run("SET enable_seqscan = off").await;
    let query = "SELECT aggregate_id FROM outbox.events WHERE payload ->> 'n' = '57' AND event_type = 'E'";
    assert!(session.text(&format!("EXPLAIN {query}")).await.contains("Index"));
    assert_eq!(session.text(query).await, "57");

    let leaf = session.text("SELECT tableoid::regclass FROM outbox.events LIMIT 1").await;
    for (change, cause) in [
        (format!("ALTER TABLE {leaf} SET UNLOGGED"), "is unlogged"),
        ("ALTER TABLE outbox.events ADD extra int".into(), "other columns"),
        (format!("DROP TABLE {leaf}"), "missing"),
    ] {
        let error = session.error(&format!("{change}; SELECT outbox.emit('A', 1, 'E', '{{}}')")).await;
        assert!(error.detail().is_some_and(|detail| detail.contains(cause)), "{error:?}");
    }
    session.run("SELECT outbox.emit('A', 1, 'E', '{}')").await;
}
