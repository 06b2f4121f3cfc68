//! The procedures of docs/debezium.md, while the application writes.

use std::collections::HashMap;
use std::time::Duration;

use outbox_tests::{Database, Isolation, Port, Stack, scratch_dir};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord};
use serde_json::json;
use tokio::task::JoinHandle;

use super::{Imported, connector, worker};

/// Each event's payload is its number within its aggregate.
struct Application {
    db: Database,
    writers: Vec<JoinHandle<()>>,
}

impl Application {
    async fn install(db: &Database) -> Self {
        db.run(
            "CREATE TABLE aggregates AS SELECT id, 0 AS n FROM generate_series(1, 20) id;
             ALTER TABLE aggregates ADD PRIMARY KEY (id);
             CREATE TABLE stop ();
             CREATE TABLE outboxevent (id bigserial PRIMARY KEY, aggregatetype text, aggregateid text, type text,
                 payload jsonb, status text DEFAULT 'PENDING')",
        )
        .await;
        Self { db: db.clone(), writers: Vec::new() }
    }

    fn start(&mut self) {
        let write = |db: Database| async move {
            let session = db.connect().await;
            while session.one("SELECT NOT EXISTS (SELECT FROM stop)").await {
                let id = fastrand::u8(1..=20);
                session.run(&format!("BEGIN; UPDATE aggregates SET n = n + 1 WHERE id = {id}")).await;
                let insert = "INSERT INTO outboxevent (aggregatetype, aggregateid, type, payload)";
                session
                    .run(&format!(
                        "{insert} SELECT 'Order', id, 'Changed', to_jsonb(n) FROM aggregates WHERE id = {id}"
                    ))
                    .await;
                session.run(if fastrand::u8(..10) == 0 { "ROLLBACK" } else { "COMMIT" }).await;
            }
        };
        self.writers = (0..4).map(|_| tokio::spawn(write(self.db.clone()))).collect();
    }

    async fn writes_more(&self) {
        let before: i64 = self.db.one("SELECT sum(n) FROM aggregates").await;
        self.db.wait_for(&format!("SELECT sum(n) > {before} + 500 FROM aggregates")).await;
    }

    async fn stop(&mut self) {
        self.db.run("INSERT INTO stop DEFAULT VALUES").await;
        for writer in self.writers.drain(..) {
            writer.await.unwrap();
        }
    }

    /// Every aggregate's events are there once and in order: from the old sender, the relay, and the old sender again.
    async fn check(&self, stack: &Stack) {
        let mut last = HashMap::new();
        let mut from_relay = HashMap::<_, Vec<bool>>::new();
        for record in stack.records(Isolation::ReadCommitted).await {
            let n = record.json().as_i64().unwrap();
            let before = last.insert(record.key().to_owned(), n).unwrap_or(0);
            assert_eq!(before + 1, n, "{record:?}");
            from_relay.entry(record.key().to_owned()).or_default().push(record.header("createdAt").is_some());
        }
        let rows = self.db.rows("SELECT id::text, n::bigint FROM aggregates").await;
        assert_eq!(last, rows.iter().map(|row| (row.get(0), row.get(1))).collect());
        for mut senders in from_relay.into_values() {
            senders.dedup();
            assert_eq!(senders, [false, true, false]);
        }
    }
}

/// The messages give Debezium something to acknowledge.
async fn debezium_passes(db: &Database, lsn: &str) {
    db.wait_for(&format!(
        "SELECT confirmed_flush_lsn > '{lsn}', pg_logical_emit_message(true, 'outbox', 'cutover')
         FROM pg_replication_slots WHERE slot_name = 'debezium'"
    ))
    .await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "make test-full"]
