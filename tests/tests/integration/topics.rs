//! Creating topics, and adding partitions to them.

use std::collections::{BTreeMap, BTreeSet};

use outbox_tests::{PATIENCE, Record, Stack, eventually, run};
use rdkafka::admin::{AdminOptions, NewPartitions, ResourceSpecifier};
use rdkafka::producer::{FutureProducer, FutureRecord};

fn partitions(stack: &Stack, topic: &str) -> usize {
    stack.kafka.admin().inner().fetch_metadata(Some(topic), PATIENCE).unwrap().topics()[0].partitions().len()
}

async fn setting(stack: &Stack, topic: &str, name: &str) -> String {
    let described =
        stack.kafka.admin().describe_configs([&ResourceSpecifier::Topic(topic)], &AdminOptions::new()).await;
    described.unwrap().remove(0).unwrap().get(name).unwrap().value.clone().unwrap()
}

async fn grow(stack: &Stack, topic: &str, count: usize) {
    let grown = stack.kafka.admin().create_partitions([&NewPartitions::new(topic, count)], &AdminOptions::new()).await;
    grown.unwrap().remove(0).unwrap();
    eventually("the partitions are there", async || partitions(stack, topic) == count).await;
}

async fn state_topic(stack: &Stack) -> String {
    stack.db.text("SELECT 'outbox.state.' || id FROM outbox._stream").await
}

/// One event for each of 50 orders.
async fn emit_round(stack: &Stack, round: u32) {
    stack.db.run(&format!("SELECT outbox.emit('Order', n, 'Changed', '{round}') FROM generate_series(1, 50) n")).await;
}

#[tokio::test]
async fn new_topics_get_the_options_and_the_state_topic_keeps_its_own() {
    let stack = Stack::start().await;
    let options = ["--topic-partitions=2", "--topic-replication-factor=1", "--topic-config=retention.ms=7200000"];
    let _relay = stack
        .relay()
        .args(&options)
        .env("OUTBOX_TOPIC_CONFIG", "cleanup.policy=compact,delete\nsegment.ms=3600000")
        .spawn();
    emit_round(&stack, 1).await;
    stack.drained().await;

    let (orders, state) = (stack.topic("Order"), state_topic(&stack).await);
    assert_eq!([partitions(&stack, &orders), partitions(&stack, &state)], [2, 1]);
    assert_eq!(setting(&stack, &orders, "retention.ms").await, "7200000");
    assert_eq!(setting(&stack, &orders, "segment.ms").await, "3600000");
    assert_eq!(setting(&stack, &orders, "cleanup.policy").await, "compact,delete");
    assert_eq!(setting(&stack, &state, "cleanup.policy").await, "compact");
    assert_ne!(setting(&stack, &state, "retention.ms").await, "7200000");
}

#[tokio::test]
async fn a_setting_that_kafka_refuses_stalls_and_loses_nothing() {
    let stack = Stack::start().await;
    let relay = stack.relay().args(&["--topic-config", "retention.msec=1"]).spawn();
    emit_round(&stack, 1).await;
    stack.db.wait_for("SELECT problem LIKE '%values of --topic-config%' AND dead_letters = 0 FROM outbox.status").await;
    relay.terminate().await;
    let _relay = stack.relay().spawn();
    assert_eq!(stack.delivered().await.len(), 50);
}

#[tokio::test]
async fn with_creation_off_a_missing_topic_holds_up_only_its_own_events() {
    let stack = Stack::start().await;
    let (options, state) = (stack.relay().args(&["--no-create-topics"]), state_topic(&stack).await);
    let complaint = run(options.clone().args(&["--startup-timeout=1h"]).command()).await.failure();
    assert!(complaint.contains(&format!("the state topic {state} does not exist")), "{complaint}");

    stack.kafka.create_topic(&state, 1, &[("cleanup.policy", "compact")]).await;
    stack.kafka.create_topic(&stack.topic("Order"), 1, &[]).await;
    let _relay = options.spawn();
    stack.db.run("SELECT outbox.emit('Refund', 1, 'Issued', '0')").await;
    emit_round(&stack, 1).await;
    assert_eq!(stack.delivered().await.len(), 50);
    assert!(stack.db.text("SELECT error FROM outbox.dead_letters").await.contains("--no-create-topics"));
    assert!(!stack.kafka.topics().await.contains(&stack.topic("Refund")));

    stack.kafka.create_topic(&stack.topic("Refund"), 1, &[]).await;
    stack.db.run("SELECT outbox.retry_dead_letters()").await;
    stack.db.wait_for("SELECT dead_letters = 0 FROM outbox.status").await;
    assert_eq!(stack.delivered().await.len(), 51);
}

