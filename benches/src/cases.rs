//! What is measured, against what, and the targets.

use serde::Serialize;

use crate::events::{Events, Format};
use crate::features::{self, Feature};
use crate::metric::Metric::{self, *};
use crate::plan::{Module, Plan, System, Workload};
use Target::{Above, Below, Times};

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    /// Our median over the peer's: at least this where more is better, and otherwise at most.
    Times(f64),
    Below(f64),
    Above(f64),
}

pub struct Case {
    pub group: &'static str,
    pub name: &'static str,
    pub title: &'static str,
    pub ours: Plan,
    pub peer: Option<Plan>,
    pub rows: Vec<(Metric, Option<Target>)>,
}

const ROUTE: Module = Module { example: "route_by_type", config: "{}", rewrites: false };
const REWRITE: Module = Module { example: "route_and_enrich", config: "{}", rewrites: true };
const FIVE: [Module; 5] = [
    REWRITE,
    Module { example: "redact", config: r#"{"fields": ["ref"]}"#, rewrites: true },
    Module { example: "route_by_content", config: r#"{"field": "priority", "topics": {}}"#, rewrites: false },
    Module { example: "cloudevents", config: r#"{"source": "/shop"}"#, rewrites: false },
    ROUTE,
];
const LOOK_UP: Module = Module { example: "enrich", config: "{}", rewrites: true };
const LOOKUP_SETUP: &str = "
    CREATE TABLE customers (id bigint PRIMARY KEY, tier text NOT NULL);
    INSERT INTO customers SELECT id, 'gold' FROM generate_series(10000, 19999) id;
    SELECT outbox.create_lookup('customer', 'SELECT tier FROM customers WHERE id = $1')";

fn case(name: &'static str, title: &'static str, ours: Plan) -> Case {
    Case { group: "", name, title, ours, peer: None, rows: Vec::new() }
}

impl Case {
    fn against(self, label: &'static str, change: impl FnOnce(Plan) -> Plan) -> Self {
        Self { peer: Some(Plan { label, ..change(self.ours.clone()) }), ..self }
    }

    fn against_debezium(self) -> Self {
        self.against("Debezium", |plan| Plan { system: System::DebeziumForThroughput, exactly_once: false, ..plan })
    }

    fn against_poller(self) -> Self {
        self.against("a poller", |plan| Plan { system: System::Poller, exactly_once: false, ..plan })
    }

    fn against_no_module(self) -> Self {
        self.against("no module", |plan| Plan { modules: Vec::new(), ..plan })
    }

    fn aim(mut self, metric: Metric, target: Target) -> Self {
        self.rows.push((metric, Some(target)));
        self
    }

    fn show(mut self, metrics: &[Metric]) -> Self {
        self.rows.extend(metrics.iter().map(|&metric| (metric, None)));
        self
    }
}

fn backlog() -> Plan {
    Plan::default()
}

fn live() -> Plan {
    Plan { workload: Workload::Live, ..backlog() }
}

fn with_modules(modules: &[Module]) -> Plan {
    Plan { modules: modules.to_vec(), ..backlog() }
}

pub fn all() -> Vec<Case> {
    let group = |group, cases: Vec<Case>| cases.into_iter().map(move |case| Case { group, ..case });
    let groups = [("headline", headline()), ("table", table()), ("wide", wide()), ("features", features())];
    groups.into_iter().flat_map(|(name, cases)| group(name, cases)).collect()
}

fn headline() -> Vec<Case> {
    let latency = |name, title, rate, exactly_once| {
        let plan = Plan { workload: Workload::Paced(rate), writers: 4, per_transaction: 1, exactly_once, ..backlog() };
        case(name, title, plan)
            .against("Debezium", |plan| Plan { system: System::DebeziumForLatency, ..plan })
            .aim(P50, Times(if exactly_once { 1.0 } else { 0.5 }))
            .aim(P99, Times(0.5))
    };
    let third = Times(1.0 / 3.0);
    vec![
        case("backlog", "Draining a backlog", Plan { count: 2_000_000, ..backlog() })
            .against_debezium()
            .aim(Delivered, Times(4.0))
            .aim(Cpu, third)
            .aim(Memory, Times(0.1)),
        case("live-100", "Live, 100 events a transaction", live())
            .against_debezium()
            .aim(Delivered, Times(2.5))
            .aim(Cpu, third),
        case("live-1", "Live, 1 event a transaction", Plan { per_transaction: 1, ..live() })
            .against_debezium()
            .aim(Delivered, Times(2.0))
            .aim(Cpu, third),
        latency("latency-1000", "1,000 events/s, at least once", 1000.0, false),
        latency("latency-50", "50 events/s, at least once", 50.0, false),
        latency("latency-1000-eos", "1,000 events/s, exactly once", 1000.0, true),
        latency("latency-50-eos", "50 events/s, exactly once", 50.0, true),
    ]
}

fn table() -> Vec<Case> {
    let own_aggregates = Events { aggregates: 1 << 40, ..Events::default() };
    let orders =
        Plan { workload: Workload::Orders, writers: 8, usual_table: true, events: own_aggregates, ..backlog() };
    let soak = Plan {
        workload: Workload::Paced(50_000.0),
        seconds: 600.0,
        writers: 8,
        drop_once_delivered: true,
        ..backlog()
    };
    let claims = |name, title, random_ids| {
        let plan = Plan { workload: Workload::Claims { random_ids }, warm_up: 20_000_000, count: 200_000, ..backlog() };
        case(name, title, plan).against("an empty table", |plan| Plan { warm_up: 0, ..plan }).aim(Step, Times(2.0))
    };
    vec![
        case(
            "emit",
            "One statement that stores every event",
            Plan { workload: Workload::Bulk, warm_up: 100_000, ..backlog() },
        )
        .against("a usual table", |plan| Plan {
            system: System::Poller,
            exactly_once: false,
            usual_table: true,
            ..plan
        })
        .aim(Written, Times(3.0)),
        case("orders", "pgbench placing orders", orders).against_debezium().aim(Orders, Times(1.3)),
        case("wal", "100 events a transaction", Plan { usual_table: true, warm_up: 100_000, count: 500_000, ..live() })
            .against_poller()
            .aim(Wal, Times(0.5)),
        case("module-route", "A module that routes", with_modules(&[ROUTE]))
            .against_no_module()
            .aim(Delivered, Times(0.6)),
        case("module-rewrite", "A module that rewrites the JSON", with_modules(&[REWRITE]))
            .against_no_module()
            .aim(Delivered, Times(0.35)),
        case("table-reader", "The table reader", Plan { table_reader: true, warm_up: 100_000, ..backlog() })
            .against_poller()
            .aim(Delivered, Times(4.0)),
        case("soak", "50,000 events/s from 8 writers", soak)
            .aim(Written, Above(49_000.0))
            .aim(P99, Below(100.0))
            .show(&[LagGrowth, MemoryGrowth, DiskGrowth]),
        case("idle", "Idle", Plan { workload: Workload::Idle, seconds: 60.0, warm_up: 100, ..backlog() })
            .aim(IdleCpu, Below(1.0))
            .aim(IdleWal, Below(1.0)),
        claims("claim", "Claiming among 20 million UUIDv7s", false),
        claims("claim-random", "Claiming among 20 million random UUIDs", true),
    ]
}

fn wide() -> Vec<Case> {
    let usual = Events::default;
    let beside_debezium =
        |name, title, plan| case(name, title, plan).against_debezium().show(&[Delivered, Cpu, Memory]);
    // Larger events are fewer, so that each case moves about as many bytes.
    let shape = |name, title, events: Events| {
        let [warm_up, count] = [backlog().warm_up, backlog().count].map(|n| n * 280 / events.bytes.max(280) as u64);
        beside_debezium(name, title, Plan { events, warm_up, count, ..live() })
    };
    vec![
        shape("50-b", "Payloads of 50 bytes", Events { bytes: 50, ..usual() }),
        shape("10-kb", "Payloads of 10 kB", Events { bytes: 10_000, ..usual() }),
        shape("900-kb", "Payloads of 900 kB", Events { bytes: 900_000, ..usual() }),
        shape(
            "incompressible",
            "Random payloads of 10 kB",
            Events { bytes: 10_000, format: Format::Random, ..usual() },
        ),
        shape("jsonb", "jsonb payloads", Events { format: Format::Jsonb, ..usual() }),
        shape("text", "text payloads", Events { format: Format::Text, ..usual() }),
        shape("bytea", "bytea payloads", Events { format: Format::Bytea, ..usual() }),
        shape("headers", "Ten headers", Events { headers: 10, ..usual() }),
        shape("topics", "500 topics", Events { topics: 500, ..usual() }),
        shape("hot", "One aggregate", Events { aggregates: 1, ..usual() }),
        shape("cold", "A million aggregates", Events { aggregates: 1_000_000, ..usual() }),
        beside_debezium("one-transaction", "One transaction", Plan { per_transaction: backlog().count, ..live() }),
        beside_debezium(
            "writers",
            "64 writers, 1 event a transaction",
            Plan { writers: 64, per_transaction: 1, ..live() },
        ),
        beside_debezium(
            "far-broker",
            "A backlog for a broker 20 ms away",
            Plan { broker_round_trip_ms: 20, ..backlog() },
        ),
        case("five-modules", "A chain of five modules", with_modules(&FIVE))
            .against_no_module()
            .show(&[Delivered, Cpu]),
        case("lookups", "A lookup among 10,000 rows", Plan { setup: LOOKUP_SETUP, ..with_modules(&[LOOK_UP]) })
            .against_no_module()
            .show(&[Delivered, Cpu]),
        case("held", "100,000 held events", Plan { held: 100_000, ..backlog() })
            .against("none held", |plan| Plan { held: 0, ..plan })
            .show(&[Delivered, Cpu, Memory]),
        case("start-up", "Start-up to first record", Plan { workload: Workload::StartUp, warm_up: 1000, ..backlog() })
            .against_debezium()
            .show(&[StartUp]),
        case("backlog-x10", "Ten times the backlog", Plan { count: 10_000_000, ..backlog() })
            .against("a tenth", |plan| Plan { count: plan.count / 10, ..plan })
            .aim(Cpu, Times(1.2))
            .show(&[Delivered, Memory]),
        case("retained-x10", "Ten times the retained events", Plan { warm_up: 6_000_000, ..live() })
            .against("a tenth", |plan| Plan { warm_up: plan.warm_up / 10, ..plan })
            .aim(Cpu, Times(1.2))
            .show(&[Delivered]),
    ]
}

fn features() -> Vec<Case> {
    let timed = |name, title, setup, feature, count| {
        case(name, title, Plan { workload: Workload::Feature(feature), setup, count, ..backlog() }).show(&[Step])
    };
    vec![
        timed("capture", "A row inserted into a captured table", features::CAPTURE_SETUP, features::CAPTURE, 100_000),
        timed("adopt", "A row inserted into an adopted table", features::ADOPT_SETUP, features::ADOPT, 100_000),
        timed("saga", "A saga of two steps, in three transactions", features::SAGA_SETUP, features::SAGA, 10_000),
        timed("status", "Reading outbox.status", "", features::STATUS, 1000),
        timed("trace", "trace() before any partition is indexed", "", features::TRACE, 20),
        timed("verify", "An event under outbox verify", "", Feature::Verify, 0),
        timed("replay", "An event queued by outbox replay", "", Feature::Replay, 0),
    ]
}