async fn from_debezium_and_back_with_no_gap_repeat_or_reordering() {
    let stack = Stack::start().await;
    let db = &stack.db;
    let mut application = Application::install(db).await;
    let (brokers, rest, dir) = (stack.kafka.address(), Port::reserve(), scratch_dir());
    let connect = worker(&brokers, &rest, &dir);
    // Debezium's default, and the harder case: the publication is in use when the switch changes it.
    let config = connector(&stack, &json!({"publication.autocreate.mode": "all_tables"}), &stack.topic_prefix);
    let connectors = [json!({"name": "outbox", "config": config})];
    let debezium = connect.start(&connectors, db).await;
    application.start();
    application.writes_more().await;

    let imported = Imported::from(&config, &["--worker-config", connect.worker_file().to_str().unwrap()]).await;
    let relay = imported.relay(&stack);
    relay.wait_for_log("delivering").await;
    // Debezium is behind at the switch, so a relay that did not wait would overtake it.
    debezium.freeze();
    application.writes_more().await;
    let session = db.connect().await;
    session.run(&format!("BEGIN; SELECT outbox.pause(); {}", imported.sql)).await;
    session.run("ALTER PUBLICATION dbz_publication SET (publish = '')").await;
    let switch = session.text("SELECT pg_current_wal_insert_lsn()").await;
    session.run("COMMIT").await;
    application.writes_more().await;
    debezium.thaw();
    debezium_passes(db, &switch).await;
    debezium.terminate().await;
    db.run("SELECT outbox.resume()").await;
    application.writes_more().await;

    db.run("SELECT outbox.unadopt('outboxevent'); ALTER PUBLICATION dbz_publication SET (publish = 'insert')").await;
    application.writes_more().await;
    stack.drained().await;
    let _debezium = connect.start(&connectors, db).await;
    application.writes_more().await;
    application.stop().await;
    debezium_passes(db, &db.text("SELECT pg_current_wal_insert_lsn()").await).await;
    application.check(&stack).await;
}

/// Claims a few rows at a time, so it falls behind, until the table `halt` exists and nothing is left for it.
async fn poll(db: Database, producer: FutureProducer, topic: String) {
    let session = db.connect().await;
    loop {
        session.run("BEGIN").await;
        let halting: bool = session.one("SELECT to_regclass('halt') IS NOT NULL").await;
        let claim = "SELECT id::text AS text, aggregateid, payload::text FROM outboxevent WHERE status = 'PENDING'
                     ORDER BY id LIMIT 50 FOR UPDATE SKIP LOCKED";
        let rows = session.rows(claim).await;
        for row in &rows {
            let [id, key, payload] = [0, 1, 2].map(|column| row.get::<_, &str>(column));
            let headers = OwnedHeaders::new().insert(Header { key: "id", value: Some(id) });
            producer
                .send(FutureRecord::to(&topic).key(key).payload(payload).headers(headers), Duration::ZERO)
                .await
                .unwrap();
            session.run(&format!("UPDATE outboxevent SET status = 'SENT' WHERE id = {id}")).await;
        }
        session.run("COMMIT").await;
        if halting && rows.is_empty() {
            return;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn from_a_poller_and_back_with_no_gap_repeat_or_reordering() {
    let stack = Stack::start().await;
    let db = &stack.db;
    let mut application = Application::install(db).await;
    stack.kafka.create_topic(&stack.topic("Order"), 6, &[]).await;
    let mut config = stack.kafka.client_config();
    let producer: FutureProducer = config.set("partitioner", "murmur2_random").set("linger.ms", "0").create().unwrap();
    let start_poller = || tokio::spawn(poll(db.clone(), producer.clone(), stack.topic("Order")));
    let (poller, _relay) = (start_poller(), stack.relay().spawn());
    application.start();
    db.wait_for("SELECT count(DISTINCT aggregateid) = 20 FROM outboxevent WHERE status = 'SENT'").await;

    db.run("SELECT outbox.adopt('outboxevent', backfill => $$status = 'PENDING'$$, mark => $$status = 'SENT'$$)").await;
    application.writes_more().await;
    db.run("CREATE TABLE halt ()").await;
    poller.await.unwrap();

    db.run("SELECT outbox.unadopt('outboxevent')").await;
    stack.drained().await;
    application.writes_more().await;
    application.stop().await;
    start_poller().await.unwrap();
    application.check(&stack).await;
}