#[tokio::test]
async fn a_changed_partition_count_is_noticed_even_across_a_restart() {
    let stack = Stack::start().await;
    let options = stack.relay().args(&["--topic-partitions=2"]);
    let relay = options.spawn();
    emit_round(&stack, 1).await;
    stack.drained().await;
    assert!(stack.db.holds("SELECT notice IS NULL FROM outbox.status").await);

    grow(&stack, &stack.topic("Order"), 3).await;
    let noticed =
        |change: &str| format!("SELECT notice LIKE '%Order went from {change} partitions%' FROM outbox.status");
    eventually("a busy relay notices", async || {
        emit_round(&stack, 2).await;
        stack.db.holds(&noticed("2 to 3")).await
    })
    .await;

    relay.terminate().await;
    grow(&stack, &stack.topic("Order"), 5).await;
    let _relay = options.spawn();
    emit_round(&stack, 3).await;
    stack.db.wait_for(&noticed("3 to 5")).await;
}

/// The steps of docs/topics.md. A consumer that has read all that came before the pause then finds each
/// aggregate's later events in one partition, in order.
#[tokio::test]
async fn partitions_added_during_a_pause_reorder_nothing() {
    let stack = Stack::start().await;
    let _relay = stack.relay().args(&["--topic-partitions=2"]).spawn();
    emit_round(&stack, 1).await;
    stack.drained().await;

    stack.db.run("SELECT outbox.pause()").await;
    emit_round(&stack, 2).await;
    stack.db.wait_for("SELECT oldest_pending_age > '3 s' AND delivered_events = 50 FROM outbox.status").await;
    let consumed = stack.kafka.read(&stack.topic("Order")).await;
    grow(&stack, &stack.topic("Order"), 7).await;
    stack.db.run("SELECT outbox.resume()").await;
    stack.drained().await;
    stack.db.wait_for("SELECT notice LIKE '%from 2 to 7 partitions%' FROM outbox.status").await;
    emit_round(&stack, 3).await;

    let later: Vec<Record> = stack.delivered().await.into_iter().filter(|record| !consumed.contains(record)).collect();
    assert_eq!(later.iter().map(|record| record.partition).collect::<BTreeSet<_>>().len(), 7);
    let mut rounds: BTreeMap<_, Vec<&str>> = BTreeMap::new();
    for record in &later {
        rounds.entry((record.key(), record.partition)).or_default().push(record.text());
    }
    assert_eq!(rounds.into_values().collect::<Vec<_>>(), vec![["2", "3"]; 50]);
}

#[tokio::test]
async fn each_partitioner_agrees_with_librdkafka() {
    let stack = Stack::start().await;
    for name in ["murmur2_random", "murmur2", "consistent_random", "consistent", "fnv1a_random", "fnv1a"] {
        let (ours, theirs) = (stack.topic(name), stack.topic(&format!("peer-{name}")));
        stack.kafka.create_topics(&[&ours, &theirs], 7, &[]).await;
        let relay = stack.relay().args(&["-X", &format!("partitioner={name}")]).spawn();
        let emit = format!("outbox.emit('{name}', 'é' || left(md5(n::text), n), 'Added', '0')");
        stack.db.run(&format!("SELECT {emit} FROM generate_series(0, 29) n")).await;
        stack.drained().await;
        relay.terminate().await;

        let mut config = stack.kafka.client_config();
        let producer: FutureProducer = config.set("partitioner", name).set("linger.ms", "0").create().unwrap();
        let records = stack.kafka.read(&ours).await;
        assert_eq!(records.len(), 30);
        for record in records {
            let sent = producer.send(FutureRecord::to(&theirs).key(record.key()).payload("0"), PATIENCE).await;
            assert_eq!(record.partition, sent.unwrap().partition, "{name}, {}", record.key());
        }
    }
}

#[tokio::test]
async fn many_topics_are_counted_at_once() {
    let stack = Stack::start().await;
    let _relay = stack.relay().args(&["--topic-partitions=1"]).spawn();
    let emit = "SELECT outbox.emit('Order' || n, 1, 'Changed', '0') FROM generate_series(1, 20) n";
    stack.db.run(emit).await;
    assert_eq!(stack.delivered().await.len(), 20);
    grow(&stack, &stack.topic("Order7"), 2).await;
    eventually("the relay notices", async || {
        stack.db.run(emit).await;
        stack.db.holds("SELECT notice LIKE '%Order7 went from 1 to 2 partitions%' FROM outbox.status").await
    })
    .await;
}

#[tokio::test]
async fn small_records_never_add_up_past_a_topics_low_limit() {
    let stack = Stack::start().await;
    stack.kafka.create_topic(&stack.topic("Order"), 2, &[("max.message.bytes", "2000")]).await;
    stack
        .db
        .run("SELECT outbox.emit('Order', n, 'Changed', to_json(repeat('x', n))) FROM generate_series(1, 500) n")
        .await;
    let relay = stack.relay().args(&["-X", "compression.type=none"]).spawn();
    assert_eq!(stack.delivered().await.len(), 500);
    assert_eq!(relay.log().matches("delivering the stream").count(), 1, "{}", relay.log());
}
