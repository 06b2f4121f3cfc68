//! The native check behind `outbox.replay()`.

use pgrx::pg_extern;

/// The name is in UTF-8.
#[pg_extern(sql = false)]
fn illegal_topic(name: &[u8]) -> Option<&'static str> {
    outbox_batch::illegal_topic(&String::from_utf8_lossy(name))
}
