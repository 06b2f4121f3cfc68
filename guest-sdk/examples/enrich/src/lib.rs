//! Adds the customer's row to each payload that has a `customer_id`. It needs a lookup:
//!
//! `SELECT outbox.create_lookup('customer', 'SELECT name, tier FROM customers WHERE id = $1');`

use outbox_sdk::{Event, Result, Value, lookup};

#[outbox_sdk::module]
fn enrich(mut event: Event) -> Result<Event> {
    if event.is_tombstone() {
        return Ok(event);
    }
    let mut payload = event.object()?;
    let key = match payload.get("customer_id")? {
        Some(Value::String(text)) => text,
        Some(number) => number.to_string(),
        None => return Ok(event),
    };
    payload.set("customer", lookup::<Value>("customer", key)?)?;
    event.set_value(payload);
    Ok(event)
}

#[test]
fn a_known_customer_is_added_and_an_unknown_one_is_null() {
    outbox_sdk::testing::set_lookup("customer", 7, outbox_sdk::json!({"tier": "gold"}));
    let run = |payload| enrich(Event::new("Order", "42", "OrderPlaced", payload)).unwrap();
    assert_eq!(run(r#"{"customer_id": 7}"#).value().unwrap(), br#"{"customer_id":7,"customer":{"tier":"gold"}}"#);
    assert_eq!(run(r#"{"customer_id": "8"}"#).value().unwrap(), br#"{"customer_id":"8","customer":null}"#);
}
