//! Logical decoding inside a worker, with this library as the output plugin.

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr::null_mut;

use pgrx::pg_sys::{self, Oid};
use pgrx::{PgMemoryContexts, PgSqlErrorCode, pg_guard};

use super::row::Row;
use super::{catalog, table, wal, worker};

// pgrx lacks the first. It wraps the others in Rust functions, and PostgreSQL must get the C ones.
unsafe extern "C-unwind" {
    fn LogicalDecodingProcessRecord(context: *mut pg_sys::LogicalDecodingContext, reader: *mut pg_sys::XLogReaderState);
    fn wal_segment_open(
        reader: *mut pg_sys::XLogReaderState,
        segment: pg_sys::XLogSegNo,
        timeline: *mut pg_sys::TimeLineID,
    );
    fn wal_segment_close(reader: *mut pg_sys::XLogReaderState);
}

pub trait SlotConsumer {
    fn holds_wal_from(&mut self, lsn: u64);
    /// Every transaction that commits from now on will be decoded.
    fn consistent(&mut self);
    /// A row for a partition in the extension's schema, of a transaction that committed.
    fn insert(&mut self, xid: u32, insert: &Insert);
    fn commit(&mut self, xid: u32);
    /// Must return once the WAL is flushed that far.
    fn await_wal(&mut self, needed: u64);
}

pub struct Insert<'a> {
    pub table: &'a [u8],
    relation: pg_sys::Relation,
    tuple: pg_sys::HeapTuple,
}

impl Insert<'_> {
    pub fn row(&self, types: &'static [Oid]) -> Row<'_> {
        // SAFETY: The tuple is of that relation. Both, and the memory context, last for the callback.
        unsafe {
            table::check_layout(self.relation, types);
            Row::new(self.tuple, (*self.relation).rd_att, types)
        }
    }
}

thread_local! {
    static CONSUMER: RefCell<Option<Box<dyn SlotConsumer>>> = const { RefCell::new(None) };
    static SCHEMA: Cell<Oid> = const { Cell::new(Oid::INVALID) };
    static ROW_MEMORY: Cell<pg_sys::MemoryContext> = const { Cell::new(null_mut()) };
}

fn consumer(call: impl FnOnce(&mut dyn SlotConsumer)) {
    CONSUMER.with_borrow_mut(|consumer| call(consumer.as_deref_mut().expect("only the decoder loads the plugin")));
}

/// A temporary slot, which goes with the process.
pub struct Slot(*mut pg_sys::LogicalDecodingContext);

impl Slot {
    /// Waits for every transaction that is writing now.
    pub fn create(name: &str, slot_consumer: Box<dyn SlotConsumer>) -> Self {
        let name = CString::new(name).expect("a slot's name holds no NUL");
        CONSUMER.set(Some(slot_consumer));
        SCHEMA.set(worker::transaction(catalog::schema));
        let mut routine = pg_sys::XLogReaderRoutine {
            page_read: Some(read_page),
            segment_open: Some(wal_segment_open),
            segment_close: Some(wal_segment_close),
        };
        let persistency = pg_sys::ReplicationSlotPersistency::RS_TEMPORARY;
        // SAFETY: This is the sequence that a walsender uses, outside a transaction as there.
        unsafe {
            pg_sys::MemoryContextSwitchTo(pg_sys::TopMemoryContext);
            let row_memory = PgMemoryContexts::new("outbox row");
            ROW_MEMORY.set(row_memory.value());
            std::mem::forget(row_memory);
            // The wait for other transactions is a wait for their locks.
            let (context, source) = (pg_sys::GucContext::PGC_SUSET, pg_sys::GucSource::PGC_S_OVERRIDE);
            pg_sys::SetConfigOption(c"lock_timeout".as_ptr(), c"0".as_ptr(), context, source);
            pg_sys::CheckLogicalDecodingRequirements();
            #[cfg(any(feature = "pg15", feature = "pg16"))]
            pg_sys::ReplicationSlotCreate(name.as_ptr(), true, persistency, false);
            #[cfg(not(any(feature = "pg15", feature = "pg16")))]
            pg_sys::ReplicationSlotCreate(name.as_ptr(), true, persistency, false, false, false);
            let plugin = c"outbox".as_ptr();
            let slot =
                Self(pg_sys::CreateInitDecodingContext(plugin, null_mut(), false, 0, &mut routine, None, None, None));
            slot.report_restart_point();
            pg_sys::DecodingContextFindStartpoint(slot.0);
            consumer(|consumer| consumer.consistent());
            slot
        }
    }

