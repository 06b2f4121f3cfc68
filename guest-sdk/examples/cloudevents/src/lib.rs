//! Makes each record a CloudEvent 1.0, in the binary mode of its Kafka binding: the attributes become headers, and
//! the payload stays as it is.
//!
//! Config: `{"source": "/shop/orders", "content_type": "application/json"}`, where the content type may be left out.

use outbox_sdk::Event;

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
    source: String,
    content_type: Option<String>,
}

#[outbox_sdk::module]
fn cloudevent(mut event: Event, config: &Config) -> Event {
    event.set_header("ce_specversion", "1.0");
    event.set_header("ce_id", event.id().to_owned());
    event.set_header("ce_source", config.source.as_str());
    event.set_header("ce_type", event.event_type().to_owned());
    event.set_header("ce_subject", event.aggregate_id().to_owned());
    event.set_header("ce_time", humantime::format_rfc3339_micros(event.created_at()).to_string());
    if !event.is_tombstone() {
        event.set_header("content-type", config.content_type.as_deref().unwrap_or("application/json"));
    }
    event
}

#[test]
fn the_attributes_become_headers() {
    let config = Config { source: "/shop".into(), content_type: None };
    let event = cloudevent(Event::new("Order", "42", "OrderPlaced", "{}"), &config);
    assert_eq!(event.header("ce_id"), Some(event.id()));
    assert_eq!(event.header("ce_type"), Some("OrderPlaced"));
    assert_eq!(event.header("ce_time"), Some("1970-01-01T00:00:00.000000Z"));
}
