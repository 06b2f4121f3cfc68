//! Runs the services, and does to them what production would.

use std::collections::BTreeSet;
use std::process::Command;

use outbox_tests::{
    Database, Isolation, Kafka, Postgres, Process, Record, Relay, RelayOptions, eventually, scratch_dir,
};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord};
use tempfile::TempDir;

use crate::service::DEAD_LETTERS;

const PARTITIONS: i32 = 3;
const ORDERS_A_ROUND: i64 = 50;
/// So that an order times out because of a fault, and not because of the queue before it.
const MAX_PENDING: i64 = 100;
const SERVICES: [(&str, &str, &[&str]); 3] = [
    ("order", include_str!("order.sql"), &["outbox.event.CheckoutReply", "outbox.event.Checkout"]),
    ("inventory", include_str!("inventory.sql"), &["outbox.event.Inventory"]),
    ("payment", include_str!("payment.sql"), &["outbox.event.Payment"]),
];

pub struct Service {
    pub name: &'static str,
    pub db: Database,
    pub process: Process,
    command: Command,
    relay: Relay,
    relay_options: RelayOptions,
}

impl Service {
    async fn start(index: usize, postgres: &Postgres, kafka: &Kafka, logs: &TempDir) -> Self {
        let (name, schema, topics) = SERVICES[index];
        let user = format!("{name}_service");
        let owner = postgres.create_database(name).await;
        owner.run("CREATE EXTENSION outbox").await;
        owner.run(&format!("CREATE ROLE {user} LOGIN IN ROLE outbox_emitter")).await;
        owner.run(&format!("CREATE ROLE {name}_relay LOGIN IN ROLE outbox_relay")).await;
        owner.run(&format!("GRANT CREATE ON SCHEMA public TO {user}")).await;
        let own = postgres.database(name, &user);
        own.run(schema).await;

        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["serve", name, &own.url, &kafka.address()]).args(topics);
        let process = Process::spawn(name, &mut command, &logs.path().join(name), "KILL");
        let relay_options = RelayOptions::new(&postgres.database(name, &format!("{name}_relay")).url, &kafka.address());
        Self { name, db: owner, process, command, relay: relay_options.spawn(), relay_options }
    }

    async fn kill(&mut self) {
        self.process.kill().await;
        self.restart_if_ended();
    }

    fn restart_if_ended(&mut self) {
        if self.process.exit_status().is_some() {
            self.process = Process::spawn(self.name, &mut self.command, self.process.log_path(), "KILL");
        }
    }
}

pub struct Shop {
    /// Order, inventory and payment.
    pub services: Vec<Service>,
    pub kafka: Kafka,
    producer: FutureProducer,
    _postgres: Postgres,
    _logs: TempDir,
}

fn topics() -> impl Iterator<Item = &'static str> {
    SERVICES.iter().flat_map(|(_, _, topics)| topics.iter().copied())
}

impl Shop {
    pub async fn open() -> Self {
        let (postgres, kafka) = tokio::join!(Postgres::start(), Kafka::private().start());
        for topic in topics().chain([DEAD_LETTERS]) {
            kafka.create_topic(topic, PARTITIONS, &[]).await;
        }
        let (mut services, logs) = (Vec::new(), scratch_dir());
        for index in 0..SERVICES.len() {
            services.push(Service::start(index, &postgres, &kafka, &logs).await);
        }
        for service in &services {
            service.db.wait_for("SELECT state = 'ok' FROM outbox.status").await;
        }
        let producer = kafka.client_config().create().unwrap();
        Self { services, kafka, producer, _postgres: postgres, _logs: logs }
    }

    /// Returns when every order is settled.
    pub async fn trade(&mut self, orders: i64) {
        let session = self.services[0].db.connect().await;
        let pending = "SELECT count(*) FROM orders WHERE state = 'pending'";
        for first in (0..orders).step_by(ORDERS_A_ROUND as usize) {
            self.wait_until(&format!("SELECT ({pending}) <= {MAX_PENDING}")).await;
            let kill_before = first + fastrand::i64(0..ORDERS_A_ROUND);
            for id in first..orders.min(first + ORDERS_A_ROUND) {
                if id == kill_before {
                    self.kill_something().await;
                }
                let (customer, product, quantity) = (id % 100, fastrand::i64(0..20), fastrand::i64(1..=5));
                let total = quantity * (100 + product);
                session.run(&format!("CALL place_order({id}, {customer}, {product}, {quantity}, {total})")).await;
            }
            match first / ORDERS_A_ROUND % 16 {
                1 => self.replay(0.2).await,
                2 => self.silence(1 + fastrand::usize(..2)).await,
                _ => {}
            }
        }
        self.wait_until(&format!("SELECT ({pending}) = 0 AND every(finished_at IS NOT NULL) FROM outbox.sagas")).await;
    }

