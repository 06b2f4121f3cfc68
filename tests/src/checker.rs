//! Compares what was committed with what a consumer read.

use std::collections::HashMap;
use std::fmt::Debug;
use std::hash::Hash;

use md5::{Digest, Md5};

/// The first half of the MD5 of parts that each end with a line feed, which SQL can compute too.
pub fn digest(parts: &[&[u8]]) -> u64 {
    let hash = parts.iter().fold(Md5::new(), |hash, part| hash.chain_update(part).chain_update("\n")).finalize();
    u64::from_be_bytes(hash[..8].try_into().unwrap())
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Verdict {
    pub committed: usize,
    /// Committed and never read.
    pub lost: usize,
    /// Read and never committed.
    pub phantom: usize,
    /// Read again.
    pub repeated: usize,
    /// First read after a later event of its aggregate, or in another partition than the aggregate's other events.
    pub reordered: usize,
    /// Read with other content than was committed.
    pub altered: usize,
    /// The first few of each kind.
    pub examples: Vec<String>,
}

impl Verdict {
    /// Lost, phantom, repeated, reordered and altered.
    pub fn counts(&self) -> [usize; 5] {
        [self.lost, self.phantom, self.repeated, self.reordered, self.altered]
    }

    #[track_caller]
    pub fn assert_exactly_once(&self) {
        self.assert_at_least_once();
        assert_eq!(self.repeated, 0, "{self:#?}");
    }

    /// Nothing worse than repeats.
    #[track_caller]
    pub fn assert_at_least_once(&self) {
        assert!(self.committed > 0, "no event was committed, so there is nothing to check");
        assert_eq!(self.counts(), [0, 0, self.repeated, 0, 0], "{self:#?}");
    }
}

struct Event {
    digest: u64,
    aggregate: u32,
    rank: u32,
    was_read: bool,
}

#[derive(Clone, Default)]
struct Progress {
    partition: Option<i32>,
    latest_rank: u32,
}

/// Is told of every committed event, then of every record read.
#[derive(Default)]
pub struct Checker<Id> {
    events: HashMap<Id, Event>,
    aggregates: HashMap<String, u32>,
    progress: Vec<Progress>,
    verdict: Verdict,
}

impl<Id: Hash + Eq + Debug> Checker<Id> {
    /// The events of one aggregate must come in commit order.
    pub fn committed(&mut self, id: Id, aggregate: &str, digest: u64) {
        let next = self.aggregates.len() as u32;
        let aggregate = *self.aggregates.entry(aggregate.to_owned()).or_insert(next);
        self.progress.resize(self.aggregates.len(), Progress::default());
        let event = Event { digest, aggregate, rank: self.events.len() as u32, was_read: false };
        assert!(self.events.insert(id, event).is_none(), "two committed events have the same id");
    }

    /// The records of one partition must come in offset order.
    pub fn read(&mut self, id: &Id, partition: i32, digest: u64) {
        let Verdict { phantom, repeated, reordered, altered, examples, .. } = &mut self.verdict;
        let Some(event) = self.events.get_mut(id) else { return count(phantom, examples, "phantom", id) };
        if digest != event.digest {
            count(altered, examples, "altered", id);
        }
        if std::mem::replace(&mut event.was_read, true) {
            return count(repeated, examples, "repeated", id);
        }
        let progress = &mut self.progress[event.aggregate as usize];
        if *progress.partition.get_or_insert(partition) != partition || event.rank < progress.latest_rank {
            return count(reordered, examples, "reordered", id);
        }
        progress.latest_rank = event.rank;
    }

    pub fn verdict(self) -> Verdict {
        let mut verdict = Verdict { committed: self.events.len(), ..self.verdict };
        for (id, _) in self.events.iter().filter(|(_, event)| !event.was_read) {
            count(&mut verdict.lost, &mut verdict.examples, "lost", id);
        }
        verdict
    }
}

fn count(counter: &mut usize, examples: &mut Vec<String>, fault: &str, id: &impl Debug) {
    *counter += 1;
    if *counter <= 3 {
        examples.push(format!("{fault}: {id:?}"));
    }
}
