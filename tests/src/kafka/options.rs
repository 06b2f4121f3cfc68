//! How a new cluster is set up.

use std::fs;

use super::java::{NEWEST, QUICK_JVM, STURDY, java_with, properties};
use super::{Broker, Kafka, join};
use crate::{Port, run};

pub struct KafkaOptions {
    brokers: usize,
    settings: String,
    /// More entries for `listeners`, and for `listener.security.protocol.map`.
    listeners: (String, String),
    jvm: &'static [&'static str],
    jars: &'static str,
}

impl KafkaOptions {
    /// Only for a cluster that no test kills.
    pub fn newest(self) -> Self {
        Self { jars: NEWEST, ..self }
    }

    /// With three, topics have three replicas and outlast one broker.
    pub fn brokers(self, brokers: usize) -> Self {
        Self { brokers, ..self }
    }

    /// A line of server.properties.
    pub fn set(self, name: &str, value: &str) -> Self {
        Self { settings: self.settings + &properties([(name, value)]), ..self }
    }

    /// Another listener for a cluster of one broker: `listener("TLS", "SSL", &port)`.
    pub fn listener(mut self, name: &str, protocol: &str, port: &Port) -> Self {
        self.listeners.0 += &format!(",{name}://{port}");
        self.listeners.1 += &format!(",{name}:{protocol}");
        self
    }

    pub fn jvm(self, jvm: &'static [&'static str]) -> Self {
        Self { jvm, ..self }
    }

    pub async fn start(self) -> Kafka {
        let brokers: Vec<Broker> = (0..self.brokers).map(|_| Broker::reserve()).collect();
        let voters = join(brokers.iter().enumerate().map(|(id, broker)| format!("{id}@{}", broker.controller)));
        let replicas = self.brokers.min(3).to_string();
        let in_sync = if self.brokers >= 3 { "2" } else { "1" };
        // 16 bytes in base64, which must not begin with a dash.
        let cluster_id = format!("{}A", &uuid::Uuid::new_v4().simple().to_string()[..21]);

        for (id, broker) in brokers.iter().enumerate() {
            let Broker { direct, controller, behind_proxy, proxy, dir, .. } = broker;
            let (more, protocols) = &self.listeners;
            let protocols = format!("DIRECT:PLAINTEXT,PROXIED:PLAINTEXT,CONTROLLER:PLAINTEXT{protocols}");
            let defaults = properties([
                ("process.roles", "broker,controller"),
                ("node.id", &id.to_string()),
                ("controller.quorum.voters", &voters),
                ("controller.listener.names", "CONTROLLER"),
                ("inter.broker.listener.name", "DIRECT"),
                ("listeners", &format!("DIRECT://{direct},PROXIED://{behind_proxy},CONTROLLER://{controller}{more}")),
                ("advertised.listeners", &format!("DIRECT://{direct},PROXIED://{proxy}{more}")),
                ("listener.security.protocol.map", &protocols),
                ("log.dirs", &dir.path().join("data").to_string_lossy()),
                ("num.partitions", "6"),
                ("default.replication.factor", &replicas),
                ("min.insync.replicas", in_sync),
                ("offsets.topic.num.partitions", "1"),
                ("offsets.topic.replication.factor", &replicas),
                ("transaction.state.log.num.partitions", "1"),
                ("transaction.state.log.replication.factor", &replicas),
                ("transaction.state.log.min.isr", in_sync),
                ("group.initial.rebalance.delay.ms", "0"),
                ("log.cleaner.dedupe.buffer.size", "8388608"),
            ]);
            fs::write(broker.config(), defaults + &self.settings).unwrap();
            let mut format = java_with(self.jars, "java", "WARN");
            format.args(QUICK_JVM).args(["kafka.tools.StorageTool", "format", "--cluster-id", &cluster_id, "-c"]);
            format.arg(broker.config());
            run(format).await.success();
        }

        let kafka = Kafka { brokers: brokers.into(), jvm: self.jvm, jars: self.jars, shared: false };
        (0..self.brokers).for_each(|id| kafka.spawn(id));
        for id in 0..self.brokers {
            kafka.wait_until_ready(id).await;
        }
        kafka
    }
}

impl Kafka {
    /// A cluster of the test's own: `Kafka::private().brokers(3).start().await`.
    pub fn private() -> KafkaOptions {
        KafkaOptions {
            brokers: 1,
            settings: String::new(),
            listeners: Default::default(),
            jvm: QUICK_JVM,
            jars: STURDY,
        }
    }
}
