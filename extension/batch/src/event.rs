/// One event, borrowed from a table row or a batch. All of its text is UTF-8.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event<'a> {
    pub id: &'a str,
    pub aggregate_type: &'a str,
    pub aggregate_id: &'a str,
    pub event_type: &'a str,
    /// Microseconds since the Unix epoch.
    pub created_at: i64,
    pub schema_version: Option<i64>,
    /// A JSON object that [`crate::parse_stored_headers`] accepts.
    pub headers: Option<&'a str>,
    pub payload: Payload<'a>,
}

/// The record's value. JSON is never parsed on its way, so it stays byte for byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Payload<'a> {
    Json(&'a [u8]),
    Bytes(&'a [u8]),
    Tombstone,
}

impl<'a> Payload<'a> {
    pub fn bytes(self) -> Option<&'a [u8]> {
        match self {
            Self::Json(bytes) | Self::Bytes(bytes) => Some(bytes),
            Self::Tombstone => None,
        }
    }
}
