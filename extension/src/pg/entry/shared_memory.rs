//! Gives the registry its place in shared memory.

use std::cell::Cell;

use pgrx::{pg_guard, pg_sys};

use crate::registry::Registry;

thread_local! {
    static NEXT_REQUEST_HOOK: Cell<pg_sys::shmem_request_hook_type> = const { Cell::new(None) };
    static NEXT_STARTUP_HOOK: Cell<pg_sys::shmem_startup_hook_type> = const { Cell::new(None) };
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
            database.batch_stored.init();
        }
        (*registry).install();
    }
}
