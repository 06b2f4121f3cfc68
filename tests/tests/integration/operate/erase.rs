//! `outbox.erase()` leaves no copy, wherever the events have got to.

use outbox_tests::{Kafka, Link, Postgres, Stack};

use super::{emit, emit_huge, ids, small_topic, user_with};

const ERASE: &str = "SELECT outbox.erase('User', 'ann')";

async fn start() -> Stack {
    let stack = Stack::start().await;
    small_topic(&stack, "User").await;
    stack.db.wait_for("SELECT reader = 'decoder' FROM outbox.status").await;
    stack
}

async fn batched(stack: &Stack, events: u32) {
    stack.db.wait_for(&format!("SELECT (outbox._newest_batch()).end_position = {events}")).await;
}

#[tokio::test]
async fn pending_batches_are_blanked_and_their_neighbours_arrive() {
    let stack = start().await;
    let events =
        [emit("User", "bob", 1..=1), emit("User", "ann", 1..=3), emit("User", "bob", 2..=2), emit("Pet", "ann", 1..=1)];
    stack.db.run(&events.concat()).await;
    batched(&stack, 6).await;

    let admin = user_with(&stack, "outbox_admin").await;
    admin.run("BEGIN; SELECT outbox.erase('User', 'bob'); ROLLBACK").await;
    assert_eq!((admin.one::<i64>(ERASE).await, admin.one::<i64>(ERASE).await), (3, 0));
    let refusal = admin.error(&format!("BEGIN ISOLATION LEVEL REPEATABLE READ; {ERASE}")).await;
    assert!(refusal.message().contains("READ COMMITTED"));
    assert_eq!(stack.db.text("SELECT count(*), min(reader) FROM outbox.events, outbox.status").await, "3|decoder");

    let _relay = stack.relay().spawn();
    assert_eq!(ids(&stack.delivered().await), ["Pet-ann-1", "User-bob-1", "User-bob-2"]);
}

#[tokio::test]
async fn what_only_the_decoder_has_is_not_delivered() {
    let stack = start().await;
    let _relay = stack.relay().spawn();
    let eraser = stack.db.connect().await;
    // The keeper stands still from here on, and the decoder does not.
    eraser.run("BEGIN; SELECT outbox.erase('User', 'nobody')").await;
    stack.db.run(&[emit("User", "ann", 1..=2), emit("User", "bob", 1..=1)].concat()).await;
    assert_eq!(eraser.one::<i64>(ERASE).await, 2);
    eraser.run("COMMIT").await;
    assert_eq!(ids(&stack.delivered().await), ["User-bob-1"]);

    stack.db.wait_for("SELECT reader = 'decoder' FROM outbox.status").await;
    eraser.run(&format!("{} {ERASE}; {}", emit("User", "ann", 3..=3), emit("User", "ann", 4..=4))).await;
    assert_eq!(ids(&stack.delivered().await), ["User-bob-1", "User-ann-4"]);
}

#[tokio::test]
async fn dead_letters_go_and_the_hold_lifts() {
    let stack = start().await;
    let _relay = stack.relay().spawn();
    stack.db.run(&[emit_huge("User", "ann"), emit("User", "ann", 1..=2)].concat()).await;
    stack.drained().await;
    stack.db.run("SELECT outbox.discard_dead_letters('User-ann-1')").await;

    assert_eq!(stack.db.one::<i64>(ERASE).await, 3);
    let left = "SELECT (SELECT count(*) FROM outbox._dead_letters), (SELECT count(*) FROM outbox._holds),
                    (SELECT count(*) FROM outbox._discarded), dead_letters + held_events FROM outbox.status";
    assert_eq!(stack.db.text(left).await, "0|0|0|0");
    stack.db.run(&emit("User", "ann", 3..=3)).await;
    assert_eq!(ids(&stack.delivered().await), ["User-ann-3"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_relay_that_waits_for_kafka_forgets_what_it_fetched() {
    let (postgres, kafka) = tokio::join!(Postgres::start(), Kafka::private().start());
    let stack = Stack::on(postgres, kafka).await;
    let proxy = stack.kafka.proxies().await.remove(0);
    let relay = stack.relay().brokers(&proxy.port.to_string()).spawn();
    stack.db.run(&emit("User", "bob", 1..=1)).await;
    stack.drained().await;
    proxy.set(Link::Cut);
    stack.db.run(&emit("User", "ann", 1..=2)).await;
    stack.db.wait_for("SELECT cause = 'kafka' FROM outbox.status").await;

    stack.db.run(ERASE).await;
    relay.wait_for_log("no longer holds the lease").await;
    proxy.set(Link::Up);
    assert_eq!(ids(&stack.delivered().await), ["User-bob-1"]);
}

#[tokio::test]
async fn it_waits_for_a_replay_and_takes_its_copies_too() {
    let stack = Stack::with(Postgres::options().without_preload()).await;
    stack.db.run(&emit("User", "ann", 1..=2)).await;
    let replayer = stack.db.connect().await;
    replayer.run("BEGIN; SELECT outbox.replay('-infinity')").await;
    let commit_once_it_waits = async {
        stack.db.wait_for("SELECT bool_or(NOT granted) FROM pg_locks").await;
        replayer.run("COMMIT").await;
    };
    assert_eq!(tokio::join!(stack.db.one::<i64>(ERASE), commit_once_it_waits).0, 4);
}
