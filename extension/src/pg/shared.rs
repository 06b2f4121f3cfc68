//! The registry's place in shared memory, and the parts of it that PostgreSQL operates on.

use std::cell::{Cell, UnsafeCell};
use std::ptr::null_mut;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicPtr};
use std::time::Instant;

use pgrx::{pg_guard, pg_sys};

use crate::registry::Registry;

thread_local! {
    static REGISTRY: Cell<Option<&'static Registry>> = const { Cell::new(None) };
    static NEXT_REQUEST_HOOK: Cell<pg_sys::shmem_request_hook_type> = const { Cell::new(None) };
    static NEXT_STARTUP_HOOK: Cell<pg_sys::shmem_startup_hook_type> = const { Cell::new(None) };
}

/// `None` unless the library was preloaded.
pub fn registry() -> Option<&'static Registry> {
    REGISTRY.get()
}

pub(super) fn install() {
    // SAFETY: Plain globals. The hooks that were there are called in turn.
    unsafe {
        NEXT_REQUEST_HOOK.set(pg_sys::shmem_request_hook);
        pg_sys::shmem_request_hook = Some(request);
        NEXT_STARTUP_HOOK.set(pg_sys::shmem_startup_hook);
        pg_sys::shmem_startup_hook = Some(startup);
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn request() {
    // SAFETY: This is the time at which PostgreSQL takes such requests.
    unsafe {
        if let Some(next) = NEXT_REQUEST_HOOK.get() {
            pg_sys::ffi::pg_guard_ffi_boundary(|| next());
        }
        pg_sys::RequestAddinShmemSpace(size_of::<Registry>());
    }
}

/// Runs in the postmaster, at its start and again after a crash. Its children inherit the address.
#[pg_guard]
unsafe extern "C-unwind" fn startup() {
    // SAFETY: No other process exists yet. Zero bytes are a valid registry, but for its condition variables.
    unsafe {
        if let Some(next) = NEXT_STARTUP_HOOK.get() {
            pg_sys::ffi::pg_guard_ffi_boundary(|| next());
        }
        let mut found = false;
        let registry =
            pg_sys::ShmemInitStruct(c"outbox".as_ptr(), size_of::<Registry>(), &mut found).cast::<Registry>();
        registry.write_bytes(0, 1);
        for database in &(*registry).databases {
            pg_sys::ConditionVariableInit(database.batch_stored.0.get());
        }
        REGISTRY.set(registry.as_ref());
    }
}

/// Which process, if any, has a role.
pub struct Presence {
    pid: AtomicI32,
    latch: AtomicPtr<pg_sys::Latch>,
}

impl Presence {
    pub fn pid(&self) -> Option<i32> {
        Some(self.pid.load(SeqCst)).filter(|&pid| pid != 0)
    }

    pub fn wake(&self) {
        let latch = self.latch.load(SeqCst);
        if !latch.is_null() {
            // SAFETY: A process's latch lies in shared memory for good. Setting a stale one is harmless.
            unsafe { pg_sys::SetLatch(latch) }
        }
    }

    /// Takes the role for this process, unless another has it.
    pub(super) fn enter(&self) -> bool {
        // SAFETY: Plain globals. A worker's latch is its shared one from the start.
        let (pid, latch) = unsafe { (pg_sys::MyProcPid, pg_sys::MyLatch) };
        let entered = self.pid.compare_exchange(0, pid, SeqCst, SeqCst).is_ok();
        if entered {
            self.latch.store(latch, SeqCst);
        }
        entered
    }

    pub(super) fn leave(&self) {
        self.latch.store(null_mut(), SeqCst);
        self.pid.store(0, SeqCst);
    }
}

/// A condition variable.
pub struct Broadcast(UnsafeCell<pg_sys::ConditionVariable>);

impl Broadcast {
    pub fn notify(&self) {
        // SAFETY: It was initialised at start-up and has its own lock.
        unsafe { pg_sys::ConditionVariableBroadcast(self.0.get()) }
    }

    pub fn wait_until(&self, deadline: Instant, condition: impl Fn() -> bool) {
        // SAFETY: As above. An error's clean-up cancels the sleep too.
        unsafe {
            pg_sys::ConditionVariablePrepareToSleep(self.0.get());
            while let Some(left) = deadline.checked_duration_since(Instant::now()).filter(|_| !condition()) {
                pg_sys::ConditionVariableTimedSleep(self.0.get(), super::milliseconds(left), pg_sys::PG_WAIT_EXTENSION);
            }
            pg_sys::ConditionVariableCancelSleep();
        }
    }
}
