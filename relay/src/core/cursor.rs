//! What the state topic stores.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

const VERSION: u32 = 1;

/// How far delivery has come. It is stored as JSON, with a `version`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    /// Every event up to here is in Kafka or among the dead letters.
    pub position: i64,
    /// The batch that holds that position. Only the database that made the batch knows its id.
    pub batch: Option<Uuid>,
    /// The last position that went to the dead letters. A database that was rewound to before that lacks them.
    pub parked: i64,
    /// The last round of retries that committed.
    pub round: Option<Uuid>,
    /// The PostgreSQL server and the relay process that wrote this.
    pub server: String,
    pub relay: Uuid,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    content: T,
}

impl Cursor {
    pub fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(&Versioned { version: VERSION, content: self }).expect("a cursor has only plain fields")
    }

    pub fn from_json(json: &[u8]) -> Result<Self> {
        const DAMAGED: &str = "the state topic's last record is not a cursor";
        let Versioned { version, content } =
            serde_json::from_slice::<Versioned<serde_json::Value>>(json).context(DAMAGED)?;
        ensure!(version == VERSION, "the cursor has format version {version}, and this relay reads version {VERSION}");
        serde_json::from_value(content).context(DAMAGED)
    }

    /// Goes on from where the database says, given the cursor that Kafka has.
    pub fn resume(&mut self, stored: Option<&Self>, position: i64, batch: Option<Uuid>) {
        (self.position, self.batch) = (position, batch);
        (self.parked, self.round) = stored.map_or((0, None), |stored| (stored.parked.min(position), stored.round));
    }

    /// Whether Kafka's cursor is of a history that was rewound, and so must be replaced before anything is parked.
    /// A later dead letter would make the database trust it again, and skip the letters that only that history had.
    pub fn must_replace(&self, stored: Option<&Self>) -> bool {
        stored.is_some_and(|stored| stored.position > self.position)
    }

    /// Whether this may come from a live relay of another copy of the database.
    pub fn is_foreign_to(&self, own: &Self) -> bool {
        self.server != own.server && self.relay != own.relay
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn survives_json_and_no_prefix_reads_as_one(position: i64, batch: Option<u128>, round: Option<u128>, server: String, cut: prop::sample::Index) {
            let cursor = Cursor { position, parked: position / 2, batch: batch.map(Uuid::from_u128), round: round.map(Uuid::from_u128), server, relay: Uuid::nil() };
            let json = cursor.to_json();
            prop_assert_eq!(Cursor::from_json(&json).unwrap(), cursor);
            prop_assert!(Cursor::from_json(&json[..cut.index(json.len())]).is_err());
        }
    }

    #[test]
    fn a_later_format_is_named() {
        let error = Cursor::from_json(br#"{"version": 2, "other": true}"#).unwrap_err();
        assert!(error.to_string().contains("format version 2"));
    }
}