    async fn wait_until(&mut self, sql: &str) {
        eventually(sql, async || {
            self.services.iter_mut().for_each(Service::restart_if_ended);
            self.services[0].db.holds(sql).await
        })
        .await;
    }

    async fn kill_something(&mut self) {
        let service = &mut self.services[fastrand::usize(..SERVICES.len())];
        if fastrand::u8(..4) == 0 {
            println!("killing the relay of the {} service", service.name);
            service.relay.kill().await;
            service.relay = service.relay_options.spawn();
        } else {
            println!("killing the {} service", service.name);
            service.kill().await;
        }
    }

    /// Freezes a participant until a step has timed out on it. What it then answers is late.
    async fn silence(&mut self, index: usize) {
        println!("freezing the {} service", self.services[index].name);
        self.services[index].process.freeze();
        let step = ["reserve", "charge"][index - 1];
        self.wait_until(&format!(
            "SELECT count(*) FILTER (WHERE state = 'compensating' AND reason = 'timed_out' AND step = '{step}') >= 5
                OR count(*) FILTER (WHERE state = 'running') = 0 FROM outbox.sagas"
        ))
        .await;
        self.services[index].process.thaw();
    }

    /// Sends a share of all events so far again, with their ids, as a producer's replay does.
    pub async fn replay(&self, share: f64) {
        let is_read = |name: &str| topics().any(|topic| topic == name);
        let mut records = self.kafka.read_matching(is_read, Isolation::ReadCommitted).await;
        records.retain(|record| record.header("replay").is_none() && fastrand::f64() < share);
        records.iter_mut().for_each(|record| record.headers.push(("replay".into(), Some("true".into()))));
        println!("replaying {} events", records.len());
        self.produce(&records).await;
    }

    /// Ends each partition with such events, so once they are dead letters, all before them has been consumed too.
    pub async fn send_unreadable(&mut self) -> BTreeSet<String> {
        let faults = [("2", "Reply", "{}"), ("1", "Unheard", "{}"), ("1", "Reply", "no JSON")];
        let mut records = Vec::new();
        for (topic, partition) in topics().flat_map(|topic| (0..PARTITIONS).map(move |partition| (topic, partition))) {
            for (version, event_type, value) in faults {
                let id = uuid::Uuid::now_v7().to_string();
                let headers = [("id", id.as_str()), ("eventType", event_type), ("schemaVersion", version)];
                let headers = headers.map(|(name, value)| (name.to_owned(), Some(value.into()))).into();
                let (topic, value) = (topic.to_owned(), Some(value.into()));
                records.push(Record { topic, partition, offset: 0, timestamp: 0, key: None, value, headers });
            }
        }
        self.produce(&records).await;
        let sent: BTreeSet<String> = records.iter().map(|record| record.id().to_owned()).collect();
        eventually("the unreadable events are dead letters", async || {
            self.services.iter_mut().for_each(Service::restart_if_ended);
            self.dead_letters().await.is_superset(&sent)
        })
        .await;
        sent
    }

    pub async fn dead_letters(&self) -> BTreeSet<String> {
        self.kafka.read(DEAD_LETTERS).await.iter().map(|record| record.id().to_owned()).collect()
    }

    async fn produce(&self, records: &[Record]) {
        let send = |record: &Record| {
            let headers = record.headers.iter().map(|(key, value)| Header { key, value: value.as_ref() });
            let headers = headers.fold(OwnedHeaders::new(), OwnedHeaders::insert);
            let copy = FutureRecord::to(&record.topic).partition(record.partition).headers(headers);
            let copy = FutureRecord { key: record.key.as_ref(), payload: record.value.as_ref(), ..copy };
            self.producer.send_result(copy).map_err(|(error, _)| error).unwrap()
        };
        for chunk in records.chunks(10_000) {
            for delivery in chunk.iter().map(send).collect::<Vec<_>>() {
                delivery.await.unwrap().unwrap();
            }
        }
    }
}
