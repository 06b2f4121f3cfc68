//! Which stamps are in a batch already.
//!
//! Stamps are nearly dense, so the set is a few ranges. A gap is a transaction that has not been
//! seen yet, or one that failed after it took its stamp; those are closed once that is certain.

use std::fmt::Write;
use std::ops::Range;

use rangemap::RangeSet;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Coverage {
    whole: RangeSet<i64>,
    /// A transaction that spans batches. Nothing else is batched until it is whole.
    pub partial: Option<Partial>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Partial {
    pub stamp: i64,
    pub events: i64,
}

impl Coverage {
    pub fn new(whole: impl IntoIterator<Item = Range<i64>>, partial: Option<Partial>) -> Self {
        Self { whole: whole.into_iter().collect(), partial }
    }

    pub fn contains(&self, stamp: i64) -> bool {
        self.whole.contains(&stamp)
    }

    /// Notes that the transaction's first `events` are batched, which may be all of them.
    pub fn advance(&mut self, stamp: i64, events: i64, is_all: bool) {
        self.partial = (!is_all).then_some(Partial { stamp, events });
        if is_all {
            self.whole.insert(stamp..stamp + 1);
        }
    }

    /// One past the highest covered stamp.
    pub fn end(&self) -> i64 {
        self.whole.last().map_or(1, |range| range.end)
    }

    pub fn gaps_before(&self, end: i64) -> Vec<Range<i64>> {
        self.whole.gaps(&(1..end)).collect()
    }

    /// The stamps before `end` to read next, and the ordinal to begin at.
    pub fn wanted_before(&self, end: i64) -> (Vec<Range<i64>>, i64) {
        match self.partial {
            Some(Partial { stamp, events }) => (std::iter::once(stamp..stamp + 1).collect(), events),
            None => (self.gaps_before(end), 0),
        }
    }

    /// Every transaction with a stamp before `end` is over, and of the uncovered only these committed.
    pub fn close_gaps_before(&mut self, end: i64, committed: impl IntoIterator<Item = i64>) {
        let mut failed: RangeSet<i64> = self.gaps_before(end).into_iter().collect();
        committed.into_iter().for_each(|stamp| failed.remove(stamp..stamp + 1));
        self.whole.extend(failed);
    }

    pub fn multirange(&self) -> String {
        multirange(self.whole.iter())
    }
}

/// The text of an `int8multirange`.
pub fn multirange<'a>(ranges: impl IntoIterator<Item = &'a Range<i64>>) -> String {
    let mut text = String::new();
    for Range { start, end } in ranges {
        write!(text, "[{start},{end}),").expect("writing to a string cannot fail");
    }
    format!("{{{}}}", text.trim_end_matches(','))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    /// A database whose transactions end in any order, and a keeper that may crash at any step.
    #[derive(Default)]
    struct Model {
        last_stamp: i64,
        running: Vec<i64>,
        /// Each committed stamp's number of events.
        committed: BTreeMap<i64, i64>,
        coverage: Coverage,
        stored: Coverage,
        batched: Vec<(i64, i64)>,
    }

    impl Model {
        fn end_transaction(&mut self, choice: usize, commits: bool) {
            if !self.running.is_empty() {
                let stamp = self.running.remove(choice % self.running.len());
                self.committed.extend(commits.then_some((stamp, 1 + choice as i64 % 3)));
            }
        }

        fn batch_one_event(&mut self) -> bool {
            let (wanted, ordinal) = self.coverage.wanted_before(i64::MAX);
            let Some((&stamp, &events)) = wanted.into_iter().find_map(|gap| self.committed.range(gap).next()) else {
                return false;
            };
            self.batched.push((stamp, ordinal));
            self.coverage.advance(stamp, ordinal + 1, ordinal + 1 == events);
            self.stored = self.coverage.clone();
            true
        }

        fn close_gaps(&mut self) {
            let end = self.coverage.end();
            if self.running.iter().all(|&stamp| stamp >= end) {
                self.coverage.close_gaps_before(end, self.committed.keys().copied());
            }
        }
    }

    proptest! {
        #[test]
        fn every_committed_event_is_batched_once(steps in vec((0..8, 0..100usize), 0..300)) {
            let mut model = Model::default();
            for (step, choice) in steps {
                match step {
                    0 | 1 => {
                        model.last_stamp += 1;
                        model.running.push(model.last_stamp);
                    }
                    2 | 3 => model.end_transaction(choice, choice % 4 != 0),
                    4 | 5 => _ = model.batch_one_event(),
                    6 => model.close_gaps(),
                    _ => model.coverage = model.stored.clone(),
                }
            }
            while !model.running.is_empty() {
                model.end_transaction(0, true);
            }
            while model.batch_one_event() {}
            model.close_gaps();

            prop_assert_eq!(model.coverage.gaps_before(model.coverage.end()), []);
            for pair in model.batched.windows(2) {
                prop_assert!(pair[1].1 == 0 || pair[1] == (pair[0].0, pair[0].1 + 1), "a transaction was split: {pair:?}");
            }
            model.batched.sort();
            let expected = model.committed.iter().flat_map(|(&stamp, &events)| (0..events).map(move |n| (stamp, n)));
            prop_assert_eq!(model.batched, expected.collect::<Vec<_>>());
        }
    }

    #[test]
    fn prints_as_a_multirange() {
        assert_eq!(Coverage::default().multirange(), "{}");
        assert_eq!(Coverage::new([5..6, 1..3, 3..4], None).multirange(), "{[1,4),[5,6)}");
    }
}
