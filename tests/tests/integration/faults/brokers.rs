//! Brokers die, leaders move, and topics vanish or refuse a record.

use super::*;

#[tokio::test]
async fn the_only_broker_is_killed() {
    let stack = private_stack().await;
    let (_relay, writers) = (stack.relay().spawn(), writers(&stack).await);
    for _ in 0..scale(1, 4) {
        stack.caught_up().await;
        stack.kafka.broker(0).kill().await;
        status(&stack, "state = 'stalled' AND problem LIKE '%Kafka%'").await;
        stack.kafka.start_again(0).await;
    }
    stack.caught_up().await;
    writers.stop().await;
    assert_exactly_once(&stack).await;
}

#[tokio::test]
async fn leaders_move_among_three_brokers() {
    let (postgres, kafka) = tokio::join!(Postgres::start(), Kafka::private().brokers(3).start());
    let stack = Stack::on(postgres, kafka).await;
    let (_relay, writers) = (stack.relay().spawn(), writers(&stack).await);
    for (broker, signal) in [(0, "KILL"), (1, "TERM"), (2, "KILL"), (0, "TERM")].into_iter().take(scale(1, 4)) {
        stack.caught_up().await;
        stack.kafka.broker(broker).signal(signal);
        stack.kafka.broker(broker).exited().await;
        stack.caught_up().await;
        stack.kafka.start_again(broker).await;
        let lagging = ["--describe", "--under-replicated-partitions"];
        let in_sync =
            async || stack.kafka.run_tool("org.apache.kafka.tools.TopicCommand", &lagging).await.trim().is_empty();
        eventually("every replica is in sync", in_sync).await;
        let election = ["--election-type", "preferred", "--all-topic-partitions"];
        let elected = stack.kafka.run_tool("org.apache.kafka.tools.LeaderElectionCommand", &election).await;
        assert!(elected.contains("Successfully completed leader election"), "no leader moved: {elected}");
    }
    stack.caught_up().await;
    writers.stop().await;
    assert_exactly_once(&stack).await;
}

#[tokio::test]
async fn a_topic_that_goes_missing_makes_no_dead_letter() {
    let stack = Stack::start().await;
    let _relay = stack.relay().spawn();
    stack.db.run("SELECT outbox.emit('Order', 1, 'Changed', '0')").await;
    assert_eq!(stack.delivered().await.len(), 1);
    let topic = stack.topic("Order");
    stack.kafka.delete_topic(&topic).await;
    eventually("the topic is gone", async || !stack.kafka.topics().await.contains(&topic)).await;
    emit(&stack.db, "1", 100).await;
    assert_exactly_once(&stack).await;
}

#[tokio::test]
async fn a_record_that_a_module_makes_too_large_is_parked() {
    let stack = Stack::start().await;
    stack.kafka.create_topic(&stack.topic("Order"), 1, &[("max.message.bytes", "4000")]).await;
    stack.upload_module("puppet", "puppet").await;
    stack.db.run("SELECT outbox.enable_module('puppet')").await;
    // The module makes a value of n bytes. The first would fit without its key and headers.
    let emit =
        "SELECT outbox.emit('Order', n, 'Value', json_build_object('n', n)) FROM unnest('{3900, 3000}'::int[]) n";
    stack.db.run(emit).await;
    let _relay = stack.relay().spawn();
    assert_eq!(stack.delivered().await.iter().map(|record| record.text().len()).collect::<Vec<_>>(), [3000]);
    let letters = "SELECT aggregate_id, error LIKE '%too large%' FROM outbox.dead_letters";
    assert_eq!(stack.db.text(letters).await, "3900|t");
}

#[tokio::test]
async fn the_transactional_id_expires_under_a_frozen_relay() {
    let kafka = Kafka::private()
        .set("transactional.id.expiration.ms", "3000")
        .set("transaction.remove.expired.transaction.cleanup.interval.ms", "500")
        .set("transaction.abort.timed.out.transaction.cleanup.interval.ms", "500");
    let (postgres, kafka) = tokio::join!(Postgres::start(), kafka.start());
    let stack = Stack::on(postgres, kafka).await;
    let (relay, writers) = (stack.relay().args(&["-X", "transaction.timeout.ms=5000"]).spawn(), writers(&stack).await);
    for has_successor in [false, true] {
        stack.caught_up().await;
        relay.freeze();
        if has_successor {
            let successor = stack.relay().spawn();
            stack.caught_up().await;
            assert!(successor.terminate().await.success());
        }
        let id = state_topic(&stack).await;
        let list = async || stack.kafka.run_tool("org.apache.kafka.tools.TransactionsCommand", &["list"]).await;
        eventually("the id expires", async || !list().await.contains(&id)).await;
        relay.thaw();
    }
    stack.caught_up().await;
    writers.stop().await;
    assert_exactly_once(&stack).await;
}
