//! What the current transaction has emitted, and the stamp that it gets when it commits or prepares.

use std::cell::{Cell, RefCell};
use std::sync::atomic::Ordering::SeqCst;

use pgrx::PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE;
use pgrx::pg_sys::{Oid, SubTransactionId};

use super::segment::{self, Segment};
use crate::layout::{EVENTS, Run, STAMPS};
use crate::pg::{self, Access, Table, Value};
use crate::registry::{Database, Registry};

/// These bound the memory and the scan that the table reader needs for one run.
const MAX_RUN_EVENTS: i64 = 1024;
const MAX_RUN_BYTES: i64 = 512 << 10;
const MAX_RUN_BLOCKS: i64 = 256;

#[derive(Default)]
struct Emitted {
    /// Locked by the first event, and used for all the rest.
    segment: Option<Segment>,
    runs: Vec<Run>,
    /// The innermost is last.
    undo: Vec<Undo>,
    stamped: bool,
}

/// How things stood before a subtransaction's first event.
struct Undo {
    subtransaction: SubTransactionId,
    runs: usize,
    last_run: Option<Run>,
}

pub struct Place {
    pub segment: i64,
    pub txn: i64,
    pub ordinal: i64,
}

thread_local! {
    // Never borrowed across a call into PostgreSQL, which may end the transaction.
    static EMITTED: RefCell<Emitted> = RefCell::default();
    /// `Some(None)` asks for a look at every database.
    static LAUNCHER_REQUEST: Cell<Option<Option<Oid>>> = const { Cell::new(None) };
}

pub fn append<'a>(bytes: usize, row: impl FnOnce(&Place) -> [Value<'a>; EVENTS.len()]) {
    let subtransaction = pg::current_subtransaction();
    let (segment, last_run, stamped) = EMITTED.with_borrow_mut(|emitted| {
        let last_run = emitted.runs.last().copied();
        if emitted.undo.last().is_none_or(|undo| undo.subtransaction != subtransaction) {
            emitted.undo.push(Undo { subtransaction, runs: emitted.runs.len(), last_run });
        }
        (emitted.segment, last_run, emitted.stamped)
    });
    if stamped {
        pg::refuse(
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            "cannot emit an event while the transaction commits",
            "The transaction's events already have their place in the stream.",
            "Emit from the transaction's statements or from a trigger.",
        );
    }
    let segment = segment.unwrap_or_else(segment::lock_newest);
    let place = Place {
        segment: segment.number,
        txn: last_run.map_or_else(transaction_key, |run| run.txn),
        ordinal: last_run.map_or(0, |run| run.end_ordinal()),
    };
    let block = Table::open(segment.events, Access::Write, EVENTS).insert(&row(&place));
    EMITTED.with_borrow_mut(|emitted| {
        emitted.segment = Some(segment);
        emitted.note(&place, block, bytes as i64);
    });
}

/// The xid, and below it the start time, since a restored copy hands out the same xids again.
fn transaction_key() -> i64 {
    i64::from(pg::top_xid()) << 32 | pg::transaction_start() & 0xFFFF_FFFF
}

pub fn xid_of(txn: i64) -> u32 {
    (txn >> 32) as u32
}

impl Emitted {
    fn note(&mut self, place: &Place, block: i64, bytes: i64) {
        match self.runs.last_mut() {
            Some(run)
                if run.events < MAX_RUN_EVENTS
                    && run.bytes < MAX_RUN_BYTES
                    && (0..MAX_RUN_BLOCKS).contains(&(block - run.first_block)) =>
            {
                run.events += 1;
                run.bytes += bytes;
                run.blocks = run.blocks.max(block - run.first_block + 1);
            }
            _ => self.runs.push(Run {
                first_ordinal: place.ordinal,
                segment: place.segment,
                txn: place.txn,
                first_block: block,
                blocks: 1,
                events: 1,
                bytes,
                ..Run::default()
            }),
        }
    }
}

pub fn subtransaction_committed(subtransaction: SubTransactionId, parent: SubTransactionId) {
    EMITTED.with_borrow_mut(|Emitted { undo, .. }| {
        if let Some(own) = undo.pop_if(|undo| undo.subtransaction == subtransaction)
            && undo.last().is_none_or(|undo| undo.subtransaction != parent)
        {
            undo.push(Undo { subtransaction: parent, ..own });
        }
    });
}

pub fn subtransaction_aborted(subtransaction: SubTransactionId) {
    EMITTED.with_borrow_mut(|emitted| {
        if let Some(undo) = emitted.undo.pop_if(|undo| undo.subtransaction == subtransaction) {
            emitted.runs.truncate(undo.runs.saturating_sub(1));
            emitted.runs.extend(undo.last_run);
            // The lock on the segment went with the first event.
            emitted.segment = emitted.segment.filter(|_| undo.runs > 0);
        }
    });
}

/// Runs after deferred triggers and while every lock is held, so a transaction that waits for one
/// of this one's locks gets a later stamp.
pub fn stamp() {
    let (segment, runs) = EMITTED.with_borrow_mut(|emitted| {
        emitted.stamped = true;
        (emitted.segment, std::mem::take(&mut emitted.runs))
    });
    let Some(segment) = segment else { return };
    let (stamp, stamped_at) = (pg::next_value(segment.sequence), pg::now());
    if stamp <= segment.stamp_floor {
        pg::refuse(
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            "the sequence outbox._stamp was reset",
            format!("It gave {stamp}, and it had already reached {}.", segment.stamp_floor),
            "The keeper moves it forward again within seconds. Leave it out of scripts that reset sequences.",
        );
    }
    let stamps = Table::open(segment.stamps, Access::Write, STAMPS);
    for (index, run) in runs.iter().enumerate() {
        stamps.insert(&Run { stamp, stamped_at, is_last: index + 1 == runs.len(), ..*run }.values());
    }
}

pub fn wake_launcher_at_commit(database: Option<Oid>) {
    LAUNCHER_REQUEST.set(Some(database));
}

/// The transaction is visible by now if it committed. Nothing here may fail.
pub fn ended(committed: bool) {
    let (emitted, request) = (EMITTED.take().segment.is_some(), LAUNCHER_REQUEST.take());
    let Some(registry) = Registry::get().filter(|_| committed) else { return };
    if let Some(database) = request {
        registry.request_look(database);
    }
    if emitted {
        match Database::current() {
            Some(database) => {
                database.commit_lsn.fetch_max(pg::wal::own_commit_end(), SeqCst);
                database.wake_reader();
            }
            None if crate::settings::WORKERS.get() => registry.request_look(Some(pg::current_database())),
            None => {}
        }
    }
}
