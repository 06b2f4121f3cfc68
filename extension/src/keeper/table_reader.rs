//! Batches uncovered transactions straight from the table, in the order of their stamps.

use std::collections::HashMap;
use std::ops::Range;

use outbox_batch::Entries;
use rangemap::{RangeMap, RangeSet};

use super::coverage::multirange;
use super::stream::{BATCH_BYTES, BATCH_EVENTS, Stream};
use crate::layout::{self, EVENTS, EVENTS_PREFIX, EventKey, Run};
use crate::pg::{Access, Table, Value, catalog, query};

const ZONE_BLOCKS: i64 = 32;
const MIN_RUNS: i64 = 16;

pub fn runs(wanted: &[Range<i64>], from_ordinal: i64, max_runs: i64) -> Vec<Run> {
    let wanted = multirange(wanted);
    let arguments = [Value::Text(wanted.as_bytes()), Value::Int(from_ordinal), Value::Int(max_runs)];
    query(c"SELECT * FROM outbox._runs($1::int8multirange, $2, $3::integer)", &arguments, Run::read)
}

#[derive(Default)]
pub struct TableReader {
    /// How many runs the last batch took, so that the next does not ask for many more than fit.
    last_runs: i64,
    /// For segments whose rows have moved: the least and greatest key in each zone of blocks.
    zones: HashMap<i64, Vec<Range<EventKey>>>,
}

impl TableReader {
    /// Fills the batch from stamps before `end`. Returns whether there may be more.
    pub fn read(&mut self, stream: &mut Stream, end: i64) -> bool {
        let (wanted, from_ordinal) = stream.coverage.wanted_before(end);
        let max_runs = (self.last_runs * 2).clamp(MIN_RUNS, BATCH_EVENTS);
        let mut runs = runs(&wanted, from_ordinal, max_runs);
        let (listed, was_partial) = (runs.len(), stream.coverage.partial.is_some());
        let (mut events, mut bytes) = (0, 0);
        runs.retain(|run| {
            let fits = events < BATCH_EVENTS && bytes < 2 * BATCH_BYTES as i64;
            (events, bytes) = (events + run.events, bytes + run.bytes);
            fits
        });
        self.last_runs = runs.len() as i64;
        if runs.is_empty() {
            self.zones.clear();
            // Its segment was truncated or dropped by hand; waiting for the rest would stall for ever.
            if let Some(partial) = stream.coverage.partial {
                pgrx::warning!("the rest of the transaction with stamp {} is gone from outbox.events", partial.stamp);
                stream.coverage.advance(partial.stamp, partial.events, true);
                return true;
            }
            return false;
        }

        let mut found = Found::new(&runs);
        let mut segments: Vec<i64> = runs.iter().map(|run| run.segment).collect();
        segments.sort_unstable();
        segments.dedup();
        for segment in segments {
            self.find(segment, &runs, &mut found);
        }
        for span in &found.spans {
            match span {
                Some(span) => stream.entries.0.extend_from_slice(&found.entries.0[span.clone()]),
                None => stream.entries.push_erased(),
            }
        }
        for run in &runs {
            stream.count(run.events, run.stamped_at);
            stream.coverage.advance(run.stamp, run.end_ordinal(), run.is_last);
        }
        // After half a transaction, only the rest of that one was asked for.
        was_partial || runs.len() < listed || listed as i64 == max_runs
    }

    /// Looks where the stamps say, then where the zones say, then where new zones say.
    fn find(&mut self, segment: i64, runs: &[Run], found: &mut Found) {
        let table = Table::open(catalog::required_relation(&format!("{EVENTS_PREFIX}{segment}")), Access::Read, EVENTS);
        let runs = runs.iter().filter(|run| run.segment == segment);
        let mut missing: i64 = runs.clone().map(|run| run.events).sum();
        missing -= found.scan(&table, runs.map(|run| run.first_block..run.first_block + run.blocks).collect());
        if missing > 0
            && let Some(zones) = self.zones.get(&segment)
        {
            missing -= found.scan(&table, found.blocks_in(zones));
        }
        if missing > 0 {
            let zones = map_zones(&table);
            missing -= found.scan(&table, found.blocks_in(&zones));
            self.zones.insert(segment, zones);
        }
        if missing > 0 {
            pgrx::warning!("{missing} events were deleted from outbox.{EVENTS_PREFIX}{segment} before their delivery");
        }
    }
}

fn map_zones(table: &Table) -> Vec<Range<EventKey>> {
    let blocks = table.blocks();
    let mut zones = vec![Range { start: (i64::MAX, 0), end: (i64::MIN, 0) }; (blocks / ZONE_BLOCKS + 1) as usize];
    table.scan(0..blocks, |row, block| {
        let ((txn, ordinal), zone) = (layout::event_key(row), &mut zones[(block / ZONE_BLOCKS) as usize]);
        *zone = zone.start.min((txn, ordinal))..zone.end.max((txn, ordinal + 1));
    });
    zones
}

/// The events of some runs, as scans come across them.
struct Found {
    /// Added to an event's ordinal, gives its place in `spans`.
    offsets: RangeMap<EventKey, i64>,
    spans: Vec<Option<Range<usize>>>,
    entries: Entries,
}

impl Found {
    fn new(runs: &[Run]) -> Self {
        let (mut offsets, mut events) = (RangeMap::new(), 0);
        for run in runs {
            offsets.insert((run.txn, run.first_ordinal)..(run.txn, run.end_ordinal()), events - run.first_ordinal);
            events += run.events;
        }
        Self { offsets, spans: vec![None; events as usize], entries: Entries::default() }
    }

    fn blocks_in(&self, zones: &[Range<EventKey>]) -> RangeSet<i64> {
        let matching = (0..).zip(zones).filter(|(_, keys)| !keys.is_empty() && self.offsets.overlaps(keys));
        matching.map(|(zone, _)| zone * ZONE_BLOCKS..(zone + 1) * ZONE_BLOCKS).collect()
    }

    /// Returns how many events it found that were not found before.
    fn scan(&mut self, table: &Table, blocks: RangeSet<i64>) -> i64 {
        let mut added = 0;
        for blocks in blocks {
            table.scan(blocks, |row, _| {
                let key = layout::event_key(row);
                if let Some(offset) = self.offsets.get(&key)
                    && let span @ None = &mut self.spans[(key.1 + offset) as usize]
                {
                    let start = self.entries.0.len();
                    self.entries.push(&layout::read_event(row));
                    *span = Some(start..self.entries.0.len());
                    added += 1;
                }
            });
        }
        added
    }
}
