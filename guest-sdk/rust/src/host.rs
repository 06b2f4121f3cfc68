//! What the relay does for a module. In a native unit test, stand-ins do it.

use std::fmt::Display;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;

#[cfg(target_arch = "wasm32")]
use crate::glue::bindings::outbox::module::host as relay;
pub use crate::glue::bindings::outbox::module::host::Level;
#[cfg(not(target_arch = "wasm32"))]
use testing as relay;

/// Writes a line to the relay's log: `log(Level::Info, format_args!("order {id}"))`.
pub fn log(level: Level, message: impl Display) {
    relay::log(level, &message.to_string());
}

/// The current time. `SystemTime::now()` panics in WebAssembly.
pub fn now() -> SystemTime {
    UNIX_EPOCH + Duration::from_micros(relay::now())
}

/// The first row of a query declared with `outbox.create_lookup()`, read from a JSON object of its columns.
///
/// The only error is a row that is not a `T`. When the query itself fails, the relay ends the call.
pub fn lookup<T: DeserializeOwned>(name: &str, key: impl Display) -> Result<Option<T>> {
    let row = relay::lookup(name, &key.to_string()).map(|row| serde_json::from_str(&row));
    row.transpose().with_context(|| format!("cannot read the row of lookup {name:?}"))
}

/// Stand-ins for the relay in native unit tests. Each thread, and so each test, has its own.
#[cfg(not(target_arch = "wasm32"))]
pub mod testing {
    use std::cell::RefCell;
    use std::collections::HashMap;

    use super::*;

    thread_local! {
        static ROWS: RefCell<HashMap<(String, String), String>> = RefCell::default();
    }

    /// Makes [`lookup`](super::lookup) find this row. Any other key finds none.
    pub fn set_lookup(name: &str, key: impl Display, row: crate::Value) {
        ROWS.with_borrow_mut(|rows| rows.insert((name.into(), key.to_string()), row.to_string()));
    }

    pub(super) fn lookup(name: &str, key: &str) -> Option<String> {
        ROWS.with_borrow(|rows| rows.get(&(name.into(), key.into())).cloned())
    }

    pub(super) fn log(level: Level, message: &str) {
        eprintln!("{level:?}: {message}");
    }

    pub(super) fn now() -> u64 {
        UNIX_EPOCH.elapsed().map_or(0, |time| time.as_micros() as u64)
    }
}
