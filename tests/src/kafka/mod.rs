//! Throw-away Apache Kafka clusters, each node both broker and controller.

use std::ffi::OsStr;
use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rdkafka::ClientConfig;
use rdkafka::admin::{AdminClient, AdminOptions, AlterConfig, NewTopic, ResourceSpecifier, TopicReplication};
use rdkafka::client::DefaultClientContext;
use tempfile::TempDir;
use tokio::sync::OnceCell;

use crate::process::isolated;
use crate::{PATIENCE, Port, Process, Proxy, environment, eventually, janitor, run, scratch_dir};

const NEWEST: &str = "kafka";
/// For brokers that may be killed. The newest drops a transaction's markers for a partition that has no leader
/// (KAFKA-20734), and no client can mend that.
const STURDY: &str = "kafka-4.1";

/// Trades peak speed for a quick start.
const QUICK_JVM: &[&str] = &["-Xmx1g", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"];

/// A `java` command with Kafka's jars on its class path, which logs at `level` to its output.
pub fn java(program: impl AsRef<OsStr>, level: &str) -> Command {
    java_with(NEWEST, program, level)
}

fn java_with(jars: &str, program: impl AsRef<OsStr>, level: &str) -> Command {
    let mut command = isolated(program);
    command.arg("-cp").arg(environment::jars(jars).join("*"));
    // Its compression libraries unpack themselves there, and a killed JVM leaves them behind.
    command.arg(format!("-Djava.io.tmpdir={}", janitor::folder().display()));
    command.args(["-XX:-UsePerfData", &format!("-Dlog4j2.level={level}")]);
    command
}

/// The text of a Java properties file. Of two lines with one name, the later wins.
pub fn properties<'a>(settings: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    settings.into_iter().map(|(name, value)| format!("{name}={value}\n")).collect()
}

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

struct Broker {
    process: Mutex<Option<Arc<Process>>>,
    direct: Port,
    controller: Port,
    behind_proxy: Port,
    proxy: Arc<Port>,
    dir: TempDir,
}

impl Broker {
    fn reserve() -> Self {
        let [direct, controller, behind_proxy, proxy] = std::array::from_fn(|_| Port::reserve());
        Self { process: Mutex::default(), direct, controller, behind_proxy, proxy: proxy.into(), dir: scratch_dir() }
    }

    fn config(&self) -> PathBuf {
        self.dir.path().join("server.properties")
    }
}

/// A handle on a cluster, which stops with its last handle. Brokers are numbered from 0. Topics get six partitions.
#[derive(Clone)]
pub struct Kafka {
    brokers: Arc<[Broker]>,
    jvm: &'static [&'static str],
    jars: &'static str,
    shared: bool,
}

impl Kafka {
    /// The one broker that all tests of a run share.
    pub async fn shared() -> Self {
        static SHARED: OnceCell<Kafka> = OnceCell::const_new();
        Self { shared: true, ..SHARED.get_or_init(|| Self::private().newest().start()).await.clone() }
    }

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

    pub fn is_shared(&self) -> bool {
        self.shared
    }

    /// The value for `--brokers`.
    pub fn address(&self) -> String {
        join(self.brokers.iter().map(|broker| broker.direct.to_string()))
    }

    /// A proxy in front of each broker. A client that starts at one of them is only ever told of the others.
    pub async fn proxies(&self) -> Vec<Proxy> {
        let mut proxies = Vec::new();
        for broker in self.own_brokers() {
            proxies.push(Proxy::listen(broker.proxy.clone(), &broker.behind_proxy).await);
        }
        proxies
    }

    fn own_brokers(&self) -> &[Broker] {
        assert!(!self.shared, "other tests use this broker; start one with Kafka::private()");
        &self.brokers
    }

    /// A broker's process, to kill, terminate, freeze or thaw.
    pub fn broker(&self, id: usize) -> Arc<Process> {
        self.own_brokers()[id].process.lock().unwrap().clone().unwrap()
    }

