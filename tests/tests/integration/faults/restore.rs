//! `pg_dump` and `pg_upgrade`, with some events delivered, some in batches, some only in the table, and some parked.

use std::fs;

use outbox_tests::PostgresOptions;

use super::*;

/// Returns with no relay running.
async fn source(options: PostgresOptions) -> Stack {
    let stack = Stack::with(options.set("outbox.segment_size", "64kB")).await;
    stack.upload_module("router", "route_by_type").await;
    stack.db.run("SELECT outbox.enable_module('router', aggregate_types => '{Unused}')").await;
    stack.db.run("SELECT outbox.create_lookup('double', 'SELECT 2 * $1::int AS n')").await;
    let relay = stack.relay().spawn();
    emit_dead_letter(&stack).await;
    stack.load().write(scale(500, 50_000)).await;
    stack.drained().await;
    assert!(relay.terminate().await.success());

    stack.load().write(scale(200, 20_000)).await;
    stack.db.wait_for("SELECT max(end_position) = (SELECT count(*) FROM ledger.events) FROM outbox._batches").await;
    stack.postgres.set("outbox.workers", "off").await;
    status(&stack, "reader IS NULL").await;
    stack.load().write(scale(200, 20_000)).await;
    stack
}

/// A new server with the roles and an empty database `postgres`, at which a relay is already knocking.
async fn target(stack: &mut Stack) -> (Postgres, Relay) {
    let source = stack.switch_to(Postgres::start().await);
    stack.db.run("CREATE ROLE outbox_relay; CREATE ROLE relay LOGIN IN ROLE outbox_relay").await;
    let relay = stack.relay().spawn();
    relay.wait_for_log("has no outbox extension").await;
    (source, relay)
}

async fn dump(source: &Postgres, options: &[&str]) -> String {
    let path = source.dir().join("dump").display().to_string();
    source.run_tool("pg_dump", &[options, &["-f", &path]].concat()).await;
    path
}

async fn restore(stack: &Stack, options: &[&str], path: &str) {
    stack.postgres.run_tool("pg_restore", &[options, &["--exit-on-error", "-d", "postgres", path]].concat()).await;
}

async fn run_script(stack: &Stack, path: &str) -> String {
    stack.postgres.run_tool("psql", &["-XAtq", "-v", "ON_ERROR_STOP=1", "-f", path]).await
}

async fn assert_carries_on(stack: &Stack) {
    stack.drained().await;
    stack.load().write(scale(200, 20_000)).await;
    deliver_dead_letter(stack).await;
    assert_exactly_once(stack).await;
    assert_eq!(stack.db.text("SELECT name, enabled, aggregate_types FROM outbox.modules").await, "router|t|{Unused}");
    assert_eq!(stack.db.text("SELECT name, key_type FROM outbox.lookups").await, "double|integer");
    assert_eq!(stack.db.text("SELECT notice FROM outbox.status").await, "");
}

/// The script stops where a slow restore would let the relay and the keeper in.
#[tokio::test]
async fn a_plain_dump_is_restored_slowly() {
    let mut stack = source(Postgres::options()).await;
    let (source, _relay) = target(&mut stack).await;
    let path = dump(&source, &[]).await;
    let create = "CREATE EXTENSION IF NOT EXISTS outbox WITH SCHEMA outbox;";
    let await_relay =
        "DO $$ BEGIN WHILE (SELECT relay IS NULL FROM outbox.status) LOOP PERFORM pg_sleep(0.1); END LOOP; END $$;";
    let (refresh, linger) =
        ("REFRESH MATERIALIZED VIEW", "SELECT pg_sleep(3); SELECT 'state: ' || state FROM outbox.status;");
    let script = fs::read_to_string(&path).unwrap();
    assert!(script.contains(create));
    let script = script.replace(create, &format!("{create}\n{await_relay}"));
    fs::write(&path, script.replace(refresh, &format!("{linger}\n{refresh}"))).unwrap();
    assert!(run_script(&stack, &path).await.contains("state: restoring"));
    assert_carries_on(&stack).await;
}

#[tokio::test]
async fn a_custom_dump_is_restored_in_one_transaction_and_dumped_again() {
    let mut stack = source(Postgres::options()).await;
    stack.db.run("SELECT outbox.pause()").await;
    let mut relays = Vec::new();
    for _ in 0..2 {
        let (source, relay) = target(&mut stack).await;
        relays = vec![relay];
        restore(&stack, &["--single-transaction"], &dump(&source, &["-Fc"]).await).await;
        status(&stack, "state = 'paused'").await;
    }
    stack.db.run("SELECT outbox.resume()").await;
    assert_carries_on(&stack).await;
    drop(relays);
}

