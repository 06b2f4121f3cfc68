//! The metrics: what the relay counts, and what `outbox.status` says.

use std::collections::HashSet;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, Mutex};

use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use super::verdict::Verdict;
use super::{Cause, Status};

/// A label has at most this many values, and then [`OTHER`], which is no legal name of anything.
const MAX_LABEL_VALUES: usize = 200;
const OTHER: &str = "(other)";

const LATENCY_BUCKETS: [f64; 15] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0, 300.0, 3600.0];

/// A gauge's name, its column of `outbox.status`, and its help.
const STATUS_GAUGES: &[(&str, &str, &str)] = &[
    ("pending_events", "pending_events", "Committed events that are not delivered yet"),
    ("oldest_pending_age_seconds", "oldest_pending_age", "Time since the oldest pending event was committed"),
    ("backlog_bytes", "backlog_bytes", "Size of the pending events"),
    ("retained_wal_bytes", "retained_wal_bytes", "WAL that the decoder's slot holds"),
    ("table_bytes", "table_bytes", "Size of outbox.events on disk"),
    ("dead_letters", "dead_letters", "Events that failed and wait for an operator"),
    ("held_events", "held_events", "Events that wait behind a dead letter"),
    ("stuck_sagas", "stuck_sagas", "Sagas that cannot go on without an operator"),
];

type Label = [(&'static str, String); 1];

/// Counters by one label. Looking one up takes a lock, so callers do it once for many events.
pub struct Counters<C = Counter> {
    label: &'static str,
    values: Mutex<HashSet<String>>,
    family: Family<Label, C>,
}

impl<C: Clone + Default> Counters<C> {
    fn by(label: &'static str) -> Self {
        Self { label, values: Mutex::default(), family: Family::default() }
    }

    pub fn of(&self, value: &str) -> C {
        let mut values = self.values.lock().expect("no holder of the lock panics");
        let value = if values.len() < MAX_LABEL_VALUES || values.contains(value) { value } else { OTHER };
        values.insert(value.to_owned());
        self.family.get_or_create_owned(&[(self.label, value.to_owned())])
    }
}

pub struct Metrics {
    pub published: Counters,
    pub latency: Histogram,
    pub errors: Counters,
    pub module_calls: Counters,
    pub module_seconds: Counters<Counter<f64, AtomicU64>>,
    pub module_failures: Counters,
    pub lookup_hits: Counters,
    pub lookup_misses: Counters,
    /// The most that the status has shown. A long backlog is estimated, and a counter must not fall.
    emitted: AtomicU64,
}

pub static METRICS: LazyLock<Metrics> = LazyLock::new(|| {
    let errors: Counters = Counters::by("kind");
    // A series that begins at 1 shows no increase.
    Cause::ALL.map(Cause::name).into_iter().chain(["dead_letter"]).for_each(|kind| _ = errors.of(kind));
    Metrics {
        published: Counters::by("topic"),
        latency: Histogram::new(LATENCY_BUCKETS),
        errors,
        module_calls: Counters::by("module"),
        module_seconds: Counters::by("module"),
        module_failures: Counters::by("module"),
        lookup_hits: Counters::by("lookup"),
        lookup_misses: Counters::by("lookup"),
        emitted: AtomicU64::new(0),
    }
});

/// What the status would have said is left out while it cannot be read, and not shown stale.
pub(super) fn render(status: Option<&Status>, verdict: &Verdict) -> String {
    let mut registry = Registry::with_prefix("outbox");
    registry.register("flowing", "Whether events flow", ConstGauge::new(i64::from(verdict.trouble.is_none())));
    let state = Family::<[(&str, String); 2], Gauge>::default();
    let cause = verdict.trouble.as_ref().map_or("none", |(cause, _)| cause);
    state.get_or_create(&[("state", verdict.state.to_owned()), ("cause", cause.to_owned())]).set(1);
    registry.register("state", "The present state and its cause", state);
    if let Some(status) = status {
        register_status(&mut registry, status);
    }
    if let Some(active) = verdict.active {
        registry.register("relay_active", "Whether this relay holds the lease", ConstGauge::new(i64::from(active)));
        register_relay(&mut registry, &METRICS);
    }
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry).expect("writing to a string cannot fail");
    text
}

fn register_status(registry: &mut Registry, status: &Status) {
    for &(name, column, help) in STATUS_GAUGES {
        registry.register(name, help, ConstGauge::new(status.number(column)));
    }
    let delivered = status.number("delivered_events") as u64;
    let emitted = delivered + status.number("pending_events") as u64;
    let emitted = METRICS.emitted.fetch_max(emitted, Relaxed).max(emitted);
    registry.register("events_emitted", "Events committed in this database", ConstCounter::new(emitted));
    registry.register(
        "events_delivered",
        "Events of this database that have left the backlog",
        ConstCounter::new(delivered),
    );
}

fn register_relay(registry: &mut Registry, metrics: &Metrics) {
    for (name, help, counters) in [
        ("events_published", "Records that this relay has committed to Kafka", &metrics.published),
        ("errors", "Problems that this relay has logged", &metrics.errors),
        ("module_calls", "Events given to a module", &metrics.module_calls),
        ("module_failures", "Events that a module rejected or failed on", &metrics.module_failures),
        ("lookup_hits", "Lookups answered from the cache", &metrics.lookup_hits),
        ("lookup_misses", "Lookups that went to PostgreSQL", &metrics.lookup_misses),
    ] {
        registry.register(name, help, counters.family.clone());
    }
    registry.register("module_seconds", "Time in a module, with its lookups", metrics.module_seconds.family.clone());
    let help = "Time from the commit of a batch's oldest event to Kafka's acknowledgement";
    registry.register("delivery_latency_seconds", help, metrics.latency.clone());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_has_a_bounded_number_of_values_and_no_count_is_lost() {
        let counters: Counters = Counters::by("topic");
        (0..1000).chain([0]).for_each(|topic| _ = counters.of(&topic.to_string()).inc());
        assert_eq!(counters.values.lock().unwrap().len(), MAX_LABEL_VALUES + 1);
        assert_eq!((counters.of("0").get(), counters.of(OTHER).get()), (2, 800));
    }
}
