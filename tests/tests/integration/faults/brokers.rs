//! Brokers die, leaders move, and topics vanish.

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
