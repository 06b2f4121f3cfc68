//! The links on both sides of the relay fail.

use outbox_tests::{Link, Proxy, RelayOptions, is_kafka_commit};

use super::*;

struct Network {
    stack: Stack,
    postgres: Proxy,
    kafka: Proxy,
}

impl Network {
    async fn start() -> Self {
        let stack = private_stack().await;
        Self { postgres: Proxy::to(&stack.postgres.port).await, kafka: stack.kafka.proxies().await.remove(0), stack }
    }

    fn relay(&self, arguments: &[&str]) -> Relay {
        let url = format!("postgres://relay@{}/postgres", self.postgres.port);
        RelayOptions::new(&url, &self.kafka.port.to_string()).args(arguments).spawn()
    }

    /// Emits four events that each take a request of their own, of which the broker will not find the first's topic.
    async fn turn_first_request_away(&self, aggregate_type: &str) {
        let topic = self.stack.topic(aggregate_type);
        self.kafka.set(Link::Delayed(Duration::from_millis(100)));
        self.kafka.intercept(move |request| {
            let is_produce = matches!(request, [0, _, _, _, 0, 0, ..]);
            let name = request.windows(topic.len()).position(|name| is_produce && name == topic.as_bytes())?;
            request[name] = b'X';
            Some(Link::Up)
        });
        Ledger::create(&self.stack.db).await;
        let emit = format!("ledger.emit('{aggregate_type}', '1', 'Added', to_json(repeat('x', 600000))::text)");
        self.stack.db.run(&format!("SELECT {emit} FROM generate_series(1, 4)")).await;
    }

    /// Each fault lasts until the status shows it.
    async fn break_each_link(&self) {
        let writers = writers(&self.stack).await;
        for link in [Link::Cut, Link::BlackHole].repeat(scale(1, 3)) {
            for (proxy, symptom) in [(&self.postgres, "state = 'no_relay'"), (&self.kafka, "problem LIKE '%Kafka%'")] {
                self.stack.caught_up().await;
                status(&self.stack, "state = 'ok'").await;
                proxy.set(link);
                status(&self.stack, symptom).await;
                proxy.set(Link::Up);
            }
        }
        writers.stop().await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn each_link_is_cut_and_black_holed() {
    let network = Network::start().await;
    let _relay = network.relay(&[]);
    network.break_each_link().await;
    assert_exactly_once(&network.stack).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "make test-full"]
async fn each_link_of_an_at_least_once_relay_is_cut_and_black_holed() {
    let network = Network::start().await;
    let _relay = network.relay(AT_LEAST_ONCE);
    network.break_each_link().await;
    assert_at_least_once(&network.stack).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn half_open_connections_are_given_up() {
    let network = Network::start().await;
    let (_relay, writers) = (network.relay(&[]), writers(&network.stack).await);
    for proxy in [&network.postgres, &network.kafka] {
        network.stack.caught_up().await;
        proxy.strand();
    }
    network.stack.caught_up().await;
    writers.stop().await;
    assert_exactly_once(&network.stack).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_commit_succeeds_and_reports_an_error() {
    const MARK: &str = "the reply to this commit is lost";
    let network = Network::start().await;
    let Network { stack, kafka, .. } = &network;
    let _relay = network.relay(&["-X", "compression.type=none"]);
    emit(&stack.db, "1", 1).await;
    stack.drained().await;

    let mut is_sent = false;
    kafka.black_hole_after(move |request| {
        is_sent |= String::from_utf8_lossy(request).contains(MARK);
        is_sent && is_kafka_commit(request)
    });
    let lease = stack.db.text("SELECT lease FROM outbox._stream").await;
    emit(&stack.db, MARK, 10).await;
    stack.db.wait_for(&format!("SELECT lease IS DISTINCT FROM '{lease}' FROM outbox._stream")).await;
    assert_eq!(stack.records(Isolation::ReadCommitted).await.len(), 11);
    assert_eq!(stack.db.text("SELECT pending_events FROM outbox.status").await, "10");
    kafka.set(Link::Up);
    assert_exactly_once(stack).await;
}

/// As from a broker that has only just made the topic, or only just restarted.
#[tokio::test(flavor = "multi_thread")]
async fn a_partition_turns_its_first_request_away_and_takes_the_next() {
    let network = Network::start().await;
    let Network { stack, kafka, .. } = &network;
    for delivery in ["exactly-once", "at-least-once"] {
        network.turn_first_request_away(delivery).await;
        let relay = network.relay(&["--delivery", delivery]);
        assert_exactly_once(stack).await;
        assert_eq!(kafka.link(), Link::Up, "no request was turned away");
        assert!(relay.terminate().await.success());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_topic_that_was_made_again_turns_its_first_request_away() {
    let network = Network::start().await;
    let Network { stack, kafka, .. } = &network;
    let (topic, _relay) = (stack.topic("Order"), network.relay(&[]));
    stack.db.run("SELECT outbox.emit('Order', 1, 'Added', '0')").await;
    stack.drained().await;
    stack.kafka.delete_topic(&topic).await;
    eventually("the topic is gone", async || !stack.kafka.topics().await.contains(&topic)).await;
    stack.kafka.create_topic(&topic, 6, &[]).await;

    network.turn_first_request_away("Order").await;
    stack.check(Isolation::ReadCommitted).await.assert_exactly_once();
    assert_eq!(kafka.link(), Link::Up, "no request was turned away");
}