    /// Waits for the next WAL record and decodes it. Returns the position after it.
    pub fn decode_record(&mut self) -> u64 {
        pgrx::check_for_interrupts!();
        // SAFETY: The context and its reader live as long as the process.
        unsafe {
            let (context, reader, mut error) = (self.0, (*self.0).reader, null_mut());
            let Some(record) = pg_sys::XLogReadRecord(reader, &mut error).as_ref() else {
                pgrx::error!("cannot read the WAL: {:?}", error.as_ref().map(|text| CStr::from_ptr(text)));
            };
            let may_be_restart_point = u32::from(record.xl_rmid) == pg_sys::RmgrIds::RM_STANDBY_ID;
            pg_sys::ffi::pg_guard_ffi_boundary(|| LogicalDecodingProcessRecord(context, reader));
            // The slot is never read again, so all that was read counts as confirmed.
            if may_be_restart_point {
                pg_sys::LogicalConfirmReceivedLocation((*reader).EndRecPtr);
                self.report_restart_point();
            }
            (*reader).EndRecPtr
        }
    }

    fn report_restart_point(&self) {
        // SAFETY: This process owns the slot, and nobody else moves it.
        let restart = unsafe { (*(*self.0).slot).data.restart_lsn };
        consumer(|consumer| consumer.holds_wal_from(restart));
    }
}

/// PostgreSQL's reader would wait by polling, with our output unsent.
#[pg_guard]
unsafe extern "C-unwind" fn read_page(
    reader: *mut pg_sys::XLogReaderState,
    page: pg_sys::XLogRecPtr,
    length: c_int,
    record: pg_sys::XLogRecPtr,
    buffer: *mut c_char,
) -> c_int {
    let needed = page + length as u64;
    if wal::flushed() < needed {
        consumer(|consumer| consumer.await_wal(needed));
    }
    // SAFETY: The arguments are PostgreSQL's own.
    unsafe { pg_sys::read_local_xlog_page(reader, page, length, record, buffer) }
}

pub(super) fn init_plugin(callbacks: &mut pg_sys::OutputPluginCallbacks) {
    if SCHEMA.get() == Oid::INVALID {
        super::refuse(
            PgSqlErrorCode::ERRCODE_FEATURE_NOT_SUPPORTED,
            "the output plugin \"outbox\" works only in the outbox's own decoder",
            "It has no output for a replication connection.",
            "Read events from Kafka, or from outbox.events.",
        );
    }
    callbacks.begin_cb = Some(begin);
    callbacks.change_cb = Some(change);
    callbacks.commit_cb = Some(commit);
}

unsafe extern "C-unwind" fn begin(_: *mut pg_sys::LogicalDecodingContext, _: *mut pg_sys::ReorderBufferTXN) {}

#[pg_guard]
unsafe extern "C-unwind" fn change(
    _context: *mut pg_sys::LogicalDecodingContext,
    transaction: *mut pg_sys::ReorderBufferTXN,
    relation: pg_sys::Relation,
    change: *mut pg_sys::ReorderBufferChange,
) {
    // SAFETY: PostgreSQL passes an open relation, the top transaction, and for an insert its new tuple.
    unsafe {
        let class = &*(*relation).rd_rel;
        if (*change).action != pg_sys::ReorderBufferChangeType::REORDER_BUFFER_CHANGE_INSERT
            || class.relnamespace != SCHEMA.get()
            || !class.relispartition
        {
            return;
        }
        #[cfg(any(feature = "pg15", feature = "pg16"))]
        let tuple = &raw mut (*(*change).data.tp.newtuple).tuple;
        #[cfg(not(any(feature = "pg15", feature = "pg16")))]
        let tuple = (*change).data.tp.newtuple;
        let insert = Insert { table: CStr::from_ptr(class.relname.data.as_ptr()).to_bytes(), relation, tuple };
        let caller = pg_sys::MemoryContextSwitchTo(ROW_MEMORY.get());
        consumer(|consumer| consumer.insert((*transaction).xid.into_inner(), &insert));
        pg_sys::MemoryContextSwitchTo(caller);
        pg_sys::MemoryContextReset(ROW_MEMORY.get());
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn commit(
    _context: *mut pg_sys::LogicalDecodingContext,
    transaction: *mut pg_sys::ReorderBufferTXN,
    _lsn: pg_sys::XLogRecPtr,
) {
    // SAFETY: PostgreSQL passes a valid transaction.
    let xid = unsafe { (*transaction).xid };
    consumer(|consumer| consumer.commit(xid.into_inner()));
}
