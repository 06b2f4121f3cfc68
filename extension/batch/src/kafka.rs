//! Kafka's limits, which `emit()` checks early and the relay checks again after modules.

/// Kafka's limit on a topic's name.
pub const MAX_TOPIC_BYTES: usize = 249;

/// Whether Kafka allows this character in a topic's name.
pub fn is_topic_char(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '.' | '_' | '-')
}

/// The most that Kafka's batch header and a record's own lengths and offsets take.
pub const RECORD_FRAMING_BYTES: usize = 128;

/// The most that a header takes, given the lengths of its name and value.
pub fn header_bytes(name: usize, value: usize) -> usize {
    name + value + 10
}
