use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::Object;
use crate::glue::wit;

/// An event, and the Kafka record that it is becoming. Clone it to fan it out.
#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    current: wit::Event,
    changed: Changed,
}

/// Only what changed goes back to the relay.
#[derive(Clone, Debug, Default, PartialEq)]
struct Changed {
    topic: bool,
    key: bool,
    value: bool,
    removed_headers: Vec<String>,
    /// How many of the first headers came with the event. The rest were added.
    original_headers: usize,
}

impl Event {
    /// An event for a unit test, as the relay would give it under its default settings.
    #[cfg(not(target_arch = "wasm32"))]
    pub fn new(aggregate_type: &str, aggregate_id: &str, event_type: &str, payload: impl Into<Vec<u8>>) -> Self {
        Self::received(wit::Event {
            id: "00000000-0000-7000-8000-000000000000".into(),
            aggregate_type: aggregate_type.into(),
            aggregate_id: aggregate_id.into(),
            event_type: event_type.into(),
            created_at: 0,
            schema_version: None,
            topic: format!("outbox.event.{aggregate_type}"),
            partition: None,
            key: Some(aggregate_id.into()),
            value: Some(payload.into()),
            headers: Vec::new(),
        })
    }

    pub(crate) fn received(current: wit::Event) -> Self {
        Self { changed: Changed { original_headers: current.headers.len(), ..Changed::default() }, current }
    }

    pub(crate) fn into_output(self) -> wit::Output {
        let Self { mut current, changed } = self;
        let change = |changed: bool, bytes: Option<Vec<u8>>| match bytes {
            _ if !changed => wit::Change::Keep,
            Some(bytes) => wit::Change::Set(bytes),
            None => wit::Change::Clear,
        };
        wit::Output {
            topic: changed.topic.then_some(current.topic),
            partition: current.partition,
            key: change(changed.key, current.key),
            value: change(changed.value, current.value),
            remove_headers: changed.removed_headers,
            add_headers: current.headers.split_off(changed.original_headers),
        }
    }

    /// The record's `id` header.
    pub fn id(&self) -> &str {
        &self.current.id
    }

    pub fn aggregate_type(&self) -> &str {
        &self.current.aggregate_type
    }

    pub fn aggregate_id(&self) -> &str {
        &self.current.aggregate_id
    }

    pub fn event_type(&self) -> &str {
        &self.current.event_type
    }

    pub fn created_at(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_micros(self.current.created_at)
    }

    pub fn schema_version(&self) -> Option<i64> {
        self.current.schema_version
    }

    pub fn topic(&self) -> &str {
        &self.current.topic
    }

    pub fn set_topic(&mut self, topic: impl Into<String>) {
        self.current.topic = topic.into();
        self.changed.topic = true;
    }

    /// `None` leaves the choice to the key's hash.
    pub fn partition(&self) -> Option<u32> {
        self.current.partition
    }

    pub fn set_partition(&mut self, partition: u32) {
        self.current.partition = Some(partition);
    }

    pub fn key(&self) -> Option<&[u8]> {
        self.current.key.as_deref()
    }

    pub fn set_key(&mut self, key: impl Into<Vec<u8>>) {
        self.current.key = Some(key.into());
        self.changed.key = true;
    }

    pub fn clear_key(&mut self) {
        self.current.key = None;
        self.changed.key = true;
    }

    /// The payload. A tombstone has none.
    pub fn value(&self) -> Option<&[u8]> {
        self.current.value.as_deref()
    }

    /// Takes bytes, text or an [`Object`].
    pub fn set_value(&mut self, value: impl Into<Vec<u8>>) {
        self.current.value = Some(value.into());
        self.changed.value = true;
    }

    /// Makes the record a tombstone.
    pub fn clear_value(&mut self) {
        self.current.value = None;
        self.changed.value = true;
    }

    pub fn is_tombstone(&self) -> bool {
        self.current.value.is_none()
    }

    /// The payload's top level: the quick way to read or change a few fields. Give it back with [`Self::set_value`].
    pub fn object(&self) -> Result<Object> {
        Object::parse(self.payload()?).context("the payload is not a JSON object")
    }

    /// The whole payload, as a type of your own or a [`Value`](crate::Value).
    pub fn json<'a, T: Deserialize<'a>>(&'a self) -> Result<T> {
        serde_json::from_slice(self.payload()?).context("cannot read the payload")
    }

    pub fn set_json(&mut self, value: &impl Serialize) -> Result<()> {
        self.set_value(serde_json::to_vec(value)?);
        Ok(())
    }

    fn payload(&self) -> Result<&[u8]> {
        self.value().context("the event is a tombstone, which has no payload")
    }

    /// The headers in order, without the built-in ones that [`Self::id`] and its like give.
    pub fn headers(&self) -> impl DoubleEndedIterator<Item = (&str, Option<&[u8]>)> {
        self.current.headers.iter().map(|header| (header.name.as_str(), header.value.as_deref()))
    }

    /// The last header of this name, if its value is text.
    pub fn header(&self, name: &str) -> Option<&str> {
        std::str::from_utf8(self.headers().rfind(|header| header.0 == name)?.1?).ok()
    }

    /// Replaces every header of this name. The `id` header belongs to the relay.
    pub fn set_header(&mut self, name: &str, value: impl Into<Vec<u8>>) {
        self.remove_header(name);
        self.current.headers.push(wit::Header { name: name.into(), value: Some(value.into()) });
    }

    pub fn remove_header(&mut self, name: &str) {
        let original = &self.current.headers[..self.changed.original_headers];
        self.changed.original_headers -= original.iter().filter(|header| header.name == name).count();
        self.current.headers.retain(|header| header.name != name);
        self.changed.removed_headers.push(name.into());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_changes_go_back() {
        let header = |name: &str, value: &str| wit::Header { name: name.into(), value: Some(value.into()) };
        let mut input = Event::new("Order", "1", "Placed", "{}").current;
        input.headers = vec![header("a", "1"), header("b", "2"), header("a", "3")];
        let mut event = Event::received(input);
        assert_eq!(event.header("a"), Some("3"));

        event.set_header("c", "4");
        event.set_header("a", "5");
        event.remove_header("c");
        event.clear_key();
        assert_eq!(event.headers().map(|(name, _)| name).collect::<Vec<_>>(), ["b", "a"]);

        let output = event.into_output();
        assert_eq!((output.topic, output.key, output.value), (None, wit::Change::Clear, wit::Change::Keep));
        assert_eq!(output.remove_headers, ["c", "a", "c"]);
        assert_eq!(output.add_headers, [header("a", "5")]);
    }
}
