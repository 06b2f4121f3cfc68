//! Write modules that route, change, drop or fan out the events of a PostgreSQL outbox.
//!
//! ```
//! use outbox_sdk::{Event, Result};
//!
//! #[outbox_sdk::module]
//! fn route(mut event: Event) -> Result<Event> {
//!     if event.object()?.get::<f64>("total")? > Some(50_000.0) {
//!         event.set_topic("orders.large");
//!     }
//!     Ok(event)
//! }
//!
//! # fn main() {
//! let event = route(Event::new("Order", "42", "OrderPlaced", r#"{"total": 60000}"#)).unwrap();
//! assert_eq!(event.topic(), "orders.large");
//! # }
//! ```
//!
//! An error rejects the event: it becomes a dead letter, with the error as its reason.

mod event;
#[doc(hidden)]
pub mod glue;
mod host;
mod object;

pub use anyhow::{Context, Error, Result, anyhow, bail, ensure};
pub use event::Event;
#[cfg(not(target_arch = "wasm32"))]
pub use host::testing;
pub use host::{Level, log, lookup, now};
pub use object::Object;
pub use outbox_sdk_macros::module;
/// Built so that a [`Value`] keeps the digits of its numbers and the order of its keys.
pub use serde_json::{self, Value, json};
