//! The native functions behind the relay's calls and `outbox.status`.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use pgrx::pg_extern;

use crate::pg::{self, wal};
use crate::registry::{Database, Registry};
use crate::settings;

fn deadline(milliseconds: i32) -> Instant {
    Instant::now() + Duration::from_millis(milliseconds.clamp(0, 10_000).unsigned_abs().into())
}

#[pg_extern(sql = false)]
fn wake_launcher() {
    crate::emit::transaction::wake_launcher_at_commit(Some(pg::current_database()));
}

#[pg_extern(sql = false)]
fn await_batch(after: i64, milliseconds: i32) {
    let deadline = deadline(milliseconds);
    match Database::current() {
        Some(database) => database.batch_stored.wait_until(deadline, || database.end_position.load(SeqCst) > after),
        None => pg::sleep(deadline.saturating_duration_since(Instant::now())),
    }
}

#[pg_extern(sql = false)]
fn await_standbys(milliseconds: i32, flush_first: bool) -> bool {
    if pg::in_recovery() {
        return true;
    }
    if flush_first {
        wal::flush_all();
    }
    let (deadline, flushed) = (deadline(milliseconds), wal::flushed());
    while wal::on_standbys().is_none_or(|confirmed| confirmed < flushed) {
        if Instant::now() >= deadline {
            return false;
        }
        pg::sleep(Duration::from_millis(1));
    }
    true
}

#[pg_extern(sql = false)]
fn workers() -> String {
    let off = match Registry::get() {
        None => Some("the workers do not run; add outbox to shared_preload_libraries and restart PostgreSQL"),
        Some(_) if !settings::WORKERS.get() => Some("outbox.workers is off"),
        Some(_) => None,
    };
    let database = Database::current();
    let running = database.filter(|database| database.keeper.pid().is_some());
    let reading_table = running.filter(|database| !database.decoding.load(SeqCst));
    serde_json::json!({
        "off": off,
        "problem": database.and_then(|database| database.keeper_problem.get()),
        "reader": running.map(|_| if reading_table.is_some() { "table" } else { "decoder" }),
        "reader_reason": reading_table.map(|database| {
            database.decoder_problem.get().unwrap_or("the decoder is starting, or waits for open transactions".into())
        }),
        "retained_wal_bytes": database.map_or(0, Database::retained_wal_bytes),
        "has_standbys": wal::on_standbys().is_some(),
    })
    .to_string()
}
