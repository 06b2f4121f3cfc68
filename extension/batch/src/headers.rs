//! An event's own headers: `emit()` checks them and the relay sends them with the same parser.

use std::borrow::Cow;
use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::Replay;

/// The headers that the relay sets, which an event may not bring itself.
pub const BUILT_IN_HEADERS: [&str; 5] = ["id", "eventType", "createdAt", "schemaVersion", "replay"];

/// A name and its value. JSON's `null` is Kafka's null header value.
pub type Header<'a> = (Cow<'a, str>, Option<Cow<'a, str>>);

#[derive(Debug, thiserror::Error)]
pub enum HeaderError {
    #[error("{0}")]
    NotAnObject(#[from] serde_json::Error),
    #[error("the header {0:?} holds an array or an object")]
    Nested(String),
    #[error("the header {0:?} is a built-in one")]
    BuiltIn(String),
    #[error("the header name {0:?} is empty or holds a NUL character")]
    BadName(String),
}

/// Reads a flat JSON object, in its order. Numbers and booleans keep their spelling.
pub fn parse_headers(json: &str) -> Result<Vec<Header<'_>>, HeaderError> {
    let Members(members) = serde_json::from_str(json)?;
    members.into_iter().map(|(Text(name), value)| header(name, value.get())).collect()
}

/// Also takes the mark of a replay, which becomes the `replay` header.
pub fn parse_stored_headers(json: &str) -> Result<Vec<Header<'_>>, HeaderError> {
    let Some(replay) = Replay::of(json) else { return parse_headers(json) };
    let Members(members) = serde_json::from_str(json)?;
    let own = members.into_iter().skip(1).map(|(Text(name), value)| header(name, value.get()));
    [Ok(("replay".into(), Some(replay.at.into())))].into_iter().chain(own).collect()
}

fn header<'a>(name: Cow<'a, str>, json: &'a str) -> Result<Header<'a>, HeaderError> {
    if name.is_empty() || name.contains('\0') {
        return Err(HeaderError::BadName(name.into_owned()));
    }
    if BUILT_IN_HEADERS.contains(&&*name) {
        return Err(HeaderError::BuiltIn(name.into_owned()));
    }
    let value = match json.as_bytes().first() {
        Some(b'{' | b'[') => return Err(HeaderError::Nested(name.into_owned())),
        Some(b'"') => Some(serde_json::from_str::<Text>(json)?.0),
        Some(b'n') => None,
        _ => Some(Cow::Borrowed(json)),
    };
    Ok((name, value))
}

/// A JSON string that is copied only when it has escapes.
#[derive(serde::Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// A list and not a map, since Kafka's headers have an order and may repeat a name.
struct Members<'a>(Vec<(Text<'a>, &'a RawValue)>);

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Members(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Members<'de> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_keep_their_order_and_spelling() {
        let json = r#"{"z": "a\"é", "n": 12345678901234567890.10, "t": true, "none": null, "z": ""}"#;
        let headers = parse_headers(json).unwrap();
        let headers: Vec<_> = headers.iter().map(|(name, value)| (&**name, value.as_deref())).collect();
        assert_eq!(
            headers,
            [
                ("z", Some("a\"é")),
                ("n", Some("12345678901234567890.10")),
                ("t", Some("true")),
                ("none", None),
                ("z", Some(""))
            ]
        );
    }

    #[test]
    fn what_kafka_cannot_carry_is_refused() {
        assert!(matches!(parse_headers("[]"), Err(HeaderError::NotAnObject(_))));
        assert!(matches!(parse_headers(r#"{"a": "\ud800"}"#), Err(HeaderError::NotAnObject(_))));
        assert!(matches!(parse_headers(r#"{"a": [1]}"#), Err(HeaderError::Nested(_))));
        assert!(matches!(parse_headers(r#"{"\u0069d": "1"}"#), Err(HeaderError::BuiltIn(_))));
        assert!(matches!(parse_headers(r#"{"a\u0000": "1"}"#), Err(HeaderError::BadName(_))));
    }
}
