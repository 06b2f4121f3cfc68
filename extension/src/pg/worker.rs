//! The life of a background worker.

use std::ffi::{CStr, c_int};
use std::panic::AssertUnwindSafe;
use std::ptr::{null, null_mut};
use std::time::Duration;

use pgrx::pg_sys::panic::CaughtError;
use pgrx::pg_sys::{self, Datum, Oid};
use pgrx::{PgTryBuilder, pg_guard};

use super::shared::{Note, Presence};

/// These override whatever a database's or a role's settings would give a worker.
const SETTINGS: [(&CStr, &CStr); 10] = [
    (c"search_path", c"pg_catalog, pg_temp"),
    (c"default_transaction_isolation", c"read committed"),
    (c"default_transaction_read_only", c"off"),
    // Whoever fetches a batch waits for the standbys. The keeper must not, or it would stop watching the slot.
    (c"synchronous_commit", c"local"),
    (c"lock_timeout", c"5s"),
    (c"transaction_timeout", c"0"),
    (c"default_tablespace", c""),
    (c"jit", c"off"),
    (c"max_parallel_workers_per_gather", c"0"),
    // Allows our plugin in this process alone. Older minor versions allow every plugin.
    (c"output_plugin_libraries", c"outbox"),
];

// pgrx wraps these in Rust functions. A signal handler must be the C function itself, and for
// some majors pgrx does not know that `proc_exit` never returns.
unsafe extern "C-unwind" {
    fn proc_exit(code: c_int) -> !;
    fn die(signal: c_int);
    fn SignalHandlerForConfigReload(signal: c_int);
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Launcher,
    Keeper,
    Decoder,
}

/// Points into the top memory context.
pub struct Handle(pub(super) *mut pg_sys::BackgroundWorkerHandle);

impl Handle {
    pub(super) fn terminate(&self) {
        // SAFETY: The handle is valid, and does nothing once its worker has ended.
        unsafe { pg_sys::TerminateBackgroundWorker(self.0) }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: It was allocated by palloc, and is not used again.
        unsafe { pg_sys::pfree(self.0.cast()) }
    }
}

fn describe(kind: Kind, database: Oid, queue: u32) -> pg_sys::BackgroundWorker {
    let name = match kind {
        Kind::Launcher => "launcher",
        Kind::Keeper => "keeper",
        Kind::Decoder => "decoder",
    };
    let mut worker = pg_sys::BackgroundWorker {
        bgw_flags: (pg_sys::BGWORKER_SHMEM_ACCESS | pg_sys::BGWORKER_BACKEND_DATABASE_CONNECTION) as i32,
        bgw_start_time: pg_sys::BgWorkerStartTime::BgWorkerStart_RecoveryFinished,
        bgw_restart_time: if kind == Kind::Launcher { 1 } else { pg_sys::BGW_NEVER_RESTART },
        bgw_main_arg: (u64::from(queue) << 32 | u64::from(database.to_u32())).into(),
        ..Default::default()
    };
    let copy = |field: &mut [std::ffi::c_char], text: &str| {
        field.iter_mut().zip(text.bytes()).for_each(|(cell, byte)| *cell = byte as _);
    };
    copy(&mut worker.bgw_name, &format!("outbox {name}"));
    copy(&mut worker.bgw_type, &format!("outbox {name}"));
    copy(&mut worker.bgw_library_name, "outbox");
    copy(&mut worker.bgw_function_name, &format!("outbox_{name}_main"));
    worker
}

/// The database and the queue that [`spawn`] was given.
pub(super) fn unpack(argument: Datum) -> (Oid, u32) {
    (Oid::from(argument.value() as u32), (argument.value() >> 32) as u32)
}

pub(super) fn register_launcher() {
    // SAFETY: Called while libraries are preloaded; the description is copied.
    unsafe { pg_sys::RegisterBackgroundWorker(&mut describe(Kind::Launcher, Oid::INVALID, 0)) }
}

