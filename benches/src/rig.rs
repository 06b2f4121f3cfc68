//! A new PostgreSQL and a new deliverer for one run, on the broker that all runs share.

use std::process::Command;
use std::time::Duration;

use outbox_tests::{
    Kafka, Link, PATIENCE, Port, Postgres, PostgresOptions, Process, Proxy, Stack, eventually, scratch_dir,
};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::{Offset, TopicPartitionList};
use tempfile::TempDir;

use crate::debezium;
use crate::plan::{Plan, System};
use crate::tap::Tap;
use crate::writers::{MARKER, Writers};

pub struct Rig {
    pub plan: Plan,
    pub stack: Stack,
    pub writers: Writers,
    deliverer: Option<Process>,
    markers: Tap,
    proxy: Option<Proxy>,
    connect_port: Port,
    dir: TempDir,
}

impl Rig {
    /// Returns it warmed up.
    pub async fn start(plan: &Plan, kafka: &Kafka) -> Self {
        let stack = stack(plan, kafka).await;
        let topics = plan.events.aggregate_types().iter().map(|name| stack.topic(name)).collect::<Vec<_>>();
        kafka.create_topics(&topics.iter().map(String::as_str).collect::<Vec<_>>(), partitions(plan), &[]).await;
        kafka.create_topic(&stack.topic(MARKER), 1, &[]).await;
        let proxy = if plan.broker_round_trip_ms > 0 { kafka.proxies().await.pop() } else { None };
        if let Some(proxy) = &proxy {
            proxy.set(Link::Delayed(Duration::from_millis(plan.broker_round_trip_ms) / 2));
        }

        let mut rig = Self {
            plan: plan.clone(),
            writers: Writers::new(plan, &stack.postgres).await,
            markers: Tap::on(kafka, &stack.topic(MARKER), 1),
            stack,
            deliverer: None,
            proxy,
            connect_port: Port::reserve(),
            dir: scratch_dir(),
        };
        rig.enable_modules().await;
        rig.start_deliverer().await;
        rig.writers.flat_out(plan.warm_up, 1, 100).await;
        rig.writers.mark().await;
        rig.caught_up().await;
        if plan.held > 0 {
            rig.hold_events_behind_dead_letters().await;
        }
        rig
    }

    async fn enable_modules(&self) {
        self.stack.db.run(self.plan.setup).await;
        for (step, module) in self.plan.modules.iter().enumerate() {
            let name = format!("step_{step}");
            self.stack.upload_module(&name, module.example).await;
            let arguments = format!("'{name}', aggregate_types => '{{Order}}', config => '{}'", module.config);
            self.stack.db.run(&format!("SELECT outbox.enable_module({arguments})")).await;
        }
    }

    /// Ten aggregates each begin with an event that is too large for its topic.
    async fn hold_events_behind_dead_letters(&self) {
        let (held, db) = (self.plan.held, &self.stack.db);
        self.stack.kafka.create_topic(&self.stack.topic("Stuck"), 1, &[("max.message.bytes", "2000")]).await;
        db.run("SELECT outbox.emit('Stuck', n, 'Large', substring(noise() FOR 9000)) FROM generate_series(0, 9) n")
            .await;
        db.run(&format!(
            "SELECT count(outbox.emit('Stuck', n % 10, 'Small', '{{}}')) FROM generate_series(1, {held}) n"
        ))
        .await;
        self.stack.drained().await;
        db.wait_for(&format!("SELECT held_events = {held} FROM outbox.status")).await;
    }

    pub fn deliverer(&self) -> &Process {
        self.deliverer.as_ref().expect("it has started")
    }

    pub async fn start_deliverer(&mut self) {
        let Self { plan, stack, dir, .. } = &*self;
        let brokers = self.proxy.as_ref().map_or(stack.kafka.address(), |proxy| proxy.port.to_string());
        let spawn = |name, mut command: Command| Process::spawn(name, &mut command, &dir.path().join("log"), "KILL");
        self.deliverer = Some(match plan.system {
            System::Outbox => {
                let delivery = if plan.exactly_once { "exactly-once" } else { "at-least-once" };
                spawn("the relay", stack.relay().brokers(&brokers).args(&["--delivery", delivery]).command())
            }
            System::Poller => {
                let mut command = Command::new(std::env::current_exe().unwrap());
                command.args(["--poll", &stack.postgres.database("postgres", "relay").url, &brokers]);
                spawn("the poller", command)
            }
            System::DebeziumForThroughput | System::DebeziumForLatency => {
                debezium::start(plan, &stack.postgres, &brokers, &self.connect_port, dir.path()).await
            }
        });
    }

