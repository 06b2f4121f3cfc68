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

/// Flushes every record that has been inserted.
pub fn flush_all() {
    let position = inserted();
    // SAFETY: A plain global.
    let segment_bytes = unsafe { pg_sys::wal_segment_size } as u64;
    // When the last record has filled its page, the position is past the next page's header, where no record ends.
    let (unit, header) = if position % segment_bytes < pg_sys::XLOG_BLCKSZ.into() {
        (segment_bytes, size_of::<pg_sys::XLogLongPageHeaderData>())
    } else {
        (pg_sys::XLOG_BLCKSZ.into(), size_of::<pg_sys::XLogPageHeaderData>())
    };
    flush(if position % unit == header as u64 { position - header as u64 } else { position });
}

/// Commits made meanwhile do not wait for the disk.
pub fn unflushed<T>(work: impl FnOnce() -> T) -> T {
    let off = pg_sys::SyncCommitLevel::SYNCHRONOUS_COMMIT_OFF as i32;
    // SAFETY: A plain global. An error in between ends the worker.
    unsafe {
        let before = (&raw mut pg_sys::synchronous_commit).replace(off);
        let result = work();
        pg_sys::synchronous_commit = before;
        result
    }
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
