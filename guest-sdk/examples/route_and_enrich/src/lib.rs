//! Sends large orders to a topic of their own, and adds fields to every order.

use outbox_sdk::{Event, Result};

const LARGE: f64 = 50_000.0;

#[outbox_sdk::module]
fn route_and_enrich(mut event: Event) -> Result<Event> {
    if event.aggregate_type() != "Order" || event.is_tombstone() {
        return Ok(event);
    }
    let mut order = event.object()?;
    let large = order.get::<f64>("total")? > Some(LARGE);
    if large {
        event.set_topic("outbox.event.Order.large");
    }
    order.set("order_id", event.aggregate_id())?;
    order.set("priority", if large { "high" } else { "normal" })?;
    event.set_value(order);
    Ok(event)
}

#[test]
fn only_an_order_over_the_limit_is_rerouted() {
    let run = |payload| route_and_enrich(Event::new("Order", "42", "OrderPlaced", payload)).unwrap();
    let large = run(r#"{"total": 50000.01}"#);
    assert_eq!(large.topic(), "outbox.event.Order.large");
    assert_eq!(large.value().unwrap(), br#"{"total":50000.01,"order_id":"42","priority":"high"}"#);
    assert_eq!(run(r#"{"total": 50000}"#).topic(), "outbox.event.Order");
    assert_eq!(run("{}").topic(), "outbox.event.Order");
}
