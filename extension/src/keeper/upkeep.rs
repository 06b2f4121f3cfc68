//! What the keeper does between batches.

use std::ffi::CStr;

use super::chores::Chores;
use super::coverage::Coverage;
use super::{Extension, feed, table_reader};
use crate::pg::{Barrier, Value, query};
use crate::settings;

/// More than this, and the rest waits for the next round so that batches are not held up.
const MAX_DROPS: usize = 16;
const MAX_GAP_RUNS: i64 = 10_000;

#[derive(Default)]
pub struct Upkeep {
    pruned_until: i64,
    chores: Chores,
    /// Once these transactions have ended, nobody can still commit a stamp before that one.
    gaps: Option<(Barrier, i64)>,
}

impl Upkeep {
    pub fn run(&mut self, extension: &Extension, coverage: &mut Coverage) {
        let call = |sql: &'static CStr, arguments: &[Value]| extension.transaction(|| query(sql, arguments, |_| ()));
        let retention = Value::Int(settings::RETENTION_SECONDS.get().into());
        call(c"SELECT outbox._repair_sequence()", &[]);
        call(c"SELECT outbox._roll_over($1, $2)", &[Value::Int(settings::segment_bytes()), retention]);
        call(c"SELECT outbox._seal_segments()", &[]);
        for _ in 0..MAX_DROPS {
            if extension.transaction(|| query(c"SELECT outbox._drop_segment($1)", &[retention], |row| row.int(0)))[0]
                == 0
            {
                break;
            }
        }
        extension.transaction(|| {
            let from = [Value::Int(self.pruned_until)];
            self.pruned_until = query(c"SELECT outbox._prune_batches($1)", &from, |row| row.int(0))[0];
            self.close_gaps(coverage);
        });
        self.chores.run(extension);
    }

    fn close_gaps(&mut self, coverage: &mut Coverage) {
        if let Some((_, mut end)) = self.gaps.take_if(|(stamp_holders, _)| stamp_holders.has_passed()) {
            let committed = table_reader::runs(&coverage.gaps_before(end), 0, MAX_GAP_RUNS);
            if let Some(last) = committed.get(MAX_GAP_RUNS as usize - 1) {
                end = last.stamp;
            }
            coverage.close_gaps_before(end, committed.iter().map(|run| run.stamp));
        }
        if self.gaps.is_none() && !coverage.gaps_before(coverage.end()).is_empty() {
            self.gaps = Some((feed::stamp_holders(), coverage.end()));
        }
    }
}
