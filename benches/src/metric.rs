//! What a run measures.

use std::collections::BTreeMap;

use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    Delivered,
    Written,
    Orders,
    Cpu,
    Memory,
    Wal,
    P50,
    P99,
    /// The part of the latency that is the writer's own transaction.
    CommitP50,
    CommitP99,
    /// The median of the last tenth of the events less that of the first tenth.
    LagGrowth,
    /// The peak in the second half of the run less the peak in the first.
    MemoryGrowth,
    DiskGrowth,
    IdleCpu,
    IdleWal,
    StartUp,
    Step,
}

pub type Sample = BTreeMap<Metric, f64>;

impl Metric {
    pub fn name_and_unit(self) -> (&'static str, &'static str) {
        match self {
            Self::Delivered => ("throughput", "events/s"),
            Self::Written => ("writing", "events/s"),
            Self::Orders => ("orders", "transactions/s"),
            Self::Cpu => ("CPU an event", "µs"),
            Self::Memory => ("peak memory", "MB"),
            Self::Wal => ("WAL an event", "B"),
            Self::P50 => ("p50", "ms"),
            Self::P99 => ("p99", "ms"),
            Self::CommitP50 => ("p50 of the commit alone", "ms"),
            Self::CommitP99 => ("p99 of the commit alone", "ms"),
            Self::LagGrowth => ("growth of the lag", "ms"),
            Self::MemoryGrowth => ("growth of memory", "MB"),
            Self::DiskGrowth => ("growth of the database", "MB"),
            Self::IdleCpu => ("CPU", "% of a core"),
            Self::IdleWal => ("WAL", "MB a minute"),
            Self::StartUp => ("time", "ms"),
            Self::Step => ("each", "µs"),
        }
    }

    pub fn more_is_better(self) -> bool {
        matches!(self, Self::Delivered | Self::Written | Self::Orders)
    }
}

/// The nearest-rank percentile. Sorts the values.
pub fn percentile(values: &mut [f64], percent: f64) -> f64 {
    values.sort_unstable_by(f64::total_cmp);
    values[((values.len() as f64 * percent / 100.0).ceil() as usize).max(1) - 1]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_is_the_least_value_that_covers_it() {
        let mut values: Vec<f64> = (1..=200).rev().map(f64::from).collect();
        assert_eq!(
            [0.0, 50.0, 99.0, 100.0].map(|percent| percentile(&mut values, percent)),
            [1.0, 100.0, 198.0, 200.0]
        );
    }
}