#[tokio::test]
async fn a_dump_is_restored_in_parallel() {
    let mut stack = source(Postgres::options()).await;
    let (source, _relay) = target(&mut stack).await;
    restore(&stack, &["-j4"], &dump(&source, &["-Fd", "-j4"]).await).await;
    assert_carries_on(&stack).await;
}

#[tokio::test]
async fn a_dump_is_restored_over_its_own_database() {
    let stack = source(Postgres::options()).await;
    let path = dump(&stack.postgres, &["-Fc"]).await;
    stack.db.run("SELECT outbox.pause()").await;
    stack.postgres.set("outbox.workers", "on").await;
    let _relay = stack.relay().spawn();
    status(&stack, "state = 'paused' AND relay IS NOT NULL").await;
    restore(&stack, &["--clean", "--if-exists"], &path).await;
    assert_carries_on(&stack).await;
}

#[tokio::test]
async fn the_schema_is_restored_first_and_the_data_later() {
    let mut stack = source(Postgres::options()).await;
    let (source, relay) = target(&mut stack).await;
    let path = dump(&source, &["-Fc"]).await;
    restore(&stack, &["--schema-only"], &path).await;
    relay.wait_for_log("being restored").await;
    restore(&stack, &["--data-only"], &path).await;
    status(&stack, "state = 'restoring'").await;
    emit(&stack.db, "first", 1).await;
    assert_carries_on(&stack).await;
}

#[tokio::test]
async fn a_schema_only_dump_makes_a_new_stream() {
    let mut stack = Stack::start().await;
    let _old_relay = stack.relay().spawn();
    stack.load().write(100).await;
    stack.drained().await;
    let old_topic = state_topic(&stack).await;

    stack.topic_prefix.push_str("new.");
    let (source, _relay) = target(&mut stack).await;
    stack.postgres.set("outbox.retention", "0").await;
    let old_partition = source.db().text("SELECT DISTINCT tableoid::regclass FROM outbox.events").await;
    run_script(&stack, &dump(&source, &["--schema-only"]).await).await;
    stack.load().write(100).await;
    assert_exactly_once(&stack).await;
    assert_ne!(state_topic(&stack).await, old_topic);
    stack.db.wait_for(&format!("SELECT to_regclass('{old_partition}') IS NULL")).await;
}

#[tokio::test]
async fn a_dump_taken_under_load_loses_nothing_that_it_has() {
    let mut stack = Stack::start().await;
    let (relay, writers) = (stack.relay().spawn(), writers(&stack).await);
    stack.caught_up().await;
    let path = dump(&stack.postgres, &["-Fc"]).await;
    stack.caught_up().await;
    writers.stop().await;
    drop(relay);

    let (_source, _relay) = target(&mut stack).await;
    restore(&stack, &[], &path).await;
    stack.load().write(500).await;
    let verdict = stack.check(Isolation::ReadCommitted).await;
    assert_eq!([verdict.lost, verdict.reordered, verdict.altered], [0; 3], "{verdict:#?}");
    status(&stack, "notice LIKE 'history was rewound%'").await;
}

async fn upgrade(from: u32, to: u32) {
    let mut stack = source(Postgres::options().major(from)).await;
    if from != to {
        // 15.20 marks the columns that any view uses with an option that 18.6 does not know yet.
        stack.db.run("UPDATE pg_attribute SET attoptions = NULL WHERE attoptions::text ~ '^{pg_attver=\\d+}$'").await;
    }
    // The workers must keep out of the servers that pg_upgrade starts, by themselves.
    stack.postgres.configure("outbox.workers", "on");
    stack.postgres.stop().await;
    let mut new = Postgres::options().major(to).init().await;
    if to >= 18 && from < 18 {
        new.run_tool("pg_checksums", &["--disable", "--no-sync"]).await;
    }
    let mut command = new.tool("pg_upgrade");
    command.arg("--old-bindir").arg(outbox_tests::environment::postgres_bin(from));
    command.arg("--old-datadir").arg(stack.postgres.data_dir()).arg("--new-datadir").arg(new.data_dir());
    command.args(["--old-port", &stack.postgres.port.number.to_string(), "--new-port", &new.port.number.to_string()]);
    command.arg("--no-sync").env_remove("PGHOST");
    outbox_tests::run(command).await.success();
    new.start_again().await;
    stack.switch_to(new);
    let _relay = stack.relay().spawn();
    assert_carries_on(&stack).await;
}

#[tokio::test]
async fn pg_upgrade_moves_to_a_new_cluster() {
    let major = outbox_tests::environment::major();
    upgrade(major, major).await;
}

#[tokio::test]
#[ignore = "make test-full"]
async fn pg_upgrade_moves_from_15_to_18() {
    upgrade(15, 18).await;
}
