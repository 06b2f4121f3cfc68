//! The native functions behind `outbox.erase()`.

use std::sync::atomic::Ordering::SeqCst;

use outbox_batch::{Entries, Event, FormatError};
use pgrx::pg_extern;

use crate::pg::{catalog, lock};
use crate::registry::Database;

#[pg_extern(sql = false)]
fn erase_from_batch(body: &[u8], aggregate_type: &[u8], aggregate_id: &[u8]) -> Result<Option<Vec<u8>>, FormatError> {
    let entries = Entries::unpack(body)?;
    let events = entries.events()?;
    let is_erased = |event: &Event| {
        event.aggregate_id.as_bytes() == aggregate_id && event.aggregate_type.as_bytes() == aggregate_type
    };
    if !events.iter().flatten().any(is_erased) {
        return Ok(None);
    }
    let mut blanked = Entries::default();
    for event in &events {
        match event {
            Some(event) if !is_erased(event) => blanked.push(event),
            _ => blanked.push_erased(),
        }
    }
    Ok(Some(blanked.pack()))
}

#[pg_extern(sql = false)]
fn exclude_keeper() {
    lock::lock_extension_exclusively(catalog::extension().expect("this is one of its functions"));
}

/// A keeper that starts later has no decoder yet.
#[pg_extern(sql = false)]
fn distrust_decoder() {
    if let Some(database) = Database::current() {
        database.erased_unbatched.store(true, SeqCst);
    }
}
