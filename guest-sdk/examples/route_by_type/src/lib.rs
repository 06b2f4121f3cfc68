//! Gives each event type a topic of its own. It never parses the payload.

use outbox_sdk::Event;

#[outbox_sdk::module]
fn route(mut event: Event) -> Event {
    event.set_topic([event.topic(), event.event_type()].join("."));
    event
}

#[test]
fn the_topic_ends_in_the_event_type() {
    let event = route(Event::new("Order", "42", "OrderPlaced", "not JSON"));
    assert_eq!(event.topic(), "outbox.event.Order.OrderPlaced");
}