/// `None` if no worker slot is free. The worker runs on when the handle is dropped.
pub fn spawn(kind: Kind, database: Oid, queue: u32) -> Option<Handle> {
    let (mut worker, mut handle) = (describe(kind, database, queue), null_mut());
    // SAFETY: The description is copied. The handle is allocated in the current context.
    unsafe {
        worker.bgw_notify_pid = pg_sys::MyProcPid;
        let caller = pg_sys::MemoryContextSwitchTo(pg_sys::TopMemoryContext);
        let registered = pg_sys::RegisterDynamicBackgroundWorker(&mut worker, &mut handle);
        pg_sys::MemoryContextSwitchTo(caller);
        registered.then(|| Handle(handle))
    }
}

/// Takes the role and connects. The role comes first, so that `DROP DATABASE` finds every worker that is connected.
pub fn start(role: &'static Presence, database: Option<Oid>) {
    if !role.enter() {
        exit();
    }
    // SAFETY: This is a background worker that has not connected yet.
    unsafe {
        // Exit callbacks run in reverse, so this one runs after the process has left its database.
        pg_sys::on_shmem_exit(Some(leave), std::ptr::from_ref(role).into());
        #[cfg(not(feature = "pg18"))]
        use pg_sys::pqsignal;
        #[cfg(feature = "pg18")]
        use pg_sys::pqsignal_be as pqsignal;
        pqsignal(pg_sys::SIGTERM as i32, Some(die));
        pqsignal(pg_sys::SIGHUP as i32, Some(SignalHandlerForConfigReload));
        pg_sys::BackgroundWorkerUnblockSignals();
        pg_sys::BackgroundWorkerInitializeConnectionByOid(database.unwrap_or(Oid::INVALID), Oid::INVALID, 0);
        for (name, value) in SETTINGS {
            if !pg_sys::GetConfigOption(name.as_ptr(), true, false).is_null() {
                let (context, source) = (pg_sys::GucContext::PGC_SUSET, pg_sys::GucSource::PGC_S_OVERRIDE);
                pg_sys::SetConfigOption(name.as_ptr(), value.as_ptr(), context, source);
            }
        }
        pg_sys::pgstat_report_activity(pg_sys::BackendState::STATE_IDLE, null());
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn leave(_code: c_int, role: Datum) {
    // SAFETY: `start` passed a reference into shared memory, which is still mapped.
    unsafe { &*role.cast_mut_ptr::<Presence>() }.leave();
}

pub fn exit() -> ! {
    // SAFETY: PostgreSQL's exit callbacks end the transaction, if there is one.
    unsafe { proc_exit(0) }
}

/// Leaves the error that ends a worker where `outbox.status` finds it.
pub(super) fn noting_errors(note: &Note, worker: &str, work: impl FnOnce()) {
    PgTryBuilder::new(AssertUnwindSafe(work))
        .catch_others(move |error| {
            let (CaughtError::PostgresError(report)
            | CaughtError::ErrorReport(report)
            | CaughtError::RustPanic { ereport: report, .. }) = &error;
            let text = format!("the {worker} failed: {}. {}", report.message(), report.detail().unwrap_or_default());
            note.set(text.trim_end());
            error.rethrow()
        })
        .execute();
}

/// An error is not caught: it ends the worker.
pub fn transaction<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: Workers call this outside any transaction.
    unsafe {
        assert!(!pg_sys::IsTransactionState());
        pg_sys::SetCurrentStatementStartTimestamp();
        pg_sys::StartTransactionCommand();
        pg_sys::PushActiveSnapshot(pg_sys::GetTransactionSnapshot());
        let result = work();
        pg_sys::PopActiveSnapshot();
        pg_sys::CommitTransactionCommand();
        // Autovacuum goes by these counts.
        pg_sys::pgstat_report_stat(false);
        result
    }
}

/// Like [`super::sleep`], and reloads the configuration when asked to.
pub fn wait(timeout: Duration) {
    super::sleep(timeout);
    // SAFETY: A signal handler sets the flag, so it is read as volatile.
    unsafe {
        if (&raw const pg_sys::ConfigReloadPending).read_volatile() != 0 {
            pg_sys::ConfigReloadPending = 0;
            pg_sys::ProcessConfigFile(pg_sys::GucContext::PGC_SIGHUP);
        }
    }
}
