//! How a replay marks its copies.
//!
//! A copy's headers begin with `"replay":{"at":"<RFC 3339>","topic":<name or null>}`. `emit()` refuses both that name
//! and an object as a value, so nobody can forge one, and the mark travels wherever headers do.

const PREFIX: &str = r#"{"replay":"#;

#[derive(Debug, PartialEq, Eq, serde::Deserialize)]
pub struct Replay<'a> {
    /// The value of the `replay` header.
    pub at: &'a str,
    /// Where the records go, whatever the routing and the modules say.
    pub topic: Option<&'a str>,
}

impl<'a> Replay<'a> {
    /// The mark in an event's stored headers.
    pub fn of(headers: &'a str) -> Option<Self> {
        serde_json::Deserializer::from_str(headers.strip_prefix(PREFIX)?).into_iter().next()?.ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{parse_headers, parse_stored_headers};

    #[test]
    fn a_mark_is_read_from_storage_and_refused_from_users() {
        let marked = r#"{"replay":{"at":"then","topic":"other"}, "a": 1}"#;
        assert_eq!(Replay::of(marked), Some(Replay { at: "then", topic: Some("other") }));
        let expected = [("replay".into(), Some("then".into())), ("a".into(), Some("1".into()))];
        assert_eq!(parse_stored_headers(marked).unwrap(), expected);
        assert!(parse_headers(marked).is_err());
        assert_eq!(Replay::of(r#"{"a": "replay"}"#), None);
    }
}
