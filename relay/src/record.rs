//! What an event looks like on the wire.

use std::borrow::Cow;

/// A header's name and value. Kafka allows a null value.
pub type RecordHeader<'a> = (Cow<'a, str>, Option<Cow<'a, [u8]>>);

/// A Kafka record that borrows from its batch whatever no module changed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record<'a> {
    pub topic: Cow<'a, str>,
    /// `None` leaves the choice to the key's hash.
    pub partition: Option<i32>,
    /// Milliseconds since 1970. `None` is the time of producing.
    pub timestamp: Option<i64>,
    pub key: Option<Cow<'a, [u8]>>,
    pub value: Option<Cow<'a, [u8]>>,
    pub headers: Vec<RecordHeader<'a>>,
}

impl Record<'_> {
    /// An upper bound on the size of a Kafka batch that holds this record alone.
    pub fn wire_bytes(&self) -> usize {
        let length = |bytes: &Option<Cow<[u8]>>| bytes.as_deref().map_or(0, <[u8]>::len);
        let headers = self.headers.iter().map(|(name, value)| outbox_batch::header_bytes(name.len(), length(value)));
        outbox_batch::RECORD_FRAMING_BYTES + length(&self.key) + length(&self.value) + headers.sum::<usize>()
    }
}
