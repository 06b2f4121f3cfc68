//! One side of a case: who delivers which events, and how they are written.

use crate::events::Events;
use crate::features::Feature;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum System {
    Outbox,
    DebeziumForThroughput,
    DebeziumForLatency,
    Poller,
}

#[derive(Clone, Copy)]
pub enum Workload {
    /// Writes while delivery is held, then releases it.
    Backlog,
    /// The same, written by one statement from rows made beforehand.
    Bulk,
    /// Writes as fast as it can while delivery runs.
    Live,
    /// Durable commits at random moments, with this many events a second on average.
    Paced(f64),
    /// pgbench places orders, each with its event.
    Orders,
    Idle,
    StartUp,
    Feature(Feature),
    /// A consumer claims new ids, with as many stored as `warm_up` says.
    Claims {
        random_ids: bool,
    },
}

/// An example module and its configuration.
#[derive(Clone, Copy)]
pub struct Module {
    pub example: &'static str,
    pub config: &'static str,
    pub rewrites: bool,
}

#[derive(Clone)]
pub struct Plan {
    pub label: &'static str,
    pub system: System,
    pub exactly_once: bool,
    pub workload: Workload,
    pub events: Events,
    /// Events delivered before the measuring starts. They stay in the database.
    pub warm_up: u64,
    /// How many events an unpaced workload writes.
    pub count: u64,
    /// How long a timed workload lasts.
    pub seconds: f64,
    pub writers: u64,
    pub per_transaction: u64,
    /// Whether a peer's table has three indexes beside its key, and a jsonb payload.
    pub usual_table: bool,
    pub table_reader: bool,
    pub drop_once_delivered: bool,
    pub modules: Vec<Module>,
    /// SQL to run before the modules are enabled.
    pub setup: &'static str,
    /// Events held behind dead letters throughout.
    pub held: u64,
    pub broker_round_trip_ms: u64,
}

impl Default for Plan {
    fn default() -> Self {
        Self {
            label: "outbox",
            system: System::Outbox,
            exactly_once: true,
            workload: Workload::Backlog,
            events: Events::default(),
            warm_up: 600_000,
            count: 1_000_000,
            seconds: 10.0,
            writers: 1,
            per_transaction: 100,
            usual_table: false,
            table_reader: false,
            drop_once_delivered: false,
            modules: Vec::new(),
            setup: "",
            held: 0,
            broker_round_trip_ms: 0,
        }
    }
}

impl Plan {
    /// A new broker spends most of a core on compiling itself, which would count against whoever runs first.
    pub fn broker_warm_up() -> [Self; 2] {
        let paced = Self { workload: Workload::Paced(1500.0), writers: 4, per_transaction: 1, ..Self::default() };
        [Self::default(), Self { warm_up: 0, seconds: 30.0, ..paced }]
    }

    pub fn scaled(&self, scale: f64) -> Self {
        let [warm_up, count, held] = [self.warm_up, self.count, self.held].map(|n| (n as f64 * scale).ceil() as u64);
        Self { warm_up, count, held, seconds: (self.seconds * scale).max(2.0), ..self.clone() }
    }
}
