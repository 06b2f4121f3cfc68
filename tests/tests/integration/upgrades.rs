//! What an earlier release installed or stored works with this one.

use std::fs;
use std::path::PathBuf;

use outbox_tests::{PATIENCE, Postgres, Stack, environment};
use rdkafka::producer::{FutureProducer, FutureRecord};

/// pg_dump prints the definitions only of objects that belong to no extension.
const DISBAND: &str = "
    CREATE TABLE members (member text);
    DO $$
    DECLARE
        member record;
    BEGIN
        FOR member IN
            SELECT object.*, extcondition[array_position(extconfig, objid)] AS dumped
            FROM pg_extension, pg_depend, pg_identify_object(classid, objid, 0) AS object
            WHERE extname = 'outbox' AND refobjid = pg_extension.oid AND deptype = 'e'
        LOOP
            INSERT INTO members VALUES (format('%s %s %L', member.type, member.identity, member.dumped));
            EXECUTE format('ALTER EXTENSION outbox DROP %s %s', member.type,
                regexp_replace(member.identity, '^(\\S+) for (\\S+)$', '\\1 USING \\2'));
        END LOOP;
    END $$";

/// Every member of the extension with its definition and grants, after these statements in a new database.
async fn catalog(postgres: &Postgres, install: &str) -> String {
    let name = format!("d{}", fastrand::u64(..));
    let db = postgres.create_database(&name).await;
    db.run(install).await;
    // The first segment and the marker are named after the clock.
    let number = db.text("SELECT number FROM outbox._installation").await;
    db.run(DISBAND).await;
    let members = db.text("SELECT member FROM members ORDER BY 1").await;
    let dump = postgres.run_tool("pg_dump", &["--schema-only", &name]).await;
    let lines = members.lines().chain(dump.lines()).filter(|line| !line.starts_with('\\'));
    lines.map(|line| line.replace(&number, "N") + "\n").collect()
}

async fn scripts_dir(postgres: &Postgres) -> PathBuf {
    PathBuf::from(postgres.run_tool("pg_config", &["--sharedir"]).await.trim()).join("extension")
}

fn upgrade_from(version: &str) -> String {
    format!("CREATE EXTENSION outbox VERSION '{version}'; ALTER EXTENSION outbox UPDATE")
}

/// Beside the real releases, a made-up one shows that the comparison sees each step that an upgrade forgets.
#[tokio::test]
async fn an_upgraded_catalog_equals_a_fresh_one() {
    const CHANGES: [(&str, &str); 5] = [
        (
            "ALTER TABLE outbox._stream ALTER paused DROP DEFAULT;",
            "ALTER TABLE outbox._stream ALTER paused SET DEFAULT false;",
        ),
        ("ALTER FUNCTION outbox.pause SECURITY INVOKER;", "ALTER FUNCTION outbox.pause SECURITY DEFINER;"),
        ("GRANT SELECT ON outbox.events TO outbox_monitor;", "REVOKE SELECT ON outbox.events FROM outbox_monitor;"),
        ("CREATE INDEX old ON outbox._batches (id);", "DROP INDEX outbox.old;"),
        (
            "SELECT pg_extension_config_dump('outbox._batches', 'WHERE false');",
            "SELECT pg_extension_config_dump('outbox._batches', '');",
        ),
    ];
    let postgres = Postgres::options().without_preload().start().await;
    let (scripts, current) = (scripts_dir(&postgres).await, env!("CARGO_PKG_VERSION"));
    let fresh = catalog(&postgres, "CREATE EXTENSION outbox").await;

    for file in fs::read_dir(environment::in_checkout("tests/fixtures/released")).unwrap().map(Result::unwrap) {
        let name = file.file_name().into_string().unwrap();
        if let Some(version) = name.strip_prefix("outbox--").and_then(|rest| rest.strip_suffix(".sql")) {
            if version != current {
                fs::copy(file.path(), scripts.join(&name)).unwrap();
            }
            assert_eq!(fs::read(file.path()).unwrap(), fs::read(scripts.join(&name)).unwrap(), "{name} was released");
            assert_eq!(catalog(&postgres, &upgrade_from(version)).await, fresh, "after an upgrade from {version}");
        }
    }

    let install = fs::read_to_string(scripts.join(format!("outbox--{current}.sql"))).unwrap();
    fs::write(scripts.join("outbox--made.up.sql"), install + &CHANGES.map(|(old, _)| old).concat()).unwrap();
    for forgotten in CHANGES.iter().map(Some).chain([None]) {
        let steps: String = CHANGES.iter().filter(|&change| Some(change) != forgotten).map(|(_, new)| *new).collect();
        fs::write(scripts.join(format!("outbox--made.up--{current}.sql")), steps).unwrap();
        let upgraded = catalog(&postgres, &upgrade_from("made.up")).await;
        assert_eq!(upgraded == fresh, forgotten.is_none(), "with this forgotten: {forgotten:?}");
    }
}

#[tokio::test]
async fn a_batch_a_cursor_and_a_module_of_format_1_are_read() {
    let fixture = |name: &str| fs::read(environment::in_checkout("tests/fixtures/formats").join(name)).unwrap();
    let stack = Stack::with(Postgres::options().set("outbox.workers", "off")).await;
    let session = stack.db.connect().await;
    let store = "
        INSERT INTO outbox._batches (end_position, id, end_bytes, bytes, events, stamped_at, covered, partial_events, body)
        VALUES (5, '00000000-0000-4000-8000-000000000001', 500, 500, 5, now(), '{}', 0, $1)";
    session.execute(store, &[&fixture("batch-1.bin")]).await.unwrap();
    session.execute("SELECT outbox.upload_module('old', $1)", &[&fixture("module-1.wasm")]).await.unwrap();
    session.run("SELECT outbox.enable_module('old')").await;

    let state_topic = session.text("SELECT 'outbox.state.' || id FROM outbox._stream").await;
    stack.kafka.create_topic(&state_topic, 1, &[("cleanup.policy", "compact")]).await;
    let (producer, cursor): (FutureProducer, _) =
        (stack.kafka.client_config().create().unwrap(), fixture("cursor-1.json"));
    producer.send(FutureRecord::to(&state_topic).key("cursor").payload(&cursor), PATIENCE).await.unwrap();

    let _relay = stack.relay().spawn();
    stack.db.wait_for("SELECT delivered_events = 5 FROM outbox.status").await;
    let [json, bytes, tombstone] = stack.kafka.read(&stack.topic("Order.Placed")).await.try_into().unwrap();
    assert_eq!((json.id(), json.key(), json.text()), ("json", "주문-1", r#"{"total": 1.50}"#));
    assert_eq!(
        ["eventType", "createdAt", "schemaVersion", "tenant"].map(|name| json.header(name).unwrap()),
        ["Placed", "2027-01-15T08:00:00.123456Z", "3", "a"]
    );
    assert_eq!((bytes.id(), bytes.value.as_deref()), ("bytes", Some(&[255; 300][..])));
    assert_eq!((tombstone.id(), tombstone.value.as_deref()), ("tombstone", None));
}
