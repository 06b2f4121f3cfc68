//! Text with placeholders for the fields of an event, such as `{aggregate_type:lower}`.

use std::borrow::Cow;
use std::fmt::Write;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use outbox_batch::Event;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Template(pub Vec<Part>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    Literal(String),
    Placeholder(Field, Form),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    Id,
    AggregateType,
    AggregateId,
    EventType,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Plain,
    Lower,
    Json,
    /// The bytes that the field spells in hexadecimal. It is the whole of its template.
    Unhex,
}

impl Field {
    pub fn of<'a>(self, event: &Event<'a>) -> &'a str {
        match self {
            Self::Id => event.id,
            Self::AggregateType => event.aggregate_type,
            Self::AggregateId => event.aggregate_id,
            Self::EventType => event.event_type,
        }
    }
}

impl Template {
    pub fn fields(&self) -> impl Iterator<Item = (Field, Form)> {
        self.0.iter().filter_map(|part| match part {
            Part::Literal(_) => None,
            Part::Placeholder(field, form) => Some((*field, *form)),
        })
    }

    pub fn text(&self, event: &Event) -> String {
        let mut text = String::with_capacity(64);
        for part in &self.0 {
            match part {
                Part::Literal(literal) => text.push_str(literal),
                Part::Placeholder(field, Form::Plain | Form::Unhex) => text.push_str(field.of(event)),
                Part::Placeholder(field, Form::Lower) => text.push_str(&field.of(event).to_lowercase()),
                Part::Placeholder(field, Form::Json) => push_json(field.of(event), &mut text),
            }
        }
        text
    }

    pub fn bytes<'a>(&self, event: &Event<'a>) -> Result<Cow<'a, [u8]>> {
        Ok(match self.0[..] {
            [Part::Placeholder(field, Form::Plain)] => field.of(event).as_bytes().into(),
            [Part::Placeholder(field, Form::Unhex)] => {
                hex::decode(field.of(event)).context("a field with :unhex is not hexadecimal")?.into()
            }
            _ => self.text(event).into_bytes().into(),
        })
    }
}

/// Escapes exactly as Kafka Connect's JSON converter does, since a key's bytes decide its partition.
fn push_json(value: &str, json: &mut String) {
    json.push('"');
    for character in value.chars() {
        match character {
            '"' | '\\' => json.extend(['\\', character]),
            '\u{8}' => json.push_str("\\b"),
            '\t' => json.push_str("\\t"),
            '\n' => json.push_str("\\n"),
            '\u{c}' => json.push_str("\\f"),
            '\r' => json.push_str("\\r"),
            ' '..='\u{ffff}' => json.push(character),
            _ => character.encode_utf16(&mut [0; 2]).iter().for_each(|unit| _ = write!(json, "\\u{unit:04X}")),
        }
    }
    json.push('"');
}

impl FromStr for Template {
    type Err = anyhow::Error;

    /// Braces around anything but a word are literal, so a template may be JSON.
    fn from_str(mut rest: &str) -> Result<Self> {
        ensure!(!rest.is_empty(), "the template is empty");
        let is_word = |name: &str| name.chars().all(|c| c.is_alphanumeric() || "_-.:| ".contains(c));
        let mut parts = Vec::new();
        while let Some(character) = rest.chars().next() {
            let braced = rest.strip_prefix('{').and_then(|inner| inner.split_once('}'));
            if let Some((name, after)) = braced.filter(|(name, _)| is_word(name)) {
                parts.push(placeholder(name)?);
                rest = after;
            } else {
                match parts.last_mut() {
                    Some(Part::Literal(literal)) => literal.push(character),
                    _ => parts.push(Part::Literal(character.into())),
                }
                rest = &rest[character.len_utf8()..];
            }
        }
        let template = Self(parts);
        let has_bytes = template.fields().any(|(_, form)| form == Form::Unhex);
        ensure!(!has_bytes || template.0.len() == 1, "a placeholder with :unhex must be the whole template");
        Ok(template)
    }
}

fn placeholder(name: &str) -> Result<Part> {
    let (field, form) = name.split_once(':').map_or((name, None), |(field, form)| (field, Some(form)));
    let field = match field {
        "id" => Field::Id,
        "aggregate_type" => Field::AggregateType,
        "aggregate_id" => Field::AggregateId,
        "event_type" => Field::EventType,
        _ => bail!("{{{name}}} is not known; the fields are aggregate_type, event_type, aggregate_id and id"),
    };
    let form = match form {
        None => Form::Plain,
        Some("lower") => Form::Lower,
        Some("json") => Form::Json,
        Some("unhex") => Form::Unhex,
        Some(form) => bail!("the form :{form} is not known; the forms are :lower, :json and :unhex"),
    };
    Ok(Part::Placeholder(field, form))
}
