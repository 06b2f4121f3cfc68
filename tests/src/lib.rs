//! Throw-away PostgreSQL servers, Kafka clusters and relays, for tests, the demo and the benchmarks.
//!
//! ```text
//! #[tokio::test]
//! async fn an_event_outlives_a_crash() {
//!     let mut stack = Stack::start().await;
//!     stack.db.run("SELECT outbox.emit('Order', 42, 'OrderPlaced', '{}')").await;
//!     stack.postgres.crash().await;
//!     let _relay = stack.relay().spawn();
//!     assert_eq!(stack.delivered().await[0].key(), "42");
//! }
//! ```
//!
//! | Start from | For |
//! |---|---|
//! | [`Stack`] | A server with the extension, and topics of its own on the broker that all tests share |
//! | [`Postgres`] | A server alone: settings, majors, encodings, crashes, tools, standbys |
//! | [`Database`], [`Session`] | SQL on a new connection each time, or on one that stays |
//! | [`Kafka`] | Reading topics back, and private clusters whose brokers can be killed |
//! | [`Relay`] | The `outbox` binary: arguments, failpoints, signals, its log |
//! | [`Proxy`] | A network that is slow, cut or black-holed |
//! | [`Chaos`] | All of those faults at random |
//! | [`Load`], [`Stack::check`] | Concurrent writers, and the [`Verdict`] on what became of their events |
//! | [`eventually`], [`Database::wait_for`] | Waiting on a condition, up to [`PATIENCE`] |
//!
//! Whatever goes wrong here panics. While a test panics, its servers and relays print the ends of their logs, and
//! `outbox.status`. Each stops when it is dropped, so bind a relay to `_relay`, never to `_`. Nothing outlives the
//! process, however that ends.
//!
//! `make test` builds and provisions what this starts. `T=` picks tests and `PG=` the major. Under `make test-full`,
//! [`scale`] picks the full sizes and `#[ignore]`d tests run too.

mod chaos;
mod checker;
mod connect;
mod consumer;
mod database;
mod endpoint;
pub mod environment;
mod janitor;
mod kafka;
mod ledger;
mod load;
mod port;
mod postgres;
mod process;
mod procfs;
mod proxy;
mod relay;
mod stack;
mod wait;

pub use chaos::Chaos;
pub use checker::{Checker, Verdict, digest};
pub use connect::Connect;
pub use consumer::{Isolation, Record};
pub use database::{Database, Session};
pub use endpoint::Endpoint;
pub use environment::scale;
pub use janitor::scratch_dir;
pub use kafka::{Kafka, KafkaOptions, java, properties};
pub use ledger::Ledger;
pub use load::{Load, Writers};
pub use port::Port;
pub use postgres::{Postgres, PostgresOptions};
pub use process::{Finished, Process, run};
pub use procfs::{children_of, status_field};
pub use proxy::{Link, Proxy, is_kafka_commit};
pub use relay::{Relay, RelayOptions, outbox};
pub use stack::Stack;
pub use wait::{PATIENCE, eventually, eventually_within, in_time};
