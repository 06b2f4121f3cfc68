//! The decoder reads the WAL through a temporary slot and passes committed events to its keeper.
//!
//! It touches no table and keeps nothing that must outlive it: whatever it does not pass on, the
//! keeper finds in the table. Its first message is empty and says that the slot is consistent.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use outbox_batch::Entries;

use crate::emit::transaction::xid_of;
use crate::layout::{self, EVENTS, EVENTS_PREFIX, Run, STAMPS, STAMPS_PREFIX};
use crate::pace::Pace;
use crate::pg::{self, Insert, Sender, Slot, SlotConsumer, wal, worker};
use crate::registry::Database;

/// A larger transaction is left to the table reader, which can take it in pieces.
const MAX_TRANSACTION_BYTES: usize = 4 << 20;
const MESSAGE_BYTES: usize = 512 << 10;
/// The slot lets go of WAL only at a standby snapshot, which PostgreSQL logs just every 15 seconds.
const SNAPSHOT_INTERVAL_BYTES: u64 = 8 << 20;
/// Commits wake the decoder. This is for other WAL.
const IDLE_WAIT: Duration = Duration::from_millis(100);

/// A committed transaction in a message, where five integers precede its entries.
pub struct Decoded<'a> {
    pub xid: u32,
    pub stamp: i64,
    pub stamped_at: i64,
    pub events: i64,
    /// Empty if the events are to be read from the table.
    pub entries: &'a [u8],
}

impl<'a> Decoded<'a> {
    fn write(&self, message: &mut Vec<u8>) {
        for integer in [self.xid.into(), self.stamp, self.stamped_at, self.events, self.entries.len() as i64] {
            message.extend(integer.to_ne_bytes());
        }
        message.extend_from_slice(self.entries);
    }

    /// The first transaction of a message, and the rest of the message.
    pub fn read(message: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let (head, rest) = message.split_first_chunk::<40>()?;
        let integer = |index: usize| i64::from_ne_bytes(head.as_chunks().0[index]);
        let (entries, rest) = rest.split_at(integer(4) as usize);
        Some((
            Self { xid: integer(0) as u32, stamp: integer(1), stamped_at: integer(2), events: integer(3), entries },
            rest,
        ))
    }
}

struct Decoder {
    shared: &'static Database,
    queue: Sender,
    message: Vec<u8>,
    entries: Entries,
    events: i64,
    last_run: Option<Run>,
    /// Events since it last caught up with the WAL.
    round_events: i64,
    pace: Pace,
}

pub fn run(shared: &'static Database, queue: u32) {
    let queue = Sender::attach(queue);
    let decoder = Decoder {
        shared,
        queue,
        message: Vec::new(),
        entries: Entries::default(),
        events: 0,
        last_run: None,
        round_events: 0,
        pace: Pace::new(Instant::now()),
    };
    let mut slot = Slot::create(&format!("outbox_{}", pg::current_database().to_u32()), Box::new(decoder));
    let mut snapshot_logged_at = wal::inserted();
    loop {
        let position = slot.decode_record();
        if position > snapshot_logged_at + SNAPSHOT_INTERVAL_BYTES {
            wal::log_standby_snapshot();
            snapshot_logged_at = position;
        }
    }
}

impl Decoder {
    fn send(&mut self) {
        self.queue.send(&self.message);
        self.message.clear();
    }
}

impl SlotConsumer for Decoder {
    fn holds_wal_from(&mut self, lsn: u64) {
        self.shared.restart_lsn.store(lsn, SeqCst);
    }

    fn consistent(&mut self) {
        self.send();
    }

    /// Takes only rows that the transaction made with `emit()`, not those that it copied in.
    fn insert(&mut self, xid: u32, insert: &Insert) {
        if insert.table.starts_with(EVENTS_PREFIX.as_bytes()) && self.entries.0.len() < MAX_TRANSACTION_BYTES {
            let row = insert.row(EVENTS);
            let (txn, ordinal) = layout::event_key(&row);
            if xid_of(txn) == xid && ordinal == self.events {
                self.entries.push(&layout::read_event(&row));
                self.events += 1;
            }
        } else if insert.table.starts_with(STAMPS_PREFIX.as_bytes()) {
            self.last_run = Some(Run::read(&insert.row(STAMPS))).filter(|run| xid_of(run.txn) == xid);
        }
    }

    fn commit(&mut self, xid: u32) {
        if let Some(run) = self.last_run.take() {
            let entries: &[u8] = if self.events == run.end_ordinal() { &self.entries.0 } else { &[] };
            Decoded { xid, stamp: run.stamp, stamped_at: run.stamped_at, events: self.events, entries }
                .write(&mut self.message);
            self.round_events += self.events;
        }
        self.entries.0.clear();
        self.events = 0;
        if self.message.len() >= MESSAGE_BYTES {
            self.send();
        }
    }

    fn await_wal(&mut self, needed: u64) {
        if !self.message.is_empty() {
            self.send();
        }
        // Deaf to the latch, so that commits meanwhile send no signal.
        std::thread::sleep(self.pace.rest_after(std::mem::take(&mut self.round_events), Instant::now()));
        while wal::flushed() < needed {
            // Under synchronous_commit = off nobody else is in a hurry to flush.
            let committed = self.shared.commit_lsn.load(SeqCst);
            if committed > wal::flushed() {
                wal::flush(committed);
            } else {
                worker::wait(IDLE_WAIT);
            }
        }
    }
}
