//! `make shop`: three services, each with its own database and relay, that talk only through Kafka.
//!
//! The example is `service.rs` and the three SQL files. The rest runs it, mistreats it, and audits it.

mod audit;
mod service;
mod shop;

use anyhow::{Result, bail};

use crate::shop::Shop;

const ORDERS: i64 = 2000;

#[tokio::main]
async fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let orders = match arguments.iter().map(String::as_str).collect::<Vec<_>>().as_slice() {
        ["serve", name, database_url, brokers, topics @ ..] => {
            return service::serve(name, database_url, brokers, topics).await;
        }
        [] => ORDERS,
        [orders] if let Ok(orders @ 200..) = orders.parse() => orders,
        _ => bail!("run `make shop`, or `make shop ORDERS=<200 or more>`"),
    };
    println!("==> Starting Kafka, PostgreSQL, and the order, inventory and payment services with their relays");
    let mut shop = Shop::open().await;
    println!("==> Placing {orders} orders");
    shop.trade(orders).await;
    println!("==> Replaying every event, then sending some that no service can read");
    shop.replay(1.0).await;
    let unreadable = shop.send_unreadable().await;
    println!("==> Auditing");
    audit::run(&shop, orders, &unreadable).await;
    Ok(())
}