    /// Starts a broker that has ended, with its data and ports.
    pub async fn start_again(&self, id: usize) {
        assert!(self.broker(id).exit_status().is_some(), "broker {id} is still running");
        self.spawn(id);
        self.wait_until_ready(id).await;
    }

    fn spawn(&self, id: usize) {
        let broker = &self.brokers[id];
        let mut command = java_with(self.jars, "java", "WARN");
        command.args(self.jvm).arg("kafka.Kafka").arg(broker.config());
        let process = Process::spawn(&format!("broker {id}"), &mut command, &broker.dir.path().join("log"), "KILL");
        *broker.process.lock().unwrap() = Some(process.into());
    }

    async fn wait_until_ready(&self, id: usize) {
        let address = self.brokers[id].direct.to_string();
        eventually(&format!("broker {id} serves"), async || {
            self.broker(id).assert_running();
            if tokio::net::TcpStream::connect(&address).await.is_err() {
                return false;
            }
            let client: AdminClient<_> = self.client_config().set("bootstrap.servers", &address).create().unwrap();
            let metadata = blocking(move || client.inner().fetch_metadata(None, Duration::from_secs(2))).await;
            metadata.is_ok_and(|metadata| metadata.brokers().iter().any(|broker| broker.id() == id as i32))
        })
        .await;
    }

    /// The start of any client's configuration.
    pub fn client_config(&self) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", self.address()).set("socket.nagle.disable", "true");
        config
    }

    pub fn admin(&self) -> AdminClient<DefaultClientContext> {
        self.client_config().create().unwrap()
    }

    /// The names of all topics, sorted.
    pub async fn topics(&self) -> Vec<String> {
        let admin = self.admin();
        let metadata = blocking(move || admin.inner().fetch_metadata(None, PATIENCE)).await.expect("list the topics");
        let mut names: Vec<String> = metadata.topics().iter().map(|topic| topic.name().to_owned()).collect();
        names.sort();
        names
    }

    pub async fn create_topic(&self, name: &str, partitions: i32, settings: &[(&str, &str)]) {
        self.create_topics(&[name], partitions, settings).await;
    }

    pub async fn create_topics(&self, names: &[&str], partitions: i32, settings: &[(&str, &str)]) {
        let topic = |name| NewTopic {
            config: settings.to_vec(),
            ..NewTopic::new(name, partitions, TopicReplication::Fixed(-1))
        };
        let topics: Vec<_> = names.iter().copied().map(topic).collect();
        for result in self.admin().create_topics(&topics, &admin_options()).await.unwrap() {
            result.expect("create the topic");
        }
        let all_there = |there: Vec<String>| names.iter().all(|name| there.iter().any(|topic| topic == name));
        eventually("the topics are there", async || all_there(self.topics().await)).await;
    }

    /// Makes `max.message.bytes` the topic's only setting.
    pub async fn limit_topic(&self, name: &str, bytes: usize) {
        let bytes = bytes.to_string();
        let change = AlterConfig::new(ResourceSpecifier::Topic(name)).set("max.message.bytes", &bytes);
        self.admin().alter_configs([&change], &admin_options()).await.unwrap().remove(0).expect("alter the topic");
    }

    pub async fn delete_topic(&self, name: &str) {
        self.delete_topics(&[name]).await;
    }

    pub async fn delete_topics(&self, names: &[&str]) {
        for result in self.admin().delete_topics(names, &admin_options()).await.unwrap() {
            result.expect("delete the topic");
        }
    }

    /// The output of one of Kafka's tools: `run_tool("org.apache.kafka.tools.TopicCommand", &["--list"])`.
    pub async fn run_tool(&self, class: &str, arguments: &[&str]) -> String {
        let mut command = java("java", "WARN");
        command.args(QUICK_JVM).args([class, "--bootstrap-server", &self.address()]).args(arguments);
        run(command).await.success()
    }
}

fn admin_options() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(PATIENCE)).operation_timeout(Some(PATIENCE))
}

fn join(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(",")
}

/// Keeps librdkafka's blocking calls from holding up the test's other tasks.
pub(crate) async fn blocking<T: Send + 'static>(call: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(call).await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}
