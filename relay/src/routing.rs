//! Turns an event into its record, before any module sees it.

use std::borrow::Cow;
use std::str::FromStr;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Result, bail, ensure};
use outbox_batch::{Event, is_topic_char, parse_stored_headers};

use crate::record::{Record, RecordHeader};

#[derive(Clone, Debug, clap::Args)]
pub struct Routing {
    /// The topic of an event; may hold {aggregate_type} and {event_type}
    #[arg(long, value_name = "TEMPLATE", default_value = "outbox.event.{aggregate_type}")]
    pub topic: TopicTemplate,
}

impl Routing {
    pub fn record<'a>(&self, event: &Event<'a>) -> Result<Record<'a>> {
        let created_at = UNIX_EPOCH + Duration::from_micros(event.created_at.try_into()?);
        let mut headers = Vec::with_capacity(4);
        headers.push(header("id", event.id));
        headers.push(header("eventType", event.event_type));
        headers.push(header("createdAt", humantime::format_rfc3339_micros(created_at).to_string()));
        headers.extend(event.schema_version.map(|version| header("schemaVersion", version.to_string())));
        if let Some(json) = event.headers {
            headers.extend(parse_stored_headers(json)?.into_iter().map(|(name, value)| (name, value.map(into_bytes))));
        }
        Ok(Record {
            topic: self.topic.render(event).into(),
            partition: None,
            key: Some(event.aggregate_id.as_bytes().into()),
            value: event.payload.bytes().map(Cow::Borrowed),
            headers,
        })
    }
}

fn header<'a>(name: &'a str, value: impl Into<Cow<'a, str>>) -> RecordHeader<'a> {
    (name.into(), Some(into_bytes(value.into())))
}

fn into_bytes(text: Cow<'_, str>) -> Cow<'_, [u8]> {
    match text {
        Cow::Borrowed(text) => text.as_bytes().into(),
        Cow::Owned(text) => text.into_bytes().into(),
    }
}

#[derive(Clone, Debug)]
pub struct TopicTemplate(Vec<Part>);

#[derive(Clone, Debug)]
enum Part {
    Literal(String),
    AggregateType,
    EventType,
}

impl TopicTemplate {
    /// The topic if every placeholder stood for this text.
    pub fn example(&self, text: &str) -> String {
        self.0.iter().map(|part| if let Part::Literal(literal) = part { literal } else { text }).collect()
    }

    fn render(&self, event: &Event) -> String {
        let mut topic = String::with_capacity(64);
        topic.extend(self.0.iter().map(|part| match part {
            Part::Literal(text) => text,
            Part::AggregateType => event.aggregate_type,
            Part::EventType => event.event_type,
        }));
        topic
    }
}

impl FromStr for TopicTemplate {
    type Err = anyhow::Error;

    fn from_str(mut rest: &str) -> Result<Self> {
        ensure!(!rest.is_empty(), "the template is empty");
        let mut parts = Vec::new();
        while !rest.is_empty() {
            if let Some((name, after)) = rest.strip_prefix('{').and_then(|inner| inner.split_once('}')) {
                parts.push(match name {
                    "aggregate_type" => Part::AggregateType,
                    "event_type" => Part::EventType,
                    _ => bail!("{{{name}}} is not known; use {{aggregate_type}} or {{event_type}}"),
                });
                rest = after;
            } else {
                let (literal, after) = rest.split_at(rest.find(|c| !is_topic_char(c)).unwrap_or(rest.len()));
                ensure!(!literal.is_empty(), "at {rest:?}: a topic has only ASCII letters, digits, '.', '_' and '-'");
                parts.push(Part::Literal(literal.to_owned()));
                rest = after;
            }
        }
        Ok(Self(parts))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_template_names_its_fault() {
        let error = |template: &str| template.parse::<TopicTemplate>().unwrap_err().to_string();
        assert!(error("a.{type}").contains("{type} is not known"));
        assert!(error("a b").contains("at \" b\""));
        assert!(error("a.{aggregate_type").contains("at \"{aggregate_type\""));
    }
}
