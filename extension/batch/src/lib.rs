//! What the extension and the relay must agree on: events, their headers and the batch format.

mod event;
mod format;
mod headers;
mod kafka;
mod replay;

pub use event::{Event, Payload};
pub use format::{Entries, FORMAT_VERSION, FormatError, MAX_BATCH_BYTES};
pub use headers::{BUILT_IN_HEADERS, Header, HeaderError, parse_headers, parse_stored_headers};
pub use kafka::{MAX_TOPIC_BYTES, RECORD_FRAMING_BYTES, STATE_PREFIX, header_bytes, illegal_topic, is_topic_char};
pub use replay::Replay;

/// The version of the SQL calls that a relay makes. A relay refuses an extension with another.
pub const PROTOCOL_VERSION: i32 = 1;
