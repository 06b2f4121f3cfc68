//! Kafka's cursor is gone, hidden or wrong.

use outbox_tests::PATIENCE;
use rdkafka::producer::{FutureProducer, FutureRecord, Producer};

use super::*;

/// The present cursor, moved to a batch that the database never issued.
async fn forged_cursor(stack: &Stack, position: i64) -> String {
    let mut cursor = stack.kafka.read(&state_topic(stack).await).await.pop().expect("a cursor").json();
    cursor["position"] = position.into();
    cursor["batch"] = uuid::Uuid::new_v4().to_string().into();
    cursor.to_string()
}

async fn write_cursor(producer: &FutureProducer, topic: &str, cursor: &str) {
    producer.send(FutureRecord::to(topic).key("cursor").payload(cursor), PATIENCE).await.unwrap();
}

#[tokio::test]
async fn the_state_topic_is_deleted() {
    let stack = Stack::start().await;
    let (_relay, writers) = (stack.relay().spawn(), writers(&stack).await);
    writers.advance(scale(300, 20_000)).await;
    stack.caught_up().await;
    stack.kafka.delete_topic(&state_topic(&stack).await).await;
    status(&stack, "notice LIKE 'Kafka has no cursor%'").await;
    stack.caught_up().await;
    writers.stop().await;
    assert_exactly_once(&stack).await;
}

#[tokio::test]
async fn a_new_cluster_gets_only_what_was_pending() {
    let (mut stack, new_cluster) = tokio::join!(Stack::start(), Kafka::private().start());
    let relay = stack.relay().spawn();
    stack.load().write(scale(500, 50_000)).await;
    assert_exactly_once(&stack).await;
    relay.kill().await;

    stack.db.run("TRUNCATE ledger.events").await;
    stack.load().write(100).await;
    (stack.kafka, stack.topic_prefix) = (new_cluster, "outbox.event.".into());
    let _relay = stack.relay().spawn();
    assert_exactly_once(&stack).await;
    status(&stack, "notice LIKE 'Kafka has no cursor%'").await;
}

#[tokio::test]
async fn a_cursor_that_the_database_never_issued_skips_nothing() {
    let stack = Stack::start().await;
    let producer = stack.kafka.client_config().create().unwrap();
    // Each round has 10 events pending, after 10 more delivered: far ahead, among the pending, and behind.
    for position in [None, Some(1_000_000_000), Some(25), Some(3)] {
        emit(&stack.db, "1", 10).await;
        if let Some(position) = position {
            write_cursor(&producer, &state_topic(&stack).await, &forged_cursor(&stack, position).await).await;
        }
        let relay = stack.relay().spawn();
        assert_exactly_once(&stack).await;
        assert!(relay.terminate().await.success());
    }
}

#[tokio::test]
async fn an_open_transaction_on_the_state_topic_does_not_hide_the_cursor() {
    let stack = Stack::start().await;
    let doomed = stack.relay().failpoints("BeforeAcknowledge=return").spawn();
    doomed.wait_for_log("delivering the stream").await;
    let topic = state_topic(&stack).await;
    eventually("there is a cursor", async || !stack.kafka.read(&topic).await.is_empty()).await;

    let mut config = stack.kafka.client_config();
    config.set("transactional.id", &stack.topic_prefix).set("transaction.timeout.ms", "600000").set("linger.ms", "0");
    let stranger: FutureProducer = config.create().unwrap();
    stranger.init_transactions(PATIENCE).unwrap();
    stranger.begin_transaction().unwrap();
    let forged = forged_cursor(&stack, 0).await;
    write_cursor(&stranger, &topic, &forged).await;
    emit(&stack.db, "1", 10).await;
    doomed.exited().await;
    // Once aborted, these bury the cursor deeper than a relay looks at first, and at second.
    for _ in 0..300 {
        write_cursor(&stranger, &topic, &forged).await;
    }

    let _relay = stack.relay().spawn();
    status(&stack, "pending_events = 10 AND problem LIKE 'cannot read outbox.state.% to its end%'").await;
    stranger.abort_transaction(PATIENCE).unwrap();
    assert_exactly_once(&stack).await;
}
