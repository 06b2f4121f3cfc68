//! Refuses, in the caller's transaction, whatever could not be delivered.

use outbox_batch::{
    BUILT_IN_HEADERS, Event, HeaderError, MAX_TOPIC_BYTES, RECORD_FRAMING_BYTES, header_bytes, is_topic_char,
    parse_headers,
};
use pgrx::PgSqlErrorCode::*;
use serde::de::IgnoredAny;

use crate::pg::{self, Scalar, Text, refuse};
use crate::settings::MAX_EVENT_BYTES;

const MAX_AGGREGATE_TYPE_BYTES: usize = MAX_TOPIC_BYTES - "outbox.event.".len();
const TIMESTAMP_BYTES: usize = "2000-01-01T00:00:00.000000Z".len();
const BIGINT_BYTES: usize = "-9223372036854775808".len();
/// PostgreSQL's parser recurses, and gets at least this deep on its smallest stack.
const SAFE_JSON_DEPTH: usize = 250;

pub fn required<'a>(name: &str, text: Option<Text<'a>>) -> Text<'a> {
    let (code, fault) = match text {
        Some(text) if !text.utf8.is_empty() => return text,
        Some(_) => (ERRCODE_INVALID_PARAMETER_VALUE, "empty"),
        None => (ERRCODE_NULL_VALUE_NOT_ALLOWED, "NULL"),
    };
    let detail = "An event needs an aggregate type, an aggregate id, an event type and an id.";
    refuse(code, format!("{name} must not be {fault}"), detail, format!("Pass a value for {name}."))
}

pub fn aggregate_id(scalar: Option<Scalar<'_>>) -> Text<'_> {
    let text = scalar.map(|scalar| match scalar {
        Scalar::Printed(text) => text,
        Scalar::Other { type_name } => refuse(
            ERRCODE_DATATYPE_MISMATCH,
            "aggregate_id must be text, a uuid or an integer",
            format!("This one is of type {type_name}."),
            "Cast it to text in the form that consumers should see as the key.",
        ),
    });
    required("aggregate_id", text)
}

pub fn payload<T>(payload: Option<T>) -> T {
    payload.unwrap_or_else(|| {
        refuse(
            ERRCODE_NULL_VALUE_NOT_ALLOWED,
            "payload must not be NULL",
            "A record with a null value deletes its key from a compacted topic.",
            "Call outbox.emit_tombstone() if that is what you want.",
        )
    })
}

pub fn json(json: Text) {
    if let Err(error) = serde_json::from_str::<IgnoredAny>(json.utf8) {
        refuse(
            ERRCODE_INVALID_TEXT_REPRESENTATION,
            "payload is not valid JSON",
            format!("The parser says: {error}."),
            "Pass JSON, or send any bytes with outbox.emit_bytes().",
        );
    }
    // What is too deep for PostgreSQL's own parser could not be restored from a dump.
    if json.stored.len() > 2 * SAFE_JSON_DEPTH
        && json.stored.iter().filter(|byte| matches!(byte, b'[' | b'{')).count() > SAFE_JSON_DEPTH
    {
        pg::parse_as_json(json);
    }
}

/// Returns the most bytes that the event's record can take in Kafka.
pub fn event(event: &Event) -> usize {
    aggregate_type(event.aggregate_type);
    let built_in = header_bytes("id".len(), event.id.len())
        + header_bytes("eventType".len(), event.event_type.len())
        + header_bytes("createdAt".len(), TIMESTAMP_BYTES)
        + event.schema_version.map_or(0, |_| header_bytes("schemaVersion".len(), BIGINT_BYTES));
    let bytes =
        RECORD_FRAMING_BYTES + event.aggregate_id.len() + event.payload.bytes().map_or(0, <[u8]>::len) + built_in;
    let Some(json) = event.headers else { return size(bytes) };
    // The JSON is what gets stored, and is measured first so that a huge one is not parsed.
    size(bytes + json.len()).max(size(bytes + headers(json)))
}

fn size(bytes: usize) -> usize {
    let limit = MAX_EVENT_BYTES.get().unsigned_abs() as usize;
    if bytes > limit {
        refuse(
            ERRCODE_PROGRAM_LIMIT_EXCEEDED,
            "event is too large",
            format!("With its key and headers it takes {bytes} bytes, and outbox.max_event_bytes is {limit}."),
            "Emit a reference to the data, or raise outbox.max_event_bytes and the topic's max.message.bytes.",
        );
    }
    bytes
}

fn aggregate_type(name: &str) {
    let detail = match name.chars().find(|&character| !is_topic_char(character)) {
        Some(character) => format!("It holds the character '{}'.", character.escape_default()),
        None if name.len() > MAX_AGGREGATE_TYPE_BYTES => format!("It has {} characters.", name.len()),
        None => return,
    };
    refuse(
        ERRCODE_INVALID_PARAMETER_VALUE,
        "aggregate_type cannot be part of a Kafka topic's name",
        detail,
        format!("Use at most {MAX_AGGREGATE_TYPE_BYTES} ASCII letters, digits, '.', '_' and '-'."),
    );
}

fn headers(json: &str) -> usize {
    let headers = parse_headers(json).unwrap_or_else(|error| {
        let hint = match error {
            HeaderError::BuiltIn(_) => format!("The relay sets {}; choose another name.", BUILT_IN_HEADERS.join(", ")),
            _ => r#"Pass a flat JSON object, such as {"tenant": "a", "attempt": 2}."#.to_owned(),
        };
        refuse(
            ERRCODE_INVALID_PARAMETER_VALUE,
            "headers are not valid",
            format!("Reading them failed: {error:.300}."),
            hint,
        )
    });
    headers.iter().map(|(name, value)| header_bytes(name.len(), value.as_deref().map_or(0, str::len))).sum()
}