    /// Holds or releases delivery, and keeps the process warm.
    pub async fn hold(&self, held: bool) {
        let db = &self.stack.db;
        match self.plan.system {
            // Paused, the table reader would still do its part before the clock starts.
            System::Outbox if self.plan.table_reader => {
                self.stack.postgres.set("outbox.workers", if held { "off" } else { "on" }).await;
                let keepers = "SELECT FROM pg_stat_activity WHERE backend_type = 'outbox keeper'";
                db.wait_for(&format!("SELECT EXISTS ({keepers}) <> {held}")).await;
            }
            System::Outbox => db.run(if held { "SELECT outbox.pause()" } else { "SELECT outbox.resume()" }).await,
            _ if held => self.deliverer().freeze(),
            _ => self.deliverer().thaw(),
        }
    }

    /// Waits for the next marker, and for the records that it may have overtaken. Returns when the marker arrived.
    pub async fn caught_up(&mut self) -> f64 {
        let (_, arrival) = self.markers.next().await;
        // A transaction cannot be overtaken by the next, and modules may have chosen other topics.
        if !self.plan.exactly_once {
            let client: BaseConsumer = self.stack.kafka.client_config().create().unwrap();
            eventually("every record is stored", async || self.stored(&client) >= self.writers.written).await;
        }
        arrival
    }

    fn stored(&self, client: &BaseConsumer) -> u64 {
        let mut ends = TopicPartitionList::new();
        for aggregate_type in self.plan.events.aggregate_types() {
            ends.add_partition_range(&self.stack.topic(&aggregate_type), 0, partitions(&self.plan) - 1);
        }
        ends.set_all_offsets(Offset::End).unwrap();
        let ends = client.offsets_for_times(ends, PATIENCE).unwrap();
        ends.elements().iter().filter_map(|end| u64::try_from(end.offset().to_raw()?).ok()).sum()
    }

    pub async fn wal_bytes(&self) -> f64 {
        self.stack.db.one("SELECT (pg_current_wal_insert_lsn() - '0/0')::float8").await
    }

    /// Leaves the broker empty for the next run.
    pub async fn dismantle(self) {
        let kafka = self.stack.kafka.clone();
        drop(self);
        let topics = async || kafka.topics().await.into_iter().filter(|name| !name.starts_with("__"));
        let names: Vec<String> = topics().await.collect();
        kafka.delete_topics(&names.iter().map(String::as_str).collect::<Vec<_>>()).await;
        eventually("the topics are gone", async || topics().await.next().is_none()).await;
    }
}

pub fn partitions(plan: &Plan) -> i32 {
    if plan.events.topics == 1 { 6 } else { 1 }
}

pub fn server() -> PostgresOptions {
    Postgres::options()
        .set("fsync", "on")
        .set("dynamic_shared_memory_type", "posix")
        .set("shared_buffers", "1GB")
        .set("max_wal_size", "8GB")
        .set("default_toast_compression", "lz4")
        .set("wal_sender_timeout", "0")
}

async fn stack(plan: &Plan, kafka: &Kafka) -> Stack {
    let mut options = server();
    if plan.table_reader || plan.system == System::Poller {
        options = options.set("wal_level", "replica");
    }
    if plan.drop_once_delivered {
        options = options.set("outbox.retention", "0");
    }
    if plan.system == System::Outbox {
        return Stack::on(options.start().await, kafka.clone()).await;
    }
    let postgres = options.without_preload().start().await;
    postgres.db().run("CREATE ROLE relay LOGIN SUPERUSER").await;
    Stack { db: postgres.db(), postgres, kafka: kafka.clone(), topic_prefix: "outbox.event.".to_owned() }
}
