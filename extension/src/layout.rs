//! The tables that are written and read by column number, as sql/20_events.sql declares them.

use outbox_batch::{Event, Payload};
use pgrx::pg_sys::{BOOLOID, BYTEAOID, INT4OID, INT8OID, JSONOID, Oid, TEXTOID, TIMESTAMPTZOID};

use crate::pg::{Row, Value};

pub const EVENTS_PREFIX: &str = "events_";
pub const STAMPS_PREFIX: &str = "_stamps_";

pub const EVENTS: &[Oid] = &[
    TEXTOID,        // id
    TEXTOID,        // aggregate_type
    TEXTOID,        // aggregate_id
    TEXTOID,        // event_type
    JSONOID,        // payload
    BYTEAOID,       // payload_bytes
    JSONOID,        // headers
    INT8OID,        // schema_version
    TIMESTAMPTZOID, // created_at
    INT8OID,        // segment
    INT8OID,        // txn
    INT8OID,        // ordinal
];

pub const STAMPS: &[Oid] =
    &[INT8OID, INT8OID, INT8OID, INT8OID, TIMESTAMPTZOID, INT8OID, INT4OID, INT4OID, INT4OID, BOOLOID];

pub const SEGMENTS: &[Oid] = &[INT8OID, INT8OID, TIMESTAMPTZOID, TIMESTAMPTZOID, INT8OID, BOOLOID, INT8OID];

/// From 1970, where a batch counts from, to 2000, where PostgreSQL does.
const EPOCH_OFFSET_MICROSECONDS: i64 = 946_684_800_000_000;

/// An event's transaction and its ordinal there.
pub type EventKey = (i64, i64);

pub fn event_key(row: &Row) -> EventKey {
    (row.int(10), row.int(11))
}

pub fn read_event<'a>(row: &'a Row) -> Event<'a> {
    let json = row.text(4).map(|json| Payload::Json(json.as_bytes()));
    Event {
        id: row.text(0).unwrap_or_default(),
        aggregate_type: row.text(1).unwrap_or_default(),
        aggregate_id: row.text(2).unwrap_or_default(),
        event_type: row.text(3).unwrap_or_default(),
        payload: json.or(row.bytes(5).map(Payload::Bytes)).unwrap_or(Payload::Tombstone),
        headers: row.text(6),
        schema_version: row.optional_int(7),
        created_at: row.int(8) + EPOCH_OFFSET_MICROSECONDS,
    }
}

/// A row of `outbox._stamps`: consecutive events of one transaction that lie close together.
#[derive(Clone, Copy, Debug, Default)]
pub struct Run {
    pub stamp: i64,
    pub first_ordinal: i64,
    pub segment: i64,
    pub txn: i64,
    pub stamped_at: i64,
    pub first_block: i64,
    pub blocks: i64,
    pub events: i64,
    pub bytes: i64,
    pub is_last: bool,
}

impl Run {
    pub fn end_ordinal(&self) -> i64 {
        self.first_ordinal + self.events
    }

    pub fn read(row: &Row) -> Self {
        Self {
            stamp: row.int(0),
            first_ordinal: row.int(1),
            segment: row.int(2),
            txn: row.int(3),
            stamped_at: row.int(4),
            first_block: row.int(5),
            blocks: row.int(6),
            events: row.int(7),
            bytes: row.int(8),
            is_last: row.int(9) != 0,
        }
    }

    pub fn values(&self) -> [Value<'static>; 10] {
        [
            self.stamp,
            self.first_ordinal,
            self.segment,
            self.txn,
            self.stamped_at,
            self.first_block,
            self.blocks,
            self.events,
            self.bytes,
            self.is_last.into(),
        ]
        .map(Value::Int)
    }
}
