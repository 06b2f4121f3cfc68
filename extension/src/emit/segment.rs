//! Finds and locks the newest segment, without locking its parent.
//!
//! Attaching a segment invalidates the parent's cache entry, and taking a lock reads invalidations.
//! So whoever locks a segment after a newer one was attached finds that out, and moves on. The keeper
//! relies on this to seal a segment that nobody has locked.

use std::cell::Cell;

use pgrx::pg_sys::Oid;

use crate::layout::{EVENTS_PREFIX, SEGMENTS, STAMPS_PREFIX};
use crate::pg::{self, Access, Table, catalog, lock};

#[derive(Clone, Copy)]
pub struct Segment {
    pub number: i64,
    pub stamp_floor: i64,
    pub events: Oid,
    pub stamps: Oid,
    pub sequence: Oid,
}

thread_local! {
    static NEWEST: Cell<Option<Segment>> = const { Cell::new(None) };
    /// The parent's OID, for as long as `NEWEST` is right.
    static VALID_FOR: Cell<Option<Oid>> = const { Cell::new(None) };
}

/// An invalid OID stands for every relation.
pub fn relation_changed(relation: Oid) {
    if relation == Oid::INVALID || VALID_FOR.get() == Some(relation) {
        VALID_FOR.set(None);
    }
}

pub fn lock_newest() -> Segment {
    catalog::read_invalidations();
    loop {
        let Some(segment) = VALID_FOR.get().and(NEWEST.get()) else {
            NEWEST.set(None);
            VALID_FOR.set(Some(catalog::required_relation("events")));
            NEWEST.set(look_up());
            continue;
        };
        lock::lock_for_writing(segment.events);
        if VALID_FOR.get().is_some() {
            return segment;
        }
        lock::unlock_for_writing(segment.events);
    }
}

/// `None` if a newer segment appeared meanwhile.
fn look_up() -> Option<Segment> {
    let mut newest = (0, 0);
    let segments = Table::open(catalog::required_relation("_segments"), Access::Read, SEGMENTS);
    segments.scan(0..segments.blocks(), |row, _| newest = newest.max((row.int(0), row.int(1))));
    let (number, stamp_floor) = newest;
    let partition = |prefix: &str| catalog::relation(&format!("{prefix}{number}"));
    let (Some(events), Some(stamps)) = (partition(EVENTS_PREFIX), partition(STAMPS_PREFIX)) else {
        if VALID_FOR.get().is_some() {
            pg::refuse_damaged("The newest partition of outbox.events is missing.");
        }
        return None;
    };
    Some(Segment { number, stamp_floor, events, stamps, sequence: catalog::required_relation("_stamp") })
}
