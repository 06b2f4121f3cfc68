//! Throw-away Apache Kafka clusters, each node both broker and controller.

mod java;
mod options;
mod topics;

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rdkafka::ClientConfig;
use rdkafka::admin::AdminClient;
use rdkafka::client::DefaultClientContext;
use tempfile::TempDir;
use tokio::sync::OnceCell;

use self::java::{QUICK_JVM, java_with};
pub use self::java::{java, properties};
pub use self::options::KafkaOptions;
use crate::{Port, Process, Proxy, eventually, run, scratch_dir};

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

    /// The output of one of Kafka's tools: `run_tool("org.apache.kafka.tools.TopicCommand", &["--list"])`.
    pub async fn run_tool(&self, class: &str, arguments: &[&str]) -> String {
        let mut command = java("java", "WARN");
        command.args(QUICK_JVM).args([class, "--bootstrap-server", &self.address()]).args(arguments);
        run(command).await.success()
    }
}

fn join(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(",")
}

/// Keeps librdkafka's blocking calls from holding up the test's other tasks.
pub(crate) async fn blocking<T: Send + 'static>(call: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(call).await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}
