//! `outbox verify`.

use std::time::Duration;

use outbox_tests::{Finished, Stack, eventually};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord};

use super::{emit, emit_huge, outbox_as, small_topic};

async fn verify(stack: &Stack, more: &[&str]) -> Finished {
    let (brokers, topic) = (stack.kafka.address(), stack.topic("{aggregate_type}"));
    let arguments = ["verify", "--since", "1h", "--brokers", &brokers, "--topic", &topic];
    outbox_as(stack, "outbox_admin", &[&arguments[..], more].concat()).await
}

async fn lose_topic(stack: &Stack, topic: &str) {
    stack.kafka.delete_topic(topic).await;
    eventually("the topic is gone", async || stack.kafka.topics().await.iter().all(|name| name != topic)).await;
}

#[tokio::test]
async fn it_lists_the_missing_and_the_repeated_and_resends_the_missing() {
    let stack = Stack::start().await;
    small_topic(&stack, "Order").await;
    let relay = stack.relay().spawn();
    let shares_an_id = emit("Order", "1", 1..=1);
    let events = [emit("Order", "1", 1..=600), shares_an_id, emit("Lost", "1", 1..=2), emit_huge("Order", "2")];
    stack.db.run(&events.concat()).await;
    stack.drained().await;
    relay.terminate().await;
    stack.db.run(&emit("Order", "1", 601..=601)).await;
    assert_eq!(verify(&stack, &[]).await.success(), "Events: 605, dead: 1, found: 603, pending: 1\n");

    let (orders, lost) = (stack.topic("Order"), stack.topic("Lost"));
    lose_topic(&stack, &lost).await;
    let producer: FutureProducer = stack.kafka.client_config().create().unwrap();
    for id in [&b"Order-1-7"[..], b"\xff\0"] {
        let headers = OwnedHeaders::new().insert(Header { key: "id", value: Some(id) });
        producer.send(FutureRecord::<(), ()>::to(&orders).headers(headers), Duration::ZERO).await.unwrap();
    }
    let report = verify(&stack, &["--resend"]).await;
    assert_eq!(report.status.code(), Some(3), "{report:?}");
    let expected = format!(
        "repeated  Order-1-7  Order 1  Changed  {orders}\n\
         missing   Lost-1-1  Lost 1  Changed  {lost}\n\
         missing   Lost-1-2  Lost 1  Changed  {lost}\n\
         Events: 605, dead: 1, found: 600, missing: 2, pending: 1, repeated: 1\n\
         Queued for the relay: 2\n"
    );
    assert_eq!(report.stdout, expected);

    let _relay = stack.relay().spawn();
    stack.db.run("SELECT outbox.replay('-infinity', aggregate_type => 'Lost')").await;
    stack.drained().await;
    assert_eq!(verify(&stack, &["--aggregate-type", "Lost"]).await.success(), "Events: 2, found: 2\n");
}

#[tokio::test]
async fn it_knows_what_modules_drop_reroute_and_multiply() {
    let stack = Stack::start().await;
    let _relay = stack.relay().spawn();
    let reroute = format!(r#"SELECT outbox.emit('Order', 1, 'Topic', '{{"text": "{}"}}');"#, stack.topic("Elsewhere"));
    stack.db.run(&reroute).await;
    stack.drained().await;
    stack.upload_module("puppet", "puppet").await;
    stack.db.run("SELECT outbox.enable_module('puppet')").await;
    stack.db.run(&reroute).await;
    stack
        .db
        .run("SELECT outbox.emit('Order', 1, 'Copies', json_build_object('n', n)) FROM unnest('{0, 3}'::int[]) n")
        .await;
    stack.drained().await;
    assert_eq!(verify(&stack, &[]).await.success(), "Events: 4, dropped by a module: 1, found: 3\n");

    stack.db.run("SELECT outbox.disable_module('puppet')").await;
    let elsewhere = ["--event-type", "Topic", "--also-topic", &stack.topic("Elsewhere")];
    assert_eq!(verify(&stack, &elsewhere).await.success(), "Events: 2, found: 2\n");
}

#[tokio::test]
async fn what_compaction_may_have_removed_is_not_resent() {
    let stack = Stack::start().await;
    let _relay = stack.relay().topic(&stack.topic("Before")).spawn();
    stack.db.run(&emit("Order", "1", 1..=1)).await;
    stack.drained().await;
    stack.kafka.create_topic(&stack.topic("Order"), 1, &[("cleanup.policy", "compact")]).await;

    let printed = verify(&stack, &["--resend"]).await.success();
    assert_eq!(printed, "Events: 1, absent from a compacted topic: 1\nQueued for the relay: 0\n");
}

#[tokio::test]
async fn it_finds_records_under_any_routing() {
    let stack = Stack::start().await;
    for (aggregate_type, options) in [
        ("Renamed", "--rename-header id=eventId,replay=again"),
        ("Added", "--omit-header id --add-header event={id:json} --key {aggregate_type}:{aggregate_id}"),
        ("Keyed", "--omit-header id,replay --key {id}"),
        ("Dated", "--timestamp-header at"),
    ] {
        let options: Vec<_> = options.split(' ').collect();
        let relay = stack.relay().args(&options).spawn();
        let event = format!(r#"SELECT outbox.emit('{aggregate_type}', 1, 'Placed', '1', '{{"at": 86400000}}');"#);
        stack.kafka.create_topic(&stack.topic(aggregate_type), 1, &[("retention.ms", "-1")]).await;
        stack.db.run(&event).await;
        stack.db.run(&format!("SELECT outbox.replay('-infinity', aggregate_type => '{aggregate_type}')")).await;
        stack.db.run(&event).await;
        stack.drained().await;
        relay.terminate().await;
        let printed = verify(&stack, &[&options[..], &["--aggregate-type", aggregate_type, "--resend"]].concat()).await;
        assert_eq!(printed.success(), "Events: 2, found: 2\nQueued for the relay: 0\n", "{options:?}");
    }
    let refusal = verify(&stack, &["--omit-header", "id", "--resend"]).await.failure();
    assert!(refusal.contains("no record carries its event's id"), "{refusal}");
}

#[tokio::test]
async fn of_two_events_with_one_id_the_lost_one_is_missing() {
    let stack = Stack::start().await;
    let _relay = stack.relay().spawn();
    stack.db.run("SELECT outbox.emit(type, 1, 'Made', '1', id => 7) FROM unnest('{Lost, Kept}'::text[]) type").await;
    stack.db.run("SELECT outbox.replay('-infinity', aggregate_type => 'Kept')").await;
    stack.drained().await;
    let lost = stack.topic("Lost");
    lose_topic(&stack, &lost).await;

    let expected = format!("missing   7  Lost 1  Made  {lost}\nEvents: 2, found: 1, missing: 1\n");
    assert_eq!(verify(&stack, &[]).await.stdout, expected);
}
