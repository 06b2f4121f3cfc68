//! The stored form of a batch. Numbers are little-endian.
//!
//! ```text
//! batch = version:u8 length:u32 lz4-block(entry*)
//! entry = 0                                        an erased event, which keeps its position
//!       | flags:u8 created_at:i64 id aggregate_type aggregate_id event_type
//!         [schema_version:i64] [headers] [payload] as the flags say
//! text  = length:u8 bytes | 255 length:u32 bytes
//! ```

use crate::{Event, Payload};

pub const FORMAT_VERSION: u8 = 1;

/// No batch unpacks to more, so a damaged length cannot exhaust memory.
pub const MAX_BATCH_BYTES: usize = 256 << 20;

const ERASED: u8 = 0;
const JSON: u8 = 1;
const BYTES: u8 = 2;
const TOMBSTONE: u8 = 3;
const KIND_MASK: u8 = 3;
const HAS_SCHEMA_VERSION: u8 = 4;
const HAS_HEADERS: u8 = 8;
const LONG_TEXT: u8 = 255;

#[derive(Debug, thiserror::Error, PartialEq, Eq)]
pub enum FormatError {
    #[error("the batch has format version {0}, and this release reads version {FORMAT_VERSION}")]
    Version(u8),
    #[error("the batch is damaged: {0}")]
    Damaged(&'static str),
}

const TRUNCATED: FormatError = FormatError::Damaged("it ends too early");

/// The uncompressed entries of a batch. Two lists of entries join by concatenation.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Entries(pub Vec<u8>);

impl Entries {
    pub fn push(&mut self, event: &Event) {
        let kind = match event.payload {
            Payload::Json(_) => JSON,
            Payload::Bytes(_) => BYTES,
            Payload::Tombstone => TOMBSTONE,
        };
        self.0.push(
            kind | event.schema_version.map_or(0, |_| HAS_SCHEMA_VERSION) | event.headers.map_or(0, |_| HAS_HEADERS),
        );
        self.0.extend(event.created_at.to_le_bytes());
        for text in [event.id, event.aggregate_type, event.aggregate_id, event.event_type] {
            self.push_bytes(text.as_bytes());
        }
        if let Some(version) = event.schema_version {
            self.0.extend(version.to_le_bytes());
        }
        if let Some(headers) = event.headers {
            self.push_bytes(headers.as_bytes());
        }
        if let Some(payload) = event.payload.bytes() {
            self.push_bytes(payload);
        }
    }

    pub fn push_erased(&mut self) {
        self.0.push(ERASED);
    }

    fn push_bytes(&mut self, bytes: &[u8]) {
        match u8::try_from(bytes.len()) {
            Ok(length) if length != LONG_TEXT => self.0.push(length),
            _ => {
                self.0.push(LONG_TEXT);
                self.0.extend(length_bytes(bytes));
            }
        }
        self.0.extend_from_slice(bytes);
    }

    /// Every entry in order; `None` is an erased event.
    pub fn events(&self) -> Result<Vec<Option<Event<'_>>>, FormatError> {
        let mut reader = Reader(&self.0);
        let mut events = Vec::new();
        while !reader.0.is_empty() {
            events.push(reader.entry()?);
        }
        Ok(events)
    }

    pub fn pack(&self) -> Vec<u8> {
        [&[FORMAT_VERSION], &length_bytes(&self.0)[..], &lz4_flex::compress(&self.0)].concat()
    }

    pub fn unpack(batch: &[u8]) -> Result<Self, FormatError> {
        let mut reader = Reader(batch);
        let [version] = reader.array()?;
        if version != FORMAT_VERSION {
            return Err(FormatError::Version(version));
        }
        let length = u32::from_le_bytes(reader.array()?) as usize;
        if length > MAX_BATCH_BYTES {
            return Err(FormatError::Damaged("its length is over the limit"));
        }
        match lz4_flex::decompress(reader.0, length) {
            Ok(entries) if entries.len() == length => Ok(Self(entries)),
            _ => Err(FormatError::Damaged("it does not decompress to its length")),
        }
    }
}

fn length_bytes(bytes: &[u8]) -> [u8; 4] {
    u32::try_from(bytes.len()).expect("PostgreSQL has no value over 1 GB").to_le_bytes()
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn entry(&mut self) -> Result<Option<Event<'a>>, FormatError> {
        let [flags] = self.array()?;
        if flags == ERASED {
            return Ok(None);
        }
        if flags & !(KIND_MASK | HAS_SCHEMA_VERSION | HAS_HEADERS) != 0 || flags & KIND_MASK == ERASED {
            return Err(FormatError::Damaged("an entry has unknown flags"));
        }
        Ok(Some(Event {
            created_at: self.integer()?,
            id: self.text()?,
            aggregate_type: self.text()?,
            aggregate_id: self.text()?,
            event_type: self.text()?,
            schema_version: (flags & HAS_SCHEMA_VERSION != 0).then(|| self.integer()).transpose()?,
            headers: (flags & HAS_HEADERS != 0).then(|| self.text()).transpose()?,
            payload: match flags & KIND_MASK {
                JSON => Payload::Json(self.bytes()?),
                BYTES => Payload::Bytes(self.bytes()?),
                _ => Payload::Tombstone,
            },
        }))
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], FormatError> {
        let (array, rest) = self.0.split_first_chunk().ok_or(TRUNCATED)?;
        self.0 = rest;
        Ok(*array)
    }

    fn integer(&mut self) -> Result<i64, FormatError> {
        self.array().map(i64::from_le_bytes)
    }

    fn bytes(&mut self) -> Result<&'a [u8], FormatError> {
        let length = match self.array()? {
            [LONG_TEXT] => u32::from_le_bytes(self.array()?) as usize,
            [length] => length.into(),
        };
        self.0.split_off(..length).ok_or(TRUNCATED)
    }

    fn text(&mut self) -> Result<&'a str, FormatError> {
        str::from_utf8(self.bytes()?).map_err(|_| FormatError::Damaged("a text is not UTF-8"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn events_survive_packing(
            texts in vec(".{0,300}", 5),
            bytes in vec(any::<u8>(), 0..600),
            created_at: i64,
            schema_version: Option<i64>,
            has_headers: bool,
        ) {
            let mut entries = Entries::default();
            let mut expected = Vec::new();
            for payload in [Payload::Json(&bytes), Payload::Tombstone, Payload::Bytes(&bytes)] {
                let event = Event {
                    id: &texts[0],
                    aggregate_type: &texts[1],
                    aggregate_id: &texts[2],
                    event_type: &texts[3],
                    headers: has_headers.then_some(&texts[4]),
                    created_at,
                    schema_version,
                    payload,
                };
                entries.push(&event);
                entries.push_erased();
                expected.extend([Some(event), None]);
            }
            let packed = entries.pack();
            let unpacked = Entries::unpack(&packed).unwrap();
            prop_assert_eq!(unpacked.events().unwrap(), expected);
            prop_assert!(Entries::unpack(&packed[..packed.len() - 1]).is_err());
        }
    }

    #[test]
    fn another_version_and_an_absurd_length_are_named() {
        assert_eq!(Entries::unpack(&[9, 0, 0, 0, 0]), Err(FormatError::Version(9)));
        let huge = Entries::unpack(&[FORMAT_VERSION, 255, 255, 255, 255, 0]);
        assert_eq!(huge, Err(FormatError::Damaged("its length is over the limit")));
    }
}
