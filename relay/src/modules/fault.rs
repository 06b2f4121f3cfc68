//! The ways in which a call of a module goes wrong.

use crate::terminal::printable;

/// The most characters of a module's text that reach a log line or a dead letter.
const MAX_TEXT_CHARS: usize = 2000;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Fault {
    /// The module refused the event, so another try would end the same way.
    #[error("rejected: {0}")]
    Rejected(String),
    /// The event may be to blame. Another try, on a fresh instance, will tell.
    #[error("{0}")]
    Crashed(String),
    /// The event is not to blame, and waits.
    #[error("{0}")]
    Unavailable(String),
}

/// Makes a module's text short, and safe for a terminal and a text column.
pub fn bounded(text: &str) -> String {
    match text.char_indices().nth(MAX_TEXT_CHARS) {
        Some((end, _)) => printable(&text[..end]) + "…",
        None => printable(text),
    }
}
