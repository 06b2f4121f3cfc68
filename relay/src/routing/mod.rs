//! Turns an event into its record. Modules work between [`Routing::draft`] and [`Routing::finish`].

mod headers;
mod template;
mod topics;

use std::borrow::Cow;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Result, ensure};
use outbox_batch::{Event, parse_stored_headers};

use self::headers::HeaderRules;
use self::template::Template;
use self::topics::TopicRules;
use crate::record::{Record, RecordHeader};

#[derive(Clone, Debug, clap::Args)]
pub struct Routing {
    #[command(flatten)]
    pub topics: TopicRules,
    /// The key of a record; {id} spreads an aggregate's events over partitions, which gives up their order
    #[arg(long, value_name = "TEMPLATE", default_value = "{aggregate_id}")]
    key: Template,
    #[command(flatten)]
    headers: HeaderRules,
}

impl Routing {
    /// Refuses options that contradict each other.
    pub fn check(&self) -> Result<()> {
        ensure!(
            self.key.fields().next().is_some(),
            "--key gives every record the same key; use {{aggregate_id}} or {{id}}"
        );
        self.topics.check()?;
        self.headers.check()
    }

    pub fn sets_timestamps(&self) -> bool {
        self.headers.timestamp_header.is_some()
    }

    /// The record of an event that no module sees.
    pub fn record<'a>(&self, event: &Event<'a>) -> Result<Record<'a>> {
        let mut record = self.draft(event)?;
        self.finish(&mut record)?;
        Ok(record)
    }

    /// Headers still have their built-in names, so that a module works under any options.
    pub fn draft<'a>(&self, event: &Event<'a>) -> Result<Record<'a>> {
        let created_at = UNIX_EPOCH + Duration::from_micros(event.created_at.try_into()?);
        let mut headers = Vec::with_capacity(4);
        headers.push(header("id", event.id));
        headers.push(header("eventType", event.event_type));
        headers.push(header("createdAt", humantime::format_rfc3339_micros(created_at).to_string()));
        headers.extend(event.schema_version.map(|version| header("schemaVersion", version.to_string())));
        if let Some(json) = event.headers {
            headers.extend(parse_stored_headers(json)?.into_iter().map(|(name, value)| (name, value.map(into_bytes))));
        }
        self.headers.add(event, &mut headers)?;
        Ok(Record {
            topic: self.topics.of(event),
            partition: None,
            timestamp: None,
            key: Some(self.key.bytes(event)?),
            value: event.payload.bytes().map(Cow::Borrowed),
            headers,
        })
    }

    pub fn finish(&self, record: &mut Record) -> Result<()> {
        self.headers.finish(record)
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

#[cfg(test)]
mod tests {
    use clap::Parser;
    use outbox_batch::Payload;

    use super::*;

    #[derive(Parser)]
    struct Cli {
        #[command(flatten)]
        routing: Routing,
    }

    const EVENT: Event = Event {
        id: "e1",
        aggregate_type: "Order",
        aggregate_id: "42",
        event_type: "Placed",
        created_at: 0,
        schema_version: None,
        headers: None,
        payload: Payload::Tombstone,
    };

    fn routing(arguments: &str) -> Result<Routing> {
        let Cli { routing } = Cli::try_parse_from(["outbox"].into_iter().chain(arguments.split_whitespace()))?;
        routing.check()?;
        Ok(routing)
    }

    #[test]
    fn the_most_exact_exception_names_the_topic() {
        let routing = routing(
            "--topic {aggregate_type:lower}.{event_type} --topic-for Order=orders --topic-for */Paid=paid.{aggregate_type} \
             --topic-for Order/Lost=lost,Cart/Paid=carts",
        )
        .unwrap();
        for (aggregate_type, event_type, topic) in [
            ("LineItem", "Added", "lineitem.Added"),
            ("Order", "Placed", "orders"),
            ("Order", "Paid", "orders"),
            ("Order", "Lost", "lost"),
            ("Bill", "Paid", "paid.Bill"),
            ("Cart", "Paid", "carts"),
        ] {
            assert_eq!(routing.record(&Event { aggregate_type, event_type, ..EVENT }).unwrap().topic, topic);
        }
    }

    #[test]
    fn keys_follow_their_template() {
        let key = |template: &str, aggregate_id| {
            let record = routing(&format!("--key {template}")).unwrap().record(&Event { aggregate_id, ..EVENT });
            record.map(|record| record.key.unwrap().into_owned())
        };
        assert_eq!(key("{id}", "42").unwrap(), b"e1");
        assert_eq!(key("{aggregate_type}:{aggregate_id}", "42").unwrap(), b"Order:42");
        assert_eq!(
            key(r#"{"k":{aggregate_id:json}}"#, "é\"\\\n\u{1f}😀").unwrap(),
            r#"{"k":"é\"\\\n\u001F\uD83D\uDE00"}"#.as_bytes()
        );
        assert_eq!(key("{aggregate_id:unhex}", "00fF").unwrap(), [0, 255]);
        assert!(key("{aggregate_id:unhex}", "+1").is_err());
    }

    #[test]
    fn an_event_cannot_bring_a_header_that_passes_for_a_renamed_one() {
        let routing = routing("--rename-header id=eventId").unwrap();
        let error = routing.record(&Event { headers: Some(r#"{"eventId": "x"}"#), ..EVENT }).unwrap_err();
        assert!(error.to_string().contains("--rename-header"), "{error}");
    }

    #[test]
    fn a_timestamp_that_kafka_would_refuse_fails_its_event_alone() {
        let routing = routing("--timestamp-header at").unwrap();
        let timestamp =
            |headers| routing.record(&Event { headers: Some(headers), ..EVENT }).map(|record| record.timestamp);
        assert_eq!(timestamp(r#"{"at": 1000}"#).unwrap(), Some(1000));
        assert_eq!(timestamp(r#"{"at": null}"#).unwrap(), None);
        assert!(
            [r#"{"at": "noon"}"#, r#"{"at": -5}"#, r#"{"at": 99999999999999}"#]
                .iter()
                .all(|json| timestamp(json).is_err())
        );
    }

    #[test]
    fn bad_options_name_their_fault() {
        for (arguments, fault) in [
            ("--topic a.{type}", "{type} is not known"),
            ("--topic a.{aggregate_type:upper}", "upper"),
            ("--topic a/b", "'/'"),
            ("--topic a.{aggregate_type", "'{'"),
            ("--topic a.{aggregate_id}", "only {aggregate_type} and {event_type}"),
            ("--topic {aggregate_type}{event_type}", "one topic"),
            ("--key {aggregate-id}", "is not known"),
            ("--key aggregate_id", "the same key"),
            ("--topic-for Order", "TYPE=TEMPLATE"),
            ("--topic-for Order=a --topic-for Order=b", "twice"),
            ("--topic-for A=a.b --topic-for B=a_b", "a.b and a_b"),
            ("--rename-header id=eventType", "eventType"),
            ("--rename-header id=a --rename-header eventType=a", "two headers"),
            ("--rename-header id=a --omit-header id", "twice"),
            ("--add-header id={id}", "built-in"),
            ("--add-header tenant", "NAME=TEMPLATE"),
            ("--omit-header createdat", "createdAt"),
        ] {
            let error = routing(arguments).unwrap_err().to_string();
            assert!(error.contains(fault), "{arguments}: {error}");
        }
    }
}
