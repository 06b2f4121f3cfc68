//! Events to try a module on.

use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use outbox_batch::{Entries, Event, Payload, parse_headers};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use tokio_postgres::types::ToSql;
use uuid::Uuid;

use crate::database::Database;
use crate::event_row::{EVENT_COLUMNS, event_of};
use crate::text_file::read_text;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an event as a JSON object")]
struct Sample<'a> {
    id: Option<String>,
    aggregate_type: String,
    #[serde(borrow)]
    aggregate_id: &'a RawValue,
    event_type: String,
    #[serde(borrow, default, deserialize_with = "even_if_null")]
    payload: Option<&'a RawValue>,
    payload_base64: Option<String>,
    #[serde(borrow)]
    headers: Option<&'a RawValue>,
    schema_version: Option<i64>,
    created_at: Option<String>,
}

fn even_if_null<'a, D: Deserializer<'a>>(deserializer: D) -> Result<Option<&'a RawValue>, D::Error> {
    Deserialize::deserialize(deserializer).map(Some)
}

/// Reads a JSON array of events, or events one after another as in JSON Lines.
pub fn from_file(path: &Path) -> Result<Entries> {
    parse(&read_text(path)?).with_context(|| format!("cannot read the events in {}", path.display()))
}

fn parse(text: &str) -> Result<Entries> {
    let samples: Vec<Sample> = if text.trim_start().starts_with('[') {
        serde_json::from_str(text)?
    } else {
        serde_json::Deserializer::from_str(text).into_iter().collect::<Result<_, _>>()?
    };
    ensure!(!samples.is_empty(), "there are none");
    let mut entries = Entries::default();
    for (number, sample) in (1..).zip(samples) {
        sample.push_to(&mut entries).with_context(|| format!("event {number}"))?;
    }
    Ok(entries)
}

impl Sample<'_> {
    fn push_to(self, entries: &mut Entries) -> Result<()> {
        let aggregate_id = match self.aggregate_id.get() {
            integer if integer.parse::<i128>().is_ok() => integer.to_owned(),
            text => serde_json::from_str(text).ok().context("aggregate_id must be a string or an integer")?,
        };
        let bytes = self.payload_base64.map(|text| BASE64_STANDARD.decode(text)).transpose();
        let bytes = bytes.context("payload_base64 is not Base64")?;
        let payload = match (self.payload.map(RawValue::get), &bytes) {
            (Some("null"), None) => Payload::Tombstone,
            (Some(json), None) => Payload::Json(json.as_bytes()),
            (None, Some(bytes)) => Payload::Bytes(bytes),
            _ => bail!("it needs either payload (null for a tombstone) or payload_base64"),
        };
        let headers = self.headers.map(RawValue::get);
        headers.map(parse_headers).transpose().context("bad headers")?;
        let created_at = self.created_at.as_deref().map_or(Ok(SystemTime::now()), humantime::parse_rfc3339_weak);
        let created_at = created_at.context("created_at must be in UTC, as in 2030-01-31T12:00:00Z")?;
        entries.push(&Event {
            id: &self.id.unwrap_or_else(|| Uuid::now_v7().to_string()),
            aggregate_type: &self.aggregate_type,
            aggregate_id: &aggregate_id,
            event_type: &self.event_type,
            created_at: created_at.duration_since(UNIX_EPOCH)?.as_micros().try_into()?,
            schema_version: self.schema_version,
            headers,
            payload,
        });
        Ok(())
    }
}

pub async fn recent(database: &Database, count: i64) -> Result<Entries> {
    // The table has no index, so this reads one segment after another, from the newest, until it has enough.
    let source = r"(
        SELECT newest.*
        FROM (SELECT substring(relid::text FROM '\d+$')::bigint AS number
              FROM pg_partition_tree('outbox.events') WHERE isleaf ORDER BY number DESC) segments,
        LATERAL (SELECT * FROM outbox.events WHERE segment = number ORDER BY created_at DESC, ordinal DESC LIMIT $1) newest
        LIMIT $1
    ) recent ORDER BY created_at, ordinal";
    from_rows(database, source, &count).await?.context("outbox.events is empty")
}

pub async fn dead_letter(database: &Database, id: &str) -> Result<Entries> {
    let entries = from_rows(database, "outbox.dead_letters WHERE id = $1", &id).await?;
    entries.with_context(|| format!("no dead letter has the id {id:?}"))
}

async fn from_rows(database: &Database, source: &str, parameter: &(dyn ToSql + Sync)) -> Result<Option<Entries>> {
    let query = format!("SELECT {EVENT_COLUMNS} FROM {source}");
    let rows =
        database.connect().await.context("these events need --database-url")?.query(&query, &[parameter]).await?;
    let mut entries = Entries::default();
    rows.iter().for_each(|row| entries.push(&event_of(row)));
    Ok((!rows.is_empty()).then_some(entries))
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIELDS: &str = r#""id": "e", "aggregate_type": "A", "event_type": "T", "created_at": "1970-01-01T00:00:01Z""#;

    fn sample(rest: &str) -> String {
        format!("{{{FIELDS}, {rest}}}")
    }

    #[test]
    fn lines_and_an_array_give_the_same_events_with_their_bytes() {
        let samples = [
            sample(r#""aggregate_id": 18446744073709551616, "payload": {"n":  1.10}"#),
            sample(r#""aggregate_id": "x", "payload": null"#),
            sample(r#""aggregate_id": "x", "payload_base64": "AP8=""#),
        ];
        let entries = parse(&samples.join("\r\n\r\n")).unwrap();
        assert_eq!(entries, parse(&format!("\n[{}]", samples.join(","))).unwrap());
        let events: Vec<_> = entries.events().unwrap().into_iter().flatten().collect();
        assert_eq!((events[0].aggregate_id, events[0].created_at), ("18446744073709551616", 1_000_000));
        let payloads: Vec<_> = events.iter().map(|event| event.payload).collect();
        assert_eq!(payloads, [Payload::Json(br#"{"n":  1.10}"#), Payload::Tombstone, Payload::Bytes(&[0, 255])]);
    }

    #[test]
    fn a_bad_sample_is_named() {
        for (rest, cause) in [
            (r#""aggregate_id": 1"#, "event 1: it needs either payload"),
            (r#""aggregate_id": 1, "paylod": 1"#, "unknown field `paylod`"),
            (r#""aggregate_id": 1.5, "payload": 1"#, "a string or an integer"),
            (r#""aggregate_id": 1, "payload": 1, "headers": {"id": 1}"#, "built-in"),
        ] {
            let error = format!("{:#}", parse(&sample(rest)).unwrap_err());
            assert!(error.contains(cause), "{error}");
        }
    }
}
