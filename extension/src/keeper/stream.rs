//! The end of the list of batches, and the batch that is being filled.

use outbox_batch::Entries;

use super::coverage::{Coverage, Partial};
use crate::pg::{Value, query};

/// A batch is closed once it has reached either of these.
pub const BATCH_BYTES: usize = 1 << 20;
pub const BATCH_EVENTS: i64 = 4096;

/// Runs ahead of the table within a transaction. An error ends the keeper, so it never stays ahead.
#[derive(Default)]
pub struct Stream {
    pub end_position: i64,
    end_bytes: i64,
    pub coverage: Coverage,
    pub entries: Entries,
    events: i64,
    stamped_at: i64,
}

impl Stream {
    pub fn load() -> Self {
        let whole = query(
            c"SELECT lower(span), upper(span) FROM unnest((outbox._newest_batch()).covered) AS span",
            &[],
            |row| row.int(0)..row.int(1),
        );
        let sql = c"SELECT end_position, end_bytes, partial_stamp, partial_events FROM outbox._newest_batch()";
        let newest = query(sql, &[], |row| {
            let partial = row.optional_int(2).map(|stamp| Partial { stamp, events: row.int(3) });
            (row.optional_int(0).unwrap_or(0), row.optional_int(1).unwrap_or(0), partial)
        });
        let (end_position, end_bytes, partial) = newest[0];
        Self { end_position, end_bytes, coverage: Coverage::new(whole, partial), ..Self::default() }
    }

    /// Counts events whose entries were just added.
    pub fn count(&mut self, events: i64, stamped_at: i64) {
        if self.events == 0 {
            self.stamped_at = stamped_at;
        }
        self.events += events;
    }

    pub fn is_full(&self) -> bool {
        self.events >= BATCH_EVENTS || self.entries.0.len() >= BATCH_BYTES
    }

    pub fn store_batch(&mut self) {
        if self.events == 0 {
            return;
        }
        let bytes = self.entries.0.len() as i64;
        self.end_position += self.events;
        self.end_bytes += bytes;
        let partial = self.coverage.partial;
        query(
            c"INSERT INTO outbox._batches
                  (end_position, end_bytes, bytes, events, stamped_at, covered, partial_stamp, partial_events, body)
              VALUES ($1, $2, $3, $4, timestamptz '2000-01-01Z' + $5 * interval '1 us', $6::int8multirange,
                  nullif($7, 0), $8, $9)",
            &[
                Value::Int(self.end_position),
                Value::Int(self.end_bytes),
                Value::Int(bytes),
                Value::Int(self.events),
                Value::Int(self.stamped_at),
                Value::Text(self.coverage.multirange().as_bytes()),
                Value::Int(partial.map_or(0, |partial| partial.stamp)),
                Value::Int(partial.map_or(0, |partial| partial.events)),
                Value::Bytes(&self.entries.pack()),
            ],
            |_| (),
        );
        self.entries.0.clear();
        self.entries.0.shrink_to(2 * BATCH_BYTES);
        self.events = 0;
    }
}
