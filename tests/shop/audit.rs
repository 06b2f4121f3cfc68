//! Compares the three services' books.

use std::collections::BTreeSet;

use crate::service::DUPLICATE;
use crate::shop::Shop;

pub async fn run(shop: &Shop, orders: i64, unreadable: &BTreeSet<String>) {
    let [order, inventory, payment] = [0, 1, 2].map(|index| &shop.services[index].db);
    let outcomes = "SELECT format('%6s %s', count(*), concat_ws(': ', state, reason)) FROM orders
                    GROUP BY state, reason ORDER BY count(*) DESC";
    println!("{}", order.text(outcomes).await);
    let late = r#"SELECT count(*) FROM outbox.sagas WHERE history @> '[{"what": "command_succeeded_late"}]'"#;
    println!("{:6} successes came late, and were compensated", order.one::<i64>(late).await);
    let duplicates: usize = shop.services.iter().map(|service| service.process.log().matches(DUPLICATE).count()).sum();
    println!("{duplicates:6} duplicates were skipped");
    println!("{:6} unreadable events went to the dead-letter topic", unreadable.len());

    let agreeing = "SELECT count(*) FROM orders JOIN outbox.sagas ON saga_id = id::text
                    WHERE (orders.state, sagas.state) IN (('confirmed', 'completed'), ('cancelled', 'compensated'))";
    assert_eq!(order.one::<i64>(agreeing).await, orders, "every order is confirmed or cancelled, as its saga ended");
    for outcome in ["confirmed", "charge failed", "charge timed_out"] {
        let happened = format!("SELECT count(*) > 0 FROM orders WHERE '{outcome}' IN (state, reason)");
        assert!(order.holds(&happened).await, "no order ended as {outcome:?}, so the run proves little");
    }
    assert!(duplicates as i64 >= orders, "the replay was consumed");

    let sold = async |by: &str, amount: &str| {
        let sql = format!("SELECT {by}, sum({amount}) FROM orders WHERE state = 'confirmed' GROUP BY 1 ORDER BY 1");
        order.text(&sql).await
    };
    let shipped = "SELECT product, received - on_hand FROM stock WHERE on_hand <> received ORDER BY 1";
    assert_eq!(inventory.text(shipped).await, sold("product", "quantity").await, "each product's stock adds up");
    let paid = "SELECT customer, deposited - balance FROM accounts WHERE balance <> deposited ORDER BY 1";
    assert_eq!(payment.text(paid).await, sold("customer", "total").await, "each customer's money adds up");

    assert_eq!(&shop.dead_letters().await, unreadable, "only the unreadable events are dead letters");
    for service in &shop.services {
        let claimed: Vec<String> = service.db.column("SELECT event_id FROM outbox.claims").await;
        assert!(!claimed.iter().any(|id| unreadable.contains(id)), "{} claimed a dead letter", service.name);
    }
    println!("Every order is confirmed or cancelled, and stock and money add up.");
}
