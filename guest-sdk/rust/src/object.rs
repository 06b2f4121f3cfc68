use std::fmt;
use std::ops::Range;

use anyhow::{Context, Result};
use serde::de::{DeserializeOwned, MapAccess, Visitor};
use serde::{Deserializer, Serialize};
use serde_json::value::RawValue;

/// A JSON object whose values are parsed only on request. Those that are not replaced stay byte for byte, in order.
#[derive(Clone, Debug, Default)]
pub struct Object {
    /// The source, and after it whatever was set.
    text: Vec<u8>,
    members: Vec<Member>,
}

/// Where a name, with its quotes, and its value are in the text.
#[derive(Clone, Debug)]
struct Member {
    name: Range<usize>,
    value: Range<usize>,
}

impl Object {
    pub fn parse(json: &[u8]) -> Result<Self> {
        let mut parser = serde_json::Deserializer::from_str(std::str::from_utf8(json)?);
        let members = parser.deserialize_map(Members(json))?;
        parser.end()?;
        let mut text = Vec::with_capacity(json.len() + 128);
        text.extend_from_slice(json);
        Ok(Self { text, members })
    }

    /// `None` when the field is missing or null; an error when it is not a `T`. Of repeated names, the last counts.
    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let Some(member) = self.members.iter().rfind(|member| member.is_named(name, &self.text)) else {
            return Ok(None);
        };
        serde_json::from_slice(&self.text[member.value.clone()]).with_context(|| format!("cannot read {name:?}"))
    }

    /// Replaces the field where it stands, or adds it at the end.
    pub fn set(&mut self, name: &str, value: impl Serialize) -> Result<()> {
        let value = self.append(value)?;
        let mut found = false;
        for member in self.members.iter_mut().filter(|member| member.is_named(name, &self.text)) {
            member.value = value.clone();
            found = true;
        }
        if !found {
            let name = self.append(name)?;
            self.members.push(Member { name, value });
        }
        Ok(())
    }

    pub fn remove(&mut self, name: &str) {
        self.members.retain(|member| !member.is_named(name, &self.text));
    }

    fn append(&mut self, value: impl Serialize) -> Result<Range<usize>> {
        let start = self.text.len();
        serde_json::to_writer(&mut self.text, &value)?;
        Ok(start..self.text.len())
    }
}

impl Member {
    fn is_named(&self, name: &str, text: &[u8]) -> bool {
        let quoted = &text[self.name.clone()];
        let bare = &quoted[1..quoted.len() - 1];
        // An escape is longer than what it stands for.
        if bare.len() >= name.len() && bare.contains(&b'\\') {
            return serde_json::from_slice::<String>(quoted).is_ok_and(|unescaped| unescaped == name);
        }
        bare == name.as_bytes()
    }
}

impl From<Object> for Vec<u8> {
    fn from(Object { text, members }: Object) -> Self {
        let mut json = Vec::with_capacity(text.len() + 2 * members.len() + 2);
        json.push(b'{');
        for Member { name, value } in members {
            if json.len() > 1 {
                json.push(b',');
            }
            json.extend_from_slice(&text[name]);
            json.push(b':');
            json.extend_from_slice(&text[value]);
        }
        json.push(b'}');
        json
    }
}

/// Finds the members in this source.
struct Members<'a>(&'a [u8]);

impl<'a> Visitor<'a> for Members<'a> {
    type Value = Vec<Member>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<Vec<Member>, A::Error> {
        let place = |raw: &RawValue| {
            let start = raw.get().as_ptr().addr() - self.0.as_ptr().addr();
            start..start + raw.get().len()
        };
        let mut members = Vec::with_capacity(16);
        while let Some((name, value)) = map.next_entry()? {
            members.push(Member { name: place(name), value: place(value) });
        }
        Ok(members)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(object: Object) -> String {
        String::from_utf8(object.into()).unwrap()
    }

    #[test]
    fn what_is_not_set_keeps_its_bytes_and_its_place() {
        let source = r#" {"z": 123456789012345678901234567890.10, "a": [ ], "m": 1, "n": null, "e": "\u00e9"} "#;
        let mut object = Object::parse(source.as_bytes()).unwrap();
        object.set("m", "x\"y").unwrap();
        object.set("new", 2).unwrap();
        assert_eq!(object.get::<u8>("new").unwrap(), Some(2));
        assert_eq!(object.get::<u8>("n").unwrap(), None);
        assert!(object.get::<u8>("e").unwrap_err().to_string().contains("\"e\""));
        assert_eq!(
            text(object),
            r#"{"z":123456789012345678901234567890.10,"a":[ ],"m":"x\"y","n":null,"e":"\u00e9","new":2}"#
        );
    }

    #[test]
    fn a_repeated_or_escaped_name_does_not_hide_a_field() {
        let source = br#"{"ssn": 1, "s\u0073n": 2, "ssn": 3, "a\\b": 4}"#;
        let mut object = Object::parse(source).unwrap();
        assert_eq!(object.get::<u8>("ssn").unwrap(), Some(3));
        assert_eq!(object.get::<u8>(r"a\b").unwrap(), Some(4));
        assert_eq!(object.get::<u8>(r"a\\b").unwrap(), None);
        object.set("ssn", 0).unwrap();
        assert_eq!(text(object.clone()), r#"{"ssn":0,"s\u0073n":0,"ssn":0,"a\\b":4}"#);
        object.remove("ssn");
        assert_eq!(text(object), r#"{"a\\b":4}"#);
    }

    #[test]
    fn other_json_is_refused() {
        for source in [&b"[]"[..], b"{} {}", b"{\"a\": }", b"", b"{\"a\": \"\xff\"}"] {
            assert!(Object::parse(source).is_err());
        }
    }

    #[test]
    fn a_value_keeps_big_numbers_and_key_order() {
        let source = r#"{"z":123456789012345678901234567890.10,"a":{"y":[],"b":null}}"#;
        assert_eq!(serde_json::from_str::<crate::Value>(source).unwrap().to_string(), source);
    }
}
