use outbox_sdk::{Event, Result};

#[outbox_sdk::module]
fn route(mut event: Event) -> Result<Event> {
    if !event.is_tombstone() && event.object()?.get::<f64>("total")? > Some(50_000.0) {
        event.set_topic(format!("{}.large", event.topic()));
    }
    Ok(event)
}

#[test]
fn a_large_order_gets_its_own_topic() {
    let event = Event::new("Order", "42", "OrderPlaced", r#"{"total": 60000}"#);
    assert_eq!(route(event).unwrap().topic(), "outbox.event.Order.large");
}
