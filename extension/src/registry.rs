//! What backends and workers share: one entry for each database that has, or may have, the extension.
//!
//! Everything here starts as zero bytes in shared memory. Only the launcher gives entries out and
//! takes them back.

use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU32, AtomicU64};

use pgrx::pg_sys::Oid;

use crate::pg::{self, Broadcast, Note, Presence};

const MAX_DATABASES: usize = 1024;
const EVERY_DATABASE: u32 = u32::MAX;

pub struct Registry {
    pub launcher: Presence,
    /// A keeper found no free worker slot, so decoders give theirs up.
    pub starved: AtomicBool,
    /// The database that the launcher is asked to look at.
    request: AtomicU32,
    pub databases: [Database; MAX_DATABASES],
}

pub struct Database {
    pub oid: AtomicU32,
    pub keeper: Presence,
    pub decoder: Presence,
    /// The keeper found no extension here.
    pub lacks_extension: AtomicBool,
    /// Batches come from the decoder and not from the table.
    pub decoding: AtomicBool,
    /// Events were erased that are in no batch yet, so the decoder may still bring them.
    pub erased_unbatched: AtomicBool,
    /// The end of the latest commit that emitted.
    pub commit_lsn: AtomicU64,
    /// The oldest WAL that the decoder's slot holds, or 0.
    pub restart_lsn: AtomicU64,
    pub end_position: AtomicI64,
    pub batch_stored: Broadcast,
    /// Why the keeper does not run.
    pub keeper_problem: Note,
    /// Why the decoder does not.
    pub decoder_problem: Note,
}

thread_local! {
    static REGISTRY: Cell<Option<&'static Registry>> = const { Cell::new(None) };
}

impl Registry {
    /// `None` unless the library was preloaded.
    pub fn get() -> Option<&'static Self> {
        REGISTRY.get()
    }

    pub fn install(&'static self) {
        REGISTRY.set(Some(self));
    }

    pub fn database(&self, oid: Oid) -> Option<&Database> {
        self.databases.iter().find(|database| database.oid.load(SeqCst) == oid.to_u32())
    }

    pub fn request_look(&self, oid: Option<Oid>) {
        let wanted = oid.map_or(EVERY_DATABASE, Oid::to_u32);
        if self.request.compare_exchange(0, wanted, SeqCst, SeqCst).is_err_and(|other| other != wanted) {
            self.request.store(EVERY_DATABASE, SeqCst);
        }
        self.launcher.wake();
    }

    /// Says of each database whether a look at it was asked for since the last call.
    pub fn take_requests(&self) -> impl Fn(Oid) -> bool + use<> {
        let request = self.request.swap(0, SeqCst);
        move |oid| request == EVERY_DATABASE || request == oid.to_u32()
    }
}

impl Database {
    pub fn current() -> Option<&'static Self> {
        Registry::get()?.database(pg::current_database())
    }

    /// Wakes whichever worker is to find a new commit.
    pub fn wake_reader(&self) {
        let reader = if self.decoding.load(SeqCst) { &self.decoder } else { &self.keeper };
        reader.wake();
    }

    pub fn retained_wal_bytes(&self) -> u64 {
        match self.restart_lsn.load(SeqCst) {
            restart if restart != 0 && self.decoder.pid().is_some() => pg::wal::inserted().saturating_sub(restart),
            _ => 0,
        }
    }
}
