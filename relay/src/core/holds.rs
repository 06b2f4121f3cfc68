//! The aggregates whose events must wait behind a dead letter.

use std::collections::{HashMap, HashSet};

use outbox_batch::Event;

#[derive(Default)]
pub struct Holds(HashMap<String, HashSet<String>>);

impl Holds {
    pub fn contains(&self, event: &Event) -> bool {
        self.0.get(event.aggregate_type).is_some_and(|ids| ids.contains(event.aggregate_id))
    }

    pub fn insert(&mut self, aggregate_type: &str, aggregate_id: &str) {
        self.0.entry(aggregate_type.to_owned()).or_default().insert(aggregate_id.to_owned());
    }
}
