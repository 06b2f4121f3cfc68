//! Each stall is named in `outbox.status`, `outbox status`, `/readyz` and the metrics.

use std::time::{Duration, Instant};

use outbox_tests::{Endpoint, Kafka, Link, Postgres, Proxy, Relay, RelayOptions, Stack, eventually, outbox};

use super::{emit, outbox_as, user_with};

const PROMISE: Duration = Duration::from_secs(10);

struct Watched {
    stack: Stack,
    endpoint: Endpoint,
}

impl Watched {
    async fn start() -> Self {
        Self { stack: Stack::start().await, endpoint: Endpoint::reserve() }
    }

    async fn flowing_relay(&self, options: RelayOptions) -> Relay {
        let relay = options.args(&["--listen", &self.endpoint.address()]).spawn();
        self.flows().await;
        relay
    }

    async fn flows(&self) {
        self.stack.db.run(&emit("Order", "1", 1..=1)).await;
        self.stack.drained().await;
        self.stack.db.wait_for("SELECT state = 'ok' AND cause IS NULL AND problem IS NULL FROM outbox.status").await;
        eventually("it is ready", async || self.endpoint.get("/readyz").await == (200, "ok\n".into())).await;
        self.endpoint.wait_for_metric("outbox_flowing", 1.0).await;
    }

    /// Call it right after causing the stall.
    async fn names(&self, state: &str, cause: &str, words: &str) {
        let (Self { stack, endpoint }, began) = (self, Instant::now());
        let named = format!("state = '{state}' AND cause = '{cause}' AND problem LIKE '%{words}%'");
        stack.db.wait_for(&format!("SELECT {named} FROM outbox.status")).await;
        eventually("/readyz names the stall", async || {
            let (code, body) = endpoint.get("/readyz").await;
            code == 503 && body.starts_with(&format!("{state} ({cause}): ")) && body.contains(words)
        })
        .await;
        endpoint.wait_for_metric(&format!(r#"outbox_state{{state="{state}",cause="{cause}"}}"#), 1.0).await;
        println!("{cause} was named after {:?}", began.elapsed());
        assert!(began.elapsed() < PROMISE, "{cause} was named only after {:?}", began.elapsed());

        assert_eq!(endpoint.metric("outbox_flowing").await, Some(0.0));
        assert_eq!(endpoint.get("/livez").await.0, 200);
        let printed = outbox_as(stack, "outbox_monitor", &["status"]).await;
        assert_eq!(printed.status.code(), Some(3), "{printed:?}");
        assert!(printed.stdout.contains(cause) && printed.stdout.contains(words), "{printed:?}");
    }
}

#[tokio::test]
async fn no_relay() {
    let watched = Watched::start().await;
    let url = user_with(&watched.stack, "outbox_monitor").await.url;
    let _monitor = Relay::spawn(outbox(&["monitor", "--database-url", &url, "--listen", &watched.endpoint.address()]));
    let relay = watched.stack.relay().spawn();
    watched.flows().await;

    relay.kill().await;
    watched.stack.db.run(&emit("Order", "1", 2..=8)).await;
    watched.names("no_relay", "no_relay", "no relay is connected").await;
    watched.endpoint.wait_for_metric("outbox_pending_events", 7.0).await;
    assert_eq!(watched.endpoint.metric("outbox_relay_active").await, None);
}

#[tokio::test(flavor = "multi_thread")]
async fn no_broker_even_with_nothing_to_send() {
    let (postgres, kafka) = tokio::join!(Postgres::start(), Kafka::private().start());
    let watched = Watched { stack: Stack::on(postgres, kafka).await, endpoint: Endpoint::reserve() };
    let proxy = watched.stack.kafka.proxies().await.remove(0);
    let _relay = watched.flowing_relay(watched.stack.relay().brokers(&proxy.port.to_string())).await;

    proxy.set(Link::Cut);
    watched.names("stalled", "kafka", "Kafka").await;
    assert!(watched.endpoint.metric(r#"outbox_errors_total{kind="kafka"}"#).await >= Some(1.0));
    proxy.set(Link::Up);
    watched.flows().await;
}

#[tokio::test]
async fn a_module_that_cannot_load() {
    let watched = Watched::start().await;
    watched.stack.upload_module("router", "route_by_content").await;
    let _relay = watched.flowing_relay(watched.stack.relay()).await;

    watched.stack.db.run(r#"SELECT outbox.enable_module('router', config => '{"unknown": 1}')"#).await;
    watched.stack.db.run(&emit("Order", "1", 2..=2)).await;
    // An unoptimised build may take longer than the promise to compile the module. The status says so meanwhile.
    let began = Instant::now();
    watched.stack.db.wait_for("SELECT cause = 'module' FROM outbox.status").await;
    assert!(began.elapsed() < PROMISE, "the module was named only after {:?}", began.elapsed());
    watched.stack.db.wait_for("SELECT problem LIKE '%cannot load%' FROM outbox.status").await;
    watched.names("stalled", "module", "module router version 1: cannot load").await;
    watched.stack.db.run("SELECT outbox.disable_module('router')").await;
    watched.flows().await;
}

#[tokio::test]
async fn paused_workers_off_and_a_blocked_keeper() {
    let watched = Watched::start().await;
    let Stack { db, postgres, .. } = &watched.stack;
    let _relay = watched.flowing_relay(watched.stack.relay()).await;

    db.run("SELECT outbox.pause()").await;
    watched.names("paused", "paused", "outbox.resume()").await;
    db.run("SELECT outbox.resume()").await;
    watched.flows().await;

    postgres.set("outbox.workers", "off").await;
    watched.names("workers_off", "workers_off", "outbox.workers is off").await;
    postgres.set("outbox.workers", "on").await;
    watched.flows().await;

    let locker = db.connect().await;
    locker.run("BEGIN; LOCK outbox._batches IN SHARE MODE").await;
    let pid: i32 = locker.one("SELECT pg_backend_pid()").await;
    db.run(&emit("Order", "1", 2..=2)).await;
    watched.names("stalled", "keeper", &format!("process {pid}")).await;
    locker.run("ROLLBACK").await;
    watched.flows().await;
}

#[tokio::test]
async fn a_standby_down() {
    let watched = Watched::start().await;
    let postgres = &watched.stack.postgres;
    let mut standby = postgres.standby("second").await;
    postgres.set("synchronous_commit", "local").await;
    postgres.set("synchronous_standby_names", "second").await;
    let _relay = watched.flowing_relay(watched.stack.relay()).await;

    standby.stop().await;
    watched.names("stalled", "synchronous_standby", "synchronous standby").await;
    standby.start_again().await;
    watched.flows().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn no_database_leaves_the_relay_alive_and_shows_no_stale_backlog() {
    let watched = Watched::start().await;
    let Watched { stack, endpoint } = &watched;
    let proxy = Proxy::to(&stack.postgres.port).await;
    let url = format!("postgresql://relay@{}/postgres", proxy.port);
    let _relay = watched.flowing_relay(stack.relay().database_url(&url)).await;

    proxy.set(Link::BlackHole);
    endpoint.wait_for_metric(r#"outbox_state{state="stalled",cause="database"}"#, 1.0).await;
    assert_eq!((endpoint.get("/livez").await.0, endpoint.get("/readyz").await.0), (200, 503));
    assert_eq!(endpoint.metric("outbox_pending_events").await, None);
    proxy.set(Link::Up);
    watched.flows().await;
}
