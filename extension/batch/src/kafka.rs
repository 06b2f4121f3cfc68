//! Kafka's limits, which `emit()` checks early and the relay checks again after modules.

/// Kafka's limit on a topic's name.
pub const MAX_TOPIC_BYTES: usize = 249;

/// Whether Kafka allows this character in a topic's name.
pub fn is_topic_char(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '.' | '_' | '-')
}

/// The topics that hold cursors, which no event may go to.
pub const STATE_PREFIX: &str = "outbox.state.";

/// Why no event can go to a topic of this name.
pub fn illegal_topic(name: &str) -> Option<&'static str> {
    if matches!(name, "" | "." | "..") || name.len() > MAX_TOPIC_BYTES || !name.chars().all(is_topic_char) {
        Some("a name has 1 to 249 ASCII letters, digits, '.', '_' and '-'")
    } else {
        (name.starts_with(STATE_PREFIX) || name.starts_with("__"))
            .then_some("such names are Kafka's and the relay's own")
    }
}

/// The most that Kafka's batch header and a record's own lengths and offsets take.
pub const RECORD_FRAMING_BYTES: usize = 128;

/// The most that a header takes, given the lengths of its name and value.
pub fn header_bytes(name: usize, value: usize) -> usize {
    name + value + 10
}
