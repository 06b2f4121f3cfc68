//! `outbox.emit()` and its siblings: check the arguments, then insert one row with no plan.

mod check;
mod copy;
mod segment;
pub mod transaction;

use outbox_batch::{Event, Payload};
use uuid::Uuid;

pub use self::copy::append_copy;
pub use self::segment::relation_changed;
use crate::pg::{self, Arguments, Text, Value};

/// The SQL type of the payload argument.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PayloadType {
    Text,
    Json,
    Jsonb,
    Bytea,
    Tombstone,
}

/// Stores the event and returns its id, in the database's encoding.
pub fn emit(arguments: &Arguments, payload_type: PayloadType) -> Vec<u8> {
    pg::require_writable(c"outbox.emit()");
    let aggregate_type = check::required("aggregate_type", arguments.text(0));
    let aggregate_id = check::aggregate_id(arguments.scalar(1));
    let event_type = check::required("event_type", arguments.text(2));
    let (json, binary) = match payload_type {
        PayloadType::Text | PayloadType::Json => (Some(check::payload(arguments.text(3))), None),
        PayloadType::Jsonb => (Some(check::payload(arguments.jsonb(3))), None),
        PayloadType::Bytea => (None, Some(check::payload(arguments.bytes(3)))),
        PayloadType::Tombstone => (None, None),
    };
    let (headers, schema_version, given_id) = match payload_type {
        PayloadType::Tombstone => (arguments.text(3), arguments.bigint(4), arguments.text(5)),
        _ => (arguments.text(4), arguments.bigint(5), arguments.text(6)),
    };
    let mut id_buffer = Uuid::encode_buffer();
    let id = match given_id {
        Some(id) => check::required("id", Some(id)),
        None => Text::ascii(Uuid::now_v7().hyphenated().encode_lower(&mut id_buffer)),
    };

    let bytes = check::event(&Event {
        id: id.utf8,
        aggregate_type: aggregate_type.utf8,
        aggregate_id: aggregate_id.utf8,
        event_type: event_type.utf8,
        created_at: 0,
        schema_version,
        headers: headers.map(|headers| headers.utf8),
        payload: json.map(|json| json.utf8.as_bytes()).or(binary).map_or(Payload::Tombstone, Payload::Bytes),
    });
    if let (PayloadType::Text, Some(json)) = (payload_type, json) {
        check::json(json);
    }

    transaction::append(bytes, |place| {
        [
            id.into(),
            aggregate_type.into(),
            aggregate_id.into(),
            event_type.into(),
            json.map_or(Value::Null, Value::from),
            binary.map_or(Value::Null, Value::Bytes),
            headers.map_or(Value::Null, Value::from),
            schema_version.map_or(Value::Null, Value::Int),
            Value::Int(pg::now()),
            Value::Int(place.segment),
            Value::Int(place.txn),
            Value::Int(place.ordinal),
        ]
    });
    id.stored.to_vec()
}
