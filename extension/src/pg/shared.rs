//! Values that live in shared memory. Each begins as zero bytes.

use std::cell::UnsafeCell;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicPtr, AtomicU8};
use std::time::Instant;

use pgrx::pg_sys;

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
    /// # Safety
    /// No other process may use it yet.
    pub(super) unsafe fn init(&self) {
        // SAFETY: As the caller promises.
        unsafe { pg_sys::ConditionVariableInit(self.0.get()) }
    }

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

/// A message for `outbox.status`. It has no lock: a reader that races a writer sees a garbled one, once.
pub struct Note([AtomicU8; 256]);

impl Note {
    pub fn set(&self, text: &str) {
        let bytes = text.bytes().map(|byte| if byte.is_ascii() { byte } else { b'?' });
        self.0.iter().zip(bytes.chain([0])).for_each(|(cell, byte)| cell.store(byte, SeqCst));
    }

    pub fn get(&self) -> Option<String> {
        let bytes = self.0.iter().map(|cell| cell.load(SeqCst)).take_while(|&byte| byte != 0);
        Some(bytes.map(char::from).collect::<String>()).filter(|text| !text.is_empty())
    }
}
