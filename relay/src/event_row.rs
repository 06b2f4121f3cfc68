//! An event as a row of `outbox.events` or of the dead letters.

use std::time::{SystemTime, UNIX_EPOCH};

use outbox_batch::{Event, Payload};
use tokio_postgres::Row;

/// What to select for [`event_of`].
pub const EVENT_COLUMNS: &str = "id, aggregate_type, aggregate_id, event_type, payload::text, payload_bytes, headers::text, schema_version, created_at";

pub fn event_of(row: &Row) -> Event<'_> {
    let json = row.get::<_, Option<&str>>("payload").map(|json| Payload::Json(json.as_bytes()));
    let since_epoch = row.get::<_, SystemTime>("created_at").duration_since(UNIX_EPOCH).unwrap_or_default();
    Event {
        id: row.get("id"),
        aggregate_type: row.get("aggregate_type"),
        aggregate_id: row.get("aggregate_id"),
        event_type: row.get("event_type"),
        created_at: since_epoch.as_micros() as i64,
        schema_version: row.get("schema_version"),
        headers: row.get("headers"),
        payload: json.or(row.get::<_, Option<_>>("payload_bytes").map(Payload::Bytes)).unwrap_or(Payload::Tombstone),
    }
}
