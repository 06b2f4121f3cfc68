//! Appends a replay's copy of an event, which was checked when it was emitted.

use super::transaction;
use crate::pg::{self, Arguments, Value};

/// The arguments are the first columns of `outbox.events`.
pub fn append_copy(arguments: &Arguments) {
    pg::require_writable(c"outbox.replay()");
    let bytes = (0..=6).filter_map(|index| arguments.bytes(index)).map(<[u8]>::len).sum();
    let stored = |index| arguments.bytes(index).map_or(Value::Null, Value::Bytes);
    let integer = |index| arguments.bigint(index).map_or(Value::Null, Value::Int);
    transaction::append(bytes, |place| {
        [
            stored(0),
            stored(1),
            stored(2),
            stored(3),
            stored(4),
            stored(5),
            stored(6),
            integer(7),
            integer(8),
            Value::Int(place.segment),
            Value::Int(place.txn),
            Value::Int(place.ordinal),
        ]
    });
}
