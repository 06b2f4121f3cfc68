//! Several databases share a server and a Kafka cluster.

use super::*;

struct Tenant {
    db: Database,
    prefix: String,
    _relay: Relay,
}

impl Tenant {
    fn of(stack: &Stack, name: &str) -> Self {
        let (db, prefix) = (stack.postgres.database(name, "postgres"), format!("{}{name}.", stack.topic_prefix));
        let relay = stack.relay().database_url(&stack.postgres.database(name, "relay").url);
        Self { db, _relay: relay.topic(&format!("{prefix}{{aggregate_type}}")).spawn(), prefix }
    }

    async fn create(stack: &Stack, name: &str) -> Self {
        stack.postgres.create_database(name).await.run("CREATE EXTENSION outbox").await;
        Self::of(stack, name)
    }

    async fn write_and_check(&self, stack: &Stack) {
        outbox_tests::Load::on(self.db.clone()).writers(2).write(scale(200, 10_000)).await;
        self.db.wait_for("SELECT pending_events = 0 FROM outbox.status").await;
        Ledger::check(&self.db, &stack.kafka, &self.prefix, Isolation::ReadCommitted).await.assert_exactly_once();
    }
}

#[tokio::test]
async fn each_database_is_delivered_on_its_own() {
    let mut stack = Stack::start().await;
    let (first, paused) = (Tenant::of(&stack, "postgres"), Tenant::create(&stack, "paused").await);
    stack.postgres.create_database("seed").await.run("CREATE EXTENSION outbox").await;
    for name in ["second", "third"] {
        stack.db.run(&format!("CREATE DATABASE {name} TEMPLATE seed")).await;
    }
    let (second, third) = (Tenant::of(&stack, "second"), Tenant::of(&stack, "third"));
    paused.db.run("SELECT outbox.pause()").await;
    emit(&paused.db, "1", 10).await;
    tokio::join!(first.write_and_check(&stack), second.write_and_check(&stack), third.write_and_check(&stack));
    stack.postgres.crash().await;
    paused.db.run("SELECT outbox.resume()").await;
    for tenant in [first, second, third, paused] {
        tenant.write_and_check(&stack).await;
        assert_eq!(tenant.db.text("SELECT notice FROM outbox.status").await, "");
    }
}

#[tokio::test]
async fn a_shortage_of_replication_slots_is_named_and_stops_nothing() {
    let stack = Stack::with(Postgres::options().set("max_replication_slots", "1")).await;
    let first = Tenant::of(&stack, "postgres");
    status(&stack, "reader = 'decoder'").await;
    let second = Tenant::create(&stack, "second").await;
    second.db.wait_for("SELECT reader = 'table' AND reader_reason LIKE '%replication slots%' FROM outbox.status").await;
    tokio::join!(first.write_and_check(&stack), second.write_and_check(&stack));
}

#[tokio::test]
async fn a_shortage_of_worker_slots_is_named() {
    // The launcher and two more.
    let options = Postgres::options().set("max_worker_processes", "3").set("max_logical_replication_workers", "0");
    let mut stack = Stack::with(options).await;
    let first = Tenant::of(&stack, "postgres");
    status(&stack, "reader = 'decoder'").await;
    let second = Tenant::create(&stack, "second").await;
    for tenant in [&first, &second] {
        let named = "SELECT reader = 'table' AND reader_reason LIKE '%raise max_worker_processes' FROM outbox.status";
        tenant.db.wait_for(named).await;
        tenant.write_and_check(&stack).await;
    }

    let third = Tenant::create(&stack, "third").await;
    emit(&third.db, "1", 10).await;
    third
        .db
        .wait_for("SELECT state = 'stalled' AND problem LIKE '%raise max_worker_processes' FROM outbox.status")
        .await;
    stack.postgres.configure("max_worker_processes", "8");
    stack.postgres.restart().await;
    third.write_and_check(&stack).await;
}
