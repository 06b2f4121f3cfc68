//! Tells which event a record stands for, under any routing options.

use anyhow::{Context, Result};
use outbox_batch::{Event, Payload};
use uuid::Uuid;

use crate::record::Record;
use crate::routing::Routing;

/// Where records carry their event's id, and a replay's mark.
pub struct Identity {
    id: Carrier,
    replay: Option<Carrier>,
}

enum Carrier {
    Header(String),
    Key,
}

impl Identity {
    /// Routes samples that differ in one thing, and sees where that shows.
    pub fn under(routing: &Routing) -> Result<Self> {
        // Digits suit every form of a template.
        let sample = |id, headers| {
            let (aggregate_type, aggregate_id, event_type) = ("10", "10", "10");
            let (created_at, schema_version, payload) = (0, None, Payload::Tombstone);
            let event =
                Event { id, aggregate_type, aggregate_id, event_type, created_at, schema_version, headers, payload };
            routing.record(&event)
        };
        let (plain, copy) = (sample("10", None)?, sample("10", Some(r#"{"replay":{"at":"10","topic":null}}"#))?);
        let id = Carrier::of_difference(&sample("11", None)?, &plain)
            .context("under these options no record carries its event's id, so there is nothing to compare by")?;
        Ok(Self { id, replay: Carrier::of_difference(&copy, &plain) })
    }

    pub fn id(&self, record: &Record) -> Option<Uuid> {
        self.id.read(record).map(hash)
    }

    pub fn marks_copies(&self) -> bool {
        self.replay.is_some()
    }

    pub fn is_copy(&self, record: &Record) -> bool {
        self.replay.as_ref().is_some_and(|carrier| carrier.read(record).is_some())
    }
}

impl Carrier {
    fn of_difference(record: &Record, other: &Record) -> Option<Self> {
        let header = record.headers.iter().find(|header| !other.headers.contains(header));
        header.map(|(name, _)| Self::Header(name.to_string())).or((record.key != other.key).then_some(Self::Key))
    }

    fn read<'a>(&self, record: &'a Record) -> Option<&'a [u8]> {
        match self {
            Self::Header(wanted) => record.headers.iter().find(|(name, _)| name == wanted)?.1.as_deref(),
            Self::Key => record.key.as_deref(),
        }
    }
}

/// A record's topic and key.
pub fn place(record: &Record) -> Uuid {
    Uuid::new_v5(&hash(record.topic.as_bytes()), record.key.as_deref().unwrap_or_default())
}

/// An id in Kafka may be any bytes, of any length.
fn hash(bytes: &[u8]) -> Uuid {
    Uuid::new_v5(&Uuid::nil(), bytes)
}
