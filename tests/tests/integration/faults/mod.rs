//! The promises of docs/guarantees.md, under each fault that it lists.

mod brokers;
mod clones;
mod cursor;
mod databases;
mod disk;
mod failover;
mod interrupts;
mod network;
mod relays;
mod resources;
mod restore;
mod rewinds;
mod schema;
mod server;

use std::time::Duration;

use outbox_tests::{Chaos, Database, Isolation, Kafka, Ledger, Postgres, Relay, Stack, Writers, eventually, scale};

const AT_LEAST_ONCE: &[&str] = &["--delivery", "at-least-once"];

async fn private_stack() -> Stack {
    let (postgres, kafka) = tokio::join!(Postgres::start(), Kafka::private().start());
    Stack::on(postgres, kafka).await
}

fn relay_for_both(stack: &Stack, standby: &Postgres) -> Relay {
    stack.relay().database_url(&format!("postgres://relay@{},{}/postgres", standby.port, stack.postgres.port)).spawn()
}

async fn writers(stack: &Stack) -> Writers {
    stack.load().writers(scale(2, 4)).pause(Duration::from_millis(scale(30, 3))).start().await
}

/// All five counts are 0, a `read_uncommitted` consumer sees nothing worse than repeats, and nothing is parked.
async fn assert_exactly_once(stack: &Stack) {
    let verdict = stack.check(Isolation::ReadCommitted).await;
    println!("{verdict:?}");
    verdict.assert_exactly_once();
    assert_at_least_once(stack).await;
}

async fn assert_at_least_once(stack: &Stack) {
    stack.check(Isolation::ReadUncommitted).await.assert_at_least_once();
    assert_eq!(stack.db.text("SELECT dead_letters + held_events FROM outbox.status").await, "0");
}

async fn status(stack: &Stack, condition: &str) {
    stack.db.wait_for(&format!("SELECT {condition} FROM outbox.status")).await;
}

/// One transaction of events of one aggregate.
async fn emit(db: &Database, aggregate_id: &str, events: u32) {
    Ledger::create(db).await;
    db.run(&format!(
        "SELECT ledger.emit('Order', '{aggregate_id}', 'Changed', n::text) FROM generate_series(1, {events}) n"
    ))
    .await;
}

async fn state_topic(stack: &Stack) -> String {
    stack.db.text("SELECT 'outbox.state.' || id FROM outbox._stream").await
}

/// Emits an event that its topic refuses, and one behind it.
async fn emit_dead_letter(stack: &Stack) {
    stack.kafka.create_topic(&stack.topic("Scan"), 1, &[("max.message.bytes", "20000")]).await;
    Ledger::create(&stack.db).await;
    stack.db.run("SELECT ledger.emit('Scan', '1', 'Added', to_json(repeat('x', n))::text) FROM unnest('{30000, 1}'::int[]) n").await;
}

async fn deliver_dead_letter(stack: &Stack) {
    status(stack, "(dead_letters, held_events) = (1, 1)").await;
    stack.kafka.limit_topic(&stack.topic("Scan"), 100_000).await;
    let is_retried = "SELECT dead_letters + held_events = 0 FROM outbox.status, outbox.retry_dead_letters()";
    eventually("the dead letter is delivered", async || stack.db.holds(is_retried).await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_short_run_of_chaos() {
    Chaos::run(scale(1, fastrand::u64(..)), Duration::ZERO, scale(6, 40)).await;
}
