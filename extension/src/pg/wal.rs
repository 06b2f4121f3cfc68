//! Positions in the write-ahead log.

use std::ptr::null_mut;
use std::slice;

use pgrx::pg_sys;

pub fn is_logical() -> bool {
    // SAFETY: A plain global.
    unsafe { pg_sys::wal_level >= pg_sys::WalLevel::WAL_LEVEL_LOGICAL as i32 }
}

pub fn inserted() -> u64 {
    // SAFETY: It only reads shared state.
    unsafe { pg_sys::GetXLogInsertRecPtr() }
}

pub fn flushed() -> u64 {
    // SAFETY: It only reads shared state.
    unsafe { pg_sys::GetFlushRecPtr(null_mut()) }
}

/// The position must be the end of a record.
pub fn flush(lsn: u64) {
    // SAFETY: It raises an error for a position that does not exist.
    unsafe { pg_sys::XLogFlush(lsn) }
}

pub fn own_commit_end() -> u64 {
    // SAFETY: A plain global.
    unsafe { pg_sys::XactLastCommitEnd }
}

pub fn log_standby_snapshot() {
    // SAFETY: Workers run only on a primary, and the decoder only with wal_level = logical.
    unsafe { pg_sys::LogStandbySnapshot() };
}

/// How far the required number of synchronous standbys have flushed: without limit if none is
/// required, and `None` if too few are connected.
pub fn on_standbys() -> Option<u64> {
    // SAFETY: The configuration is null or valid, and the array has `count` elements.
    unsafe {
        let Some(configuration) = pg_sys::SyncRepConfig.as_ref().filter(|_| pg_sys::max_wal_senders > 0) else {
            return Some(u64::MAX);
        };
        let mut standbys = null_mut();
        let count = pg_sys::SyncRepGetCandidateStandbys(&mut standbys) as usize;
        let mut flushed: Vec<u64> =
            slice::from_raw_parts(standbys, count).iter().map(|standby| standby.flush).collect();
        pg_sys::pfree(standbys.cast());
        flushed.sort_unstable();
        count.checked_sub(configuration.num_sync as usize).and_then(|index| flushed.get(index).copied())
    }
}
