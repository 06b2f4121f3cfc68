//! Inserts and scans that skip the executor, and the duties that come with that.

use std::ffi::CStr;
use std::ops::Range;
use std::ptr::null_mut;

use pgrx::PgMemoryContexts;
use pgrx::pg_sys::{self, Oid};

use super::row::{Datums, Row, Value, column_types};

#[derive(Clone, Copy)]
pub enum Access {
    Read,
    Write,
}

/// An open table. Its lock stays until the transaction ends.
pub struct Table {
    relation: pg_sys::Relation,
    types: &'static [Oid],
}

/// Raises an error unless the relation is a logged heap table with just those columns.
///
/// # Safety
/// The relation must be open.
pub(super) unsafe fn check_layout(relation: pg_sys::Relation, types: &[Oid]) {
    // SAFETY: An open relation has its class row and its descriptor.
    unsafe {
        let class = &*(*relation).rd_rel;
        let fault = if class.relam != pg_sys::HEAP_TABLE_AM_OID {
            "is not a heap table"
        } else if class.relpersistence as u8 != pg_sys::RELPERSISTENCE_PERMANENT {
            "is unlogged, so a crash would lose its events"
        } else if !column_types((*relation).rd_att).eq(types.iter().copied()) {
            "has other columns than it should"
        } else {
            return;
        };
        super::refuse_damaged(format!("The table {:?} {fault}.", CStr::from_ptr(class.relname.data.as_ptr())));
    }
}

impl Table {
    pub fn open(oid: Oid, access: Access, types: &'static [Oid]) -> Self {
        let lock = match access {
            Access::Read => pg_sys::AccessShareLock,
            Access::Write => pg_sys::RowExclusiveLock,
        };
        // SAFETY: It raises an error for an OID that is no table.
        unsafe {
            let relation = pg_sys::table_open(oid, lock as i32);
            check_layout(relation, types);
            Self { relation, types }
        }
    }

    pub fn blocks(&self) -> i64 {
        // SAFETY: The relation is open.
        unsafe { pg_sys::RelationGetNumberOfBlocksInFork(self.relation, pg_sys::ForkNumber::MAIN_FORKNUM) }.into()
    }

    /// Appends a row, maintains every index, and returns the row's block.
    pub fn insert(&self, row: &[Value]) -> i64 {
        let mut row = Datums::new(row, self.types);
        // SAFETY: The values fit the checked columns of an open heap table.
        unsafe {
            let tuple =
                pg_sys::heap_form_tuple((*self.relation).rd_att, row.values.as_mut_ptr(), row.nulls.as_mut_ptr());
            // Without the free space map, a backend's rows go into ever later blocks.
            let options = pg_sys::TABLE_INSERT_SKIP_FSM as i32;
            pg_sys::heap_insert(self.relation, tuple, pg_sys::GetCurrentCommandId(true), options, null_mut());
            if (*(*self.relation).rd_rel).relhasindex {
                self.index(tuple);
            }
            let block = pgrx::itemptr::item_pointer_get_block_number(&(*tuple).t_self);
            pg_sys::heap_freetuple(tuple);
            block.into()
        }
    }

    /// # Safety
    /// The tuple must have just been inserted into this table.
    unsafe fn index(&self, tuple: pg_sys::HeapTuple) {
        // SAFETY: This is the sequence that COPY and logical replication use.
        unsafe {
            let executor = pg_sys::CreateExecutorState();
            let caller = pg_sys::MemoryContextSwitchTo((*executor).es_query_cxt);
            let mut target: pg_sys::ResultRelInfo = std::mem::zeroed();
            pg_sys::InitResultRelInfo(&mut target, self.relation, 0, null_mut(), 0);
            pg_sys::ExecOpenIndices(&mut target, false);
            let slot = pg_sys::MakeSingleTupleTableSlot((*self.relation).rd_att, &raw const pg_sys::TTSOpsHeapTuple);
            pg_sys::ExecStoreHeapTuple(tuple, slot, false);
            (*slot).tts_tableOid = (*self.relation).rd_id;
            #[cfg(feature = "pg15")]
            pg_sys::ExecInsertIndexTuples(&mut target, slot, executor, false, false, null_mut(), null_mut());
            #[cfg(not(feature = "pg15"))]
            pg_sys::ExecInsertIndexTuples(&mut target, slot, executor, false, false, null_mut(), null_mut(), false);
            pg_sys::ExecDropSingleTupleTableSlot(slot);
            pg_sys::ExecCloseIndices(&mut target);
            pg_sys::MemoryContextSwitchTo(caller);
            pg_sys::FreeExecutorState(executor);
        }
    }

    /// Visits the rows in those blocks that are committed by now, whatever the isolation level.
    pub fn scan(&self, blocks: Range<i64>, mut visit: impl FnMut(&Row, i64)) {
        let count = blocks.end.min(self.blocks()) - blocks.start;
        if count <= 0 {
            return;
        }
        let flags = pg_sys::ScanOptions::SO_TYPE_SEQSCAN | pg_sys::ScanOptions::SO_ALLOW_PAGEMODE;
        let mut row_memory = PgMemoryContexts::new("outbox row");
        // SAFETY: The blocks exist, and each tuple stays pinned until the next is asked for.
        unsafe {
            let snapshot = pg_sys::RegisterSnapshot(pg_sys::GetLatestSnapshot());
            let scan = pg_sys::heap_beginscan(self.relation, snapshot, 0, null_mut(), null_mut(), flags);
            pg_sys::heap_setscanlimits(scan, blocks.start as u32, count as u32);
            while let Some(tuple) = pg_sys::heap_getnext(scan, pg_sys::ScanDirection::ForwardScanDirection).as_mut() {
                let block = pgrx::itemptr::item_pointer_get_block_number(&tuple.t_self);
                row_memory.switch_to(|_| visit(&Row::new(tuple, (*self.relation).rd_att, self.types), block.into()));
                row_memory.reset();
            }
            pg_sys::heap_endscan(scan);
            pg_sys::UnregisterSnapshot(snapshot);
        }
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            // SAFETY: The relation is open, and is not used again.
            unsafe { pg_sys::table_close(self.relation, pg_sys::NoLock as i32) }
        }
    }
}
