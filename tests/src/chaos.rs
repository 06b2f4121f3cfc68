//! Random faults under load, for `make chaos`. A seed repeats the faults and their order, but not their timing.

use std::collections::BTreeMap;
use std::os::unix::process::ExitStatusExt;
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::{
    Database, Isolation, Kafka, Link, Load, Postgres, Proxy, Relay, RelayOptions, Stack, eventually, eventually_within,
    is_kafka_commit,
};

const SIGABRT: i32 = 6;
const DEFAULT_MESSAGE_BYTES: usize = 1_048_588;
/// The load's largest events are over this, so they become dead letters.
const SMALL_MESSAGE_BYTES: usize = 8000;

/// Each with the most times that a relay passes it before it dies there.
const FAILPOINTS: [(&str, u32); 9] = [
    ("AfterFetch", 200),
    ("AfterSend", 200),
    ("BeforeCommit", 100),
    ("AfterCommit", 100),
    ("BeforeAcknowledge", 50),
    ("BeforeFence", 1),
    ("AfterPark", 5),
    ("AfterMarkRound", 0),
    ("BeforeFinishRound", 0),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fault {
    KillRelay,
    TerminateRelay,
    FreezeRelay,
    TerminateRelayBackends,
    KillWorker,
    TerminateWorker,
    WorkersOff,
    CrashPostgres,
    RestartPostgres,
    ChangeWalLevel,
    FailOver,
    BreakLinkToPostgres,
    BreakLinkToKafka,
    LoseCommitReply,
    KillBroker,
    FreezeBroker,
    ChangeTopicLimit,
}

const WEIGHTS: [(Fault, usize); 17] = [
    (Fault::KillRelay, 8),
    (Fault::TerminateRelay, 2),
    (Fault::FreezeRelay, 3),
    (Fault::TerminateRelayBackends, 3),
    (Fault::KillWorker, 3),
    (Fault::TerminateWorker, 5),
    (Fault::WorkersOff, 2),
    (Fault::CrashPostgres, 3),
    (Fault::RestartPostgres, 1),
    (Fault::ChangeWalLevel, 1),
    (Fault::FailOver, 1),
    (Fault::BreakLinkToPostgres, 5),
    (Fault::BreakLinkToKafka, 5),
    (Fault::LoseCommitReply, 3),
    (Fault::KillBroker, 1),
    (Fault::FreezeBroker, 2),
    (Fault::ChangeTopicLimit, 4),
];

/// Two relays between a PostgreSQL and a broker of their own, with a proxy on every link.
pub struct Chaos {
    stack: Stack,
    random: Rng,
    /// Apart from `random`, since relays die when they will.
    failpoint_random: Rng,
    writers_link: Proxy,
    postgres_link: Proxy,
    kafka_link: Proxy,
    relay_options: RelayOptions,
    relays: Vec<Relay>,
    is_logical: bool,
    has_small_limit: bool,
    tally: BTreeMap<String, u32>,
}

impl Chaos {
    /// Goes on until both the time and the number of faults are reached. Panics if a promise is broken.
    pub async fn run(seed: u64, duration: Duration, faults: u32) {
        println!("seed {seed}");
        let mut chaos = Self::start(seed).await;
        let db = Database { url: format!("postgres://postgres@{}/postgres", chaos.writers_link.port) };
        let writers = Load::on(db).seed(seed).writers(3).pause(Duration::from_millis(150)).start().await;
        chaos.catch_up().await;

        let deck: Vec<Fault> = WEIGHTS.iter().flat_map(|&(fault, weight)| vec![fault; weight]).collect();
        let (started, mut injected) = (Instant::now(), 0);
        while injected < faults || started.elapsed() < duration {
            let fault = deck[chaos.random.usize(..deck.len())];
            injected += 1;
            println!("{:>6.1} s  {injected:>4}  {fault:?}", started.elapsed().as_secs_f64());
            chaos.inject(fault).await;
            *chaos.tally.entry(format!("{fault:?}")).or_default() += 1;
            // The other faults hit a stack that is still recovering.
            if chaos.random.bool() {
                chaos.catch_up().await;
            }
            chaos.linger(1000).await;
        }
        let elapsed = started.elapsed();
        chaos.catch_up().await;
        writers.stop().await;
        chaos.retry_all().await;

        println!("{injected} faults in {} s from seed {seed}: {:#?}", elapsed.as_secs(), chaos.tally);
        let committed = chaos.stack.check(Isolation::ReadCommitted).await;
        let uncommitted = chaos.stack.check(Isolation::ReadUncommitted).await;
        println!("read_committed: {committed:?}\nread_uncommitted: {uncommitted:?}");
        committed.assert_exactly_once();
        uncommitted.assert_at_least_once();
    }

    async fn start(seed: u64) -> Self {
        // Small segments and no retention keep upkeep busy.
        let postgres = Postgres::options().set("outbox.segment_size", "1MB").set("outbox.retention", "0");
        let (postgres, kafka) = tokio::join!(postgres.set("wal_keep_size", "256MB").start(), Kafka::private().start());
        let stack = Stack::on(postgres, kafka).await;
        stack.kafka.create_topic(&stack.topic("Order"), 6, &[]).await;
        let (writers_link, postgres_link) =
            tokio::join!(Proxy::to(&stack.postgres.port), Proxy::to(&stack.postgres.port));
        let kafka_link = stack.kafka.proxies().await.remove(0);
        let url = format!("postgres://relay@{}/postgres", postgres_link.port);
        Self {
            relay_options: RelayOptions::new(&url, &kafka_link.port.to_string()),
            stack,
            random: Rng::with_seed(seed),
            failpoint_random: Rng::with_seed(!seed),
            writers_link,
            postgres_link,
            kafka_link,
            relays: Vec::new(),
            is_logical: true,
            has_small_limit: false,
            tally: BTreeMap::new(),
        }
    }

    async fn inject(&mut self, fault: Fault) {
        match fault {
            Fault::KillRelay => self.take_active_relay().await.kill().await,
            Fault::TerminateRelay => _ = self.take_active_relay().await.terminate().await,
            Fault::FreezeRelay => {
                let active = self.active_relay().await;
                let pid = self.relays[active].pid();
                self.relays[active].freeze();
                // Sometimes longer than the lease.
                let longest = if self.random.bool() { 16_000 } else { 2000 };
                self.linger(longest).await;
                self.relays.iter().filter(|relay| relay.pid() == pid).for_each(|relay| relay.thaw());
            }
            Fault::TerminateRelayBackends => {
                self.stack
                    .db
                    .run("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'relay'")
                    .await;
            }
            Fault::KillWorker => {
                let worker = self.choose_worker().await;
                self.stack.postgres.crash_backend(worker).await;
            }
            Fault::TerminateWorker => {
                let worker = self.choose_worker().await;
                let pid = self.stack.postgres.signal_backend(worker, "TERM").await;
                self.stack.db.wait_for(&format!("SELECT NOT EXISTS (SELECT FROM pg_stat_get_activity({pid}))")).await;
            }
            Fault::WorkersOff => {
                self.stack.postgres.set("outbox.workers", "off").await;
                self.stack.db.wait_for("SELECT reader IS NULL FROM outbox.status").await;
                self.linger(2000).await;
                self.stack.postgres.set("outbox.workers", "on").await;
            }
            Fault::CrashPostgres => self.stack.postgres.crash().await,
            Fault::RestartPostgres => self.stack.postgres.restart().await,
            Fault::ChangeWalLevel => {
                self.is_logical = !self.is_logical;
                self.stack.postgres.configure("wal_level", if self.is_logical { "logical" } else { "replica" });
                self.stack.postgres.restart().await;
            }
            Fault::FailOver => self.fail_over().await,
            Fault::BreakLinkToPostgres => self.break_link(|chaos| &chaos.postgres_link).await,
            Fault::BreakLinkToKafka => self.break_link(|chaos| &chaos.kafka_link).await,
            Fault::LoseCommitReply => {
                self.kafka_link.black_hole_after(is_kafka_commit);
                self.tend_until("a relay commits", async |chaos| chaos.kafka_link.link() == Link::BlackHole).await;
                self.kafka_link.set(Link::Cut);
                self.linger(1000).await;
                self.kafka_link.set(Link::Up);
            }
            Fault::KillBroker => {
                self.stack.kafka.broker(0).kill().await;
                self.stack.kafka.start_again(0).await;
            }
            Fault::FreezeBroker => {
                self.stack.kafka.broker(0).freeze();
                self.linger(5000).await;
                self.stack.kafka.broker(0).thaw();
            }
            Fault::ChangeTopicLimit => self.limit_topic(!self.has_small_limit).await,
        }
    }

    async fn choose_worker(&mut self) -> &'static str {
        let workers = ["outbox keeper", "outbox launcher", "outbox decoder"];
        let worker = workers[self.random.usize(..if self.is_logical { 3 } else { 2 })];
        self.stack.db.wait_for("SELECT reader IS NOT NULL FROM outbox.status").await;
        if worker == "outbox decoder" {
            self.stack.db.wait_for("SELECT reader = 'decoder' FROM outbox.status").await;
        }
        worker
    }

    async fn break_link(&mut self, proxy: fn(&Self) -> &Proxy) {
        match self.random.u8(..10) {
            0 => proxy(self).strand(),
            1..3 => proxy(self).set(Link::Delayed(Duration::from_millis(200))),
            3..6 => proxy(self).set(Link::BlackHole),
            _ => proxy(self).set(Link::Cut),
        }
        let longest = if self.random.u8(..8) == 0 { 25_000 } else { 3000 };
        self.linger(longest).await;
        proxy(self).set(Link::Up);
    }

    async fn fail_over(&mut self) {
        let standby = self.stack.postgres.synchronous_standby("next").await;
        self.catch_up().await;
        self.stack.postgres.kill().await;
        standby.promote().await;
        self.writers_link.retarget(&standby.port);
        self.postgres_link.retarget(&standby.port);
        self.stack.switch_to(standby);
    }

    async fn limit_topic(&mut self, small: bool) {
        self.has_small_limit = small;
        let bytes = if small { SMALL_MESSAGE_BYTES } else { DEFAULT_MESSAGE_BYTES };
        self.stack.kafka.limit_topic(&self.stack.topic("Order"), bytes).await;
        let retried: i64 = self.stack.db.one("SELECT outbox.retry_dead_letters()").await;
        *self.tally.entry("dead letters retried".into()).or_default() += retried as u32;
    }

    async fn retry_all(&mut self) {
        self.limit_topic(false).await;
        let done =
            "SELECT pending_events + dead_letters + held_events = 0 FROM outbox.status, outbox.retry_dead_letters()";
        self.tend_until("every dead letter is delivered", async |chaos| chaos.stack.db.holds(done).await).await;
        // A relay that died now would leave a heartbeat's transaction open, and nobody to end it.
        self.relays = vec![self.relay_options.spawn()];
    }

    /// The one that holds the lease, or else the first.
    async fn active_relay(&mut self) -> usize {
        self.tend_relays();
        let name = self.stack.db.text("SELECT relay FROM outbox.status").await;
        self.relays.iter().position(|relay| relay.is_named(&name)).unwrap_or(0)
    }

    async fn take_active_relay(&mut self) -> Relay {
        let active = self.active_relay().await;
        self.relays.remove(active)
    }

    /// Replaces the relays that died at a failpoint. Any other end is a fault in the relay.
    fn tend_relays(&mut self) {
        for relay in self.relays.extract_if(.., |relay| relay.exit_status().is_some()) {
            if relay.exit_status().unwrap().signal() != Some(SIGABRT) || !relay.log().contains("at the failpoint") {
                relay.assert_running();
            }
            *self.tally.entry("deaths at failpoints".into()).or_default() += 1;
        }
        while self.relays.len() < 2 {
            let (step, passes) = FAILPOINTS[self.failpoint_random.usize(..FAILPOINTS.len())];
            let failpoint = format!("{step}={}*off->return", self.failpoint_random.u32(..=passes));
            self.relays.push(self.relay_options.clone().failpoints(&failpoint).spawn());
        }
    }

    async fn tend_until(&mut self, what: &str, condition: impl AsyncFn(&Self) -> bool) {
        eventually_within(2 * crate::PATIENCE, what, async || {
            self.tend_relays();
            condition(self).await
        })
        .await;
    }

    async fn linger(&mut self, longest_milliseconds: u64) {
        let until = Instant::now() + Duration::from_millis(self.random.u64(..longest_milliseconds));
        eventually("the time is up", async || {
            self.tend_relays();
            Instant::now() >= until
        })
        .await;
    }

    async fn catch_up(&mut self) {
        let caught_up = self.stack.caught_up_query().await;
        self.tend_until("delivery catches up", async |chaos| chaos.stack.db.holds(&caught_up).await).await;
    }
}
