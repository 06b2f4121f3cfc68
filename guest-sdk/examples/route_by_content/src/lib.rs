//! Chooses the topic by a field of the payload. Other events keep their topic.
//!
//! Config: `{"field": "region", "topics": {"eu": "orders.eu", "us": "orders.us"}}`

use std::collections::HashMap;

use outbox_sdk::{Event, Result};

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
    field: String,
    topics: HashMap<String, String>,
}

#[outbox_sdk::module]
fn route(mut event: Event, config: &Config) -> Result<Event> {
    if !event.is_tombstone()
        && let Some(value) = event.object()?.get::<String>(&config.field)?
        && let Some(topic) = config.topics.get(&value)
    {
        event.set_topic(topic);
    }
    Ok(event)
}

#[test]
fn a_listed_value_chooses_its_topic() {
    let config = Config { field: "region".into(), topics: [("eu".into(), "orders.eu".into())].into() };
    let run = |payload| route(Event::new("Order", "42", "OrderPlaced", payload), &config).unwrap();
    assert_eq!(run(r#"{"region": "eu"}"#).topic(), "orders.eu");
    assert_eq!(run(r#"{"region": "mars"}"#).topic(), "outbox.event.Order");
}
