//! A copy of the database is pointed at the Kafka that the original delivers to.

use outbox_tests::run;

use super::*;

#[tokio::test]
async fn a_clone_is_refused_and_production_is_undisturbed() {
    let stack = Stack::start().await;
    let (production, writers) = (stack.relay().spawn(), writers(&stack).await);
    stack.caught_up().await;
    let mut physical = stack.postgres.backup().await;
    physical.start_again().await;
    stack.postgres.run_tool("pg_dump", &["-Fc", "-f", "dump"]).await;
    let logical = stack.postgres.create_database("staging").await;
    stack.postgres.run_tool("pg_restore", &["--exit-on-error", "-d", "staging", "dump"]).await;

    let mut clone_relays = Vec::new();
    for clone in [physical.db(), logical] {
        clone.run("SELECT outbox.emit('Order', 'staging', 'Changed', '{}')").await;
        let options = stack.relay().database_url(&clone.url);
        clone_relays.push(options.spawn());
        clone
            .wait_for("SELECT state = 'stalled' AND problem LIKE 'this database is a clone%' FROM outbox.status")
            .await;
    }
    assert_eq!(production.log().matches("delivering the stream").count(), 1, "production was fenced");

    // Silent for longer than a relay watches a heartbeat that it has not met before.
    assert!(production.terminate().await.success());
    tokio::time::sleep(Duration::from_secs(12)).await;
    let _production = stack.relay().spawn();
    stack.caught_up().await;
    assert!(clone_relays.iter().all(|relay| !relay.log().contains("delivering the stream")));

    drop(clone_relays);
    let impatient = stack.relay().database_url(&physical.db().url).args(&["--startup-timeout", "100s"]);
    physical.db().wait_for("SELECT relay IS NULL FROM outbox.status").await;
    assert!(run(impatient.command()).await.failure().contains("this database is a clone"));
    writers.stop().await;
    assert_exactly_once(&stack).await;
}
