//! Counts what is sent, and adds it to the metrics once Kafka has committed it.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::store::Batch;
use crate::monitor::metrics::METRICS;

#[derive(Default)]
pub struct Meter {
    /// Neighbours mostly share a topic, so only a change of topic costs a look-up.
    last_topic: String,
    last_count: u64,
    counts: HashMap<String, u64>,
    /// When each batch was fetched, and how old it was then by the database's clock.
    batches: Vec<(Instant, Duration)>,
}

impl Meter {
    pub fn sent(&mut self, topic: &str) {
        if topic != self.last_topic {
            self.close_run();
            topic.clone_into(&mut self.last_topic);
        }
        self.last_count += 1;
    }

    pub fn began(&mut self, batch: &Batch) {
        self.batches.push((batch.fetched_at, batch.age()));
    }

    pub fn committed(&mut self) {
        self.close_run();
        for (topic, count) in self.counts.drain() {
            METRICS.published.of(&topic).inc_by(count);
        }
        for (fetched_at, age) in self.batches.drain(..) {
            METRICS.latency.observe((age + fetched_at.elapsed()).as_secs_f64());
        }
    }

    fn close_run(&mut self) {
        match (std::mem::take(&mut self.last_count), self.counts.get_mut(&self.last_topic)) {
            (0, _) => {}
            (run, Some(count)) => *count += run,
            (run, None) => _ = self.counts.insert(self.last_topic.clone(), run),
        }
    }
}
