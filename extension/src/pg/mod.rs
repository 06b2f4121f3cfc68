//! Safe wrappers around PostgreSQL's C interface, and the differences between its majors.
//!
//! This is the only module with `unsafe`. Three facts hold for all of it. A process has one thread.
//! pgrx turns an `ERROR` in a C call into a panic, and back at every entry point. And the end of a
//! transaction releases what was opened in it, so guards do nothing while they unwind.
//!
//! `entry` has what PostgreSQL calls, and alone knows the rest of the crate. Nothing imports it.
#![allow(unsafe_code)]

mod arguments;
pub mod catalog;
mod entry;
pub mod lock;
mod query;
mod queue;
mod row;
mod shared;
mod slot;
mod table;
pub mod wal;
pub mod worker;

use std::ffi::CStr;
use std::time::Duration;

use pgrx::pg_sys::panic::ErrorReport;
use pgrx::pg_sys::{self, Oid};
use pgrx::{PgLogLevel, PgSqlErrorCode};

pub use self::arguments::{Arguments, Scalar, parse_as_json};
pub use self::lock::Barrier;
pub use self::query::query;
pub use self::queue::{Received, Receiver, Sender};
pub use self::row::{Row, Text, Value};
pub use self::shared::{Broadcast, Note, Presence};
pub use self::slot::{Insert, Slot, SlotConsumer};
pub use self::table::{Access, Table};

unsafe extern "C-unwind" {
    fn nextval_internal(sequence: Oid, check_permissions: bool) -> i64;
}

/// Raises an `ERROR`.
pub fn refuse(
    code: PgSqlErrorCode,
    message: impl Into<String>,
    detail: impl Into<String>,
    hint: impl Into<String>,
) -> ! {
    ErrorReport::new(code, message.into(), "outbox").set_detail(detail).set_hint(hint).report(PgLogLevel::ERROR);
    unreachable!("reporting an ERROR does not return")
}

pub fn refuse_damaged(detail: impl Into<String>) -> ! {
    refuse(
        PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
        "the outbox's tables are not as the extension made them",
        detail,
        "Undo the change. Indexes may be added to outbox.events, but its columns and partitions must stay.",
    )
}

pub fn current_database() -> Oid {
    // SAFETY: A plain global, set when the process connects.
    unsafe { pg_sys::MyDatabaseId }
}

pub fn in_recovery() -> bool {
    // SAFETY: It only reads shared state.
    unsafe { pg_sys::RecoveryInProgress() }
}

/// The clock, in microseconds since 2000.
pub fn now() -> i64 {
    // SAFETY: It only reads the clock.
    unsafe { pg_sys::GetCurrentTimestamp() }
}

pub fn transaction_start() -> i64 {
    // SAFETY: It only reads a global.
    unsafe { pg_sys::GetCurrentTransactionStartTimestamp() }
}

/// Assigns one if the transaction has none.
pub fn top_xid() -> u32 {
    // SAFETY: It raises an error where no xid can be assigned.
    unsafe { pg_sys::GetTopTransactionId() }.into_inner()
}

pub fn current_subtransaction() -> pg_sys::SubTransactionId {
    // SAFETY: It only reads a global.
    unsafe { pg_sys::GetCurrentSubTransactionId() }
}

pub fn is_in_progress(xid: u32) -> bool {
    // SAFETY: It takes any xid.
    unsafe { pg_sys::TransactionIdIsInProgress(xid.into()) }
}

/// The checks that the executor would make before an `INSERT`.
pub fn require_writable(command: &CStr) {
    // SAFETY: A plain global.
    if unsafe { pg_sys::XactReadOnly } {
        refuse(
            PgSqlErrorCode::ERRCODE_READ_ONLY_SQL_TRANSACTION,
            format!("cannot execute {} in a read-only transaction", command.to_string_lossy()),
            "An event is a row, written in the caller's transaction.",
            "Call it on the primary, in the transaction that makes the change.",
        );
    }
    // SAFETY: The name is a C string.
    unsafe { pg_sys::PreventCommandIfParallelMode(command.as_ptr()) }
}

/// `nextval()`, whatever the caller's rights.
pub fn next_value(sequence: Oid) -> i64 {
    // SAFETY: It raises an error for an OID that is no sequence, and the closure holds nothing to drop.
    unsafe { pg_sys::ffi::pg_guard_ffi_boundary(|| nextval_internal(sequence, false)) }
}

/// Waits until the time is up or the process is woken, and serves interrupts.
pub fn sleep(timeout: Duration) {
    if !timeout.is_zero() {
        let events = pg_sys::WL_LATCH_SET | pg_sys::WL_TIMEOUT | pg_sys::WL_EXIT_ON_PM_DEATH;
        // SAFETY: Every process owns its `MyLatch`.
        unsafe {
            pg_sys::WaitLatch(pg_sys::MyLatch, events as i32, milliseconds(timeout), pg_sys::PG_WAIT_EXTENSION);
            pg_sys::ResetLatch(pg_sys::MyLatch);
        }
    }
    pgrx::check_for_interrupts!();
}

fn milliseconds(duration: Duration) -> std::ffi::c_long {
    duration.as_micros().div_ceil(1000).min(i32::MAX as u128) as _
}
