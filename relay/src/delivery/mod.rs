//! `outbox relay`: sessions, one after another, until it is told to stop.
//!
//! There is one way to recover. Any error ends the session, with its connections, its lease and its
//! producer, and the next session starts from what PostgreSQL and Kafka have stored.

mod indexer;
mod lease;
mod meter;
mod pooler;
mod pump;
mod retry;
mod session;
mod sift;
mod source;
mod stall;
mod store;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use backon::{BackoffBuilder, ExponentialBuilder};
use tokio::runtime::Handle;
use tokio::signal::unix::{SignalKind, signal};
use uuid::Uuid;

pub use self::pooler::refuse_transaction_pooling;
use crate::database::Database;
use crate::kafka::{Delivery, KafkaOptions, TopicLimits, TopicOptions};
use crate::misfit::Misfit;
use crate::modules::{Chain, Limits};
use crate::monitor::{self, Health};
use crate::routing::Routing;

const MAX_BACKOFF: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    pub database: Database,
    #[command(flatten)]
    pub kafka: KafkaOptions,
    #[command(flatten)]
    pub routing: Routing,
    /// Exactly-once uses Kafka's transactions, and holds for read_committed consumers
    #[arg(long, value_enum, ignore_case = true, default_value = "exactly-once")]
    pub delivery: Delivery,
    /// Where to serve /metrics, /livez and /readyz; a port alone is on loopback
    #[arg(long, value_name = "ADDR", value_parser = monitor::parse_address)]
    listen: Option<SocketAddr>,
    /// Exit if delivery cannot start within this time; 0s waits for ever
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = humantime::parse_duration)]
    startup_timeout: Duration,
    /// Pause when modules fail this many aggregates in a row; 0 never pauses
    #[arg(long, value_name = "N", default_value_t = 20)]
    pause_after_failures: u16,
    #[command(flatten)]
    pub topics: TopicOptions,
    #[command(flatten)]
    pub limits: Limits,
}

/// What outlasts sessions.
struct Relay<'a> {
    options: &'a Options,
    runtime: &'a Handle,
    id: Uuid,
    health: Arc<Health>,
    chain: Chain,
    topic_limits: TopicLimits,
    /// It has delivered or stood by, so its set-up is right.
    started: bool,
    /// It found that its database is a clone of one that is being delivered.
    met_original: bool,
}

pub fn run(options: &Options, runtime: &Handle) -> Result<()> {
    let _scenario = fail::FailScenario::setup();
    options.kafka.check()?;
    options.routing.check()?;
    let mut relay = Relay {
        options,
        runtime,
        id: Uuid::new_v4(),
        health: Arc::default(),
        chain: Chain::new(&options.limits, &options.database, runtime.clone()),
        topic_limits: TopicLimits::new(&options.topics),
        started: false,
        met_original: false,
    };
    stop_on_signals(&relay.health, runtime)?;
    if let Some(address) = options.listen {
        monitor::serve(address, &options.database, Some(relay.health.clone()), runtime)?;
    }
    runtime.spawn(indexer::keep_indexing(options.database.clone()));
    let backoff =
        ExponentialBuilder::new().with_min_delay(MAX_BACKOFF / 32).with_max_delay(MAX_BACKOFF).without_max_times();
    let (launched, mut delays) = (Instant::now(), backoff.build());
    while !relay.health.is_stopping() {
        let began = Instant::now();
        let Err(error) = relay.session() else { continue };
        let out_of_time = launched.elapsed() >= options.startup_timeout || error.is::<Misfit>();
        if !relay.started && !options.startup_timeout.is_zero() && out_of_time {
            return Err(error);
        }
        relay.health.stalled(format!("{error:#}"));
        if began.elapsed() > MAX_BACKOFF {
            delays = backoff.build();
        }
        relay.health.sleep(delays.next().unwrap_or(MAX_BACKOFF));
    }
    tracing::info!("stopped");
    Ok(())
}

/// The first signal lets the relay commit and acknowledge what it has sent. A second one ends it at once.
fn stop_on_signals(health: &Arc<Health>, runtime: &Handle) -> Result<()> {
    let _context = runtime.enter();
    for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
        let (mut signals, health) = (signal(kind)?, health.clone());
        runtime.spawn(async move {
            while signals.recv().await.is_some() && !health.is_stopping() {
                health.stop();
            }
            std::process::exit(1)
        });
    }
    Ok(())
}
