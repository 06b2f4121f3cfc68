//! The `outbox.*` settings.

use std::ffi::CStr;

use pgrx::guc::{GucContext, GucFlags, GucRegistry, GucSetting};

pub static WORKERS: GucSetting<bool> = GucSetting::<bool>::new(true);
pub static RETENTION_SECONDS: GucSetting<i32> = GucSetting::<i32>::new(7 * 24 * 60 * 60);
/// A default broker takes 1,048,588 bytes.
pub static MAX_EVENT_BYTES: GucSetting<i32> = GucSetting::<i32>::new(1_000_000);
/// These two are read by sql/31_upkeep.sql.
static MAX_RETAINED_KB: GucSetting<i32> = GucSetting::<i32>::new(10 << 20);
static ARCHIVE: GucSetting<bool> = GucSetting::<bool>::new(false);
static SEGMENT_KB: GucSetting<i32> = GucSetting::<i32>::new(128 << 10);
static MAX_SLOT_WAL_KB: GucSetting<i32> = GucSetting::<i32>::new(128 << 10);

pub fn segment_bytes() -> i64 {
    i64::from(SEGMENT_KB.get()) << 10
}

pub fn max_slot_wal_bytes() -> u64 {
    u64::from(MAX_SLOT_WAL_KB.get().unsigned_abs()) << 10
}

pub fn define() {
    GucRegistry::define_bool_guc(
        c"outbox.workers",
        c"Runs the workers that turn commits into batches for the relay.",
        c"",
        &WORKERS,
        GucContext::Sighup,
        GucFlags::default(),
    );
    GucRegistry::define_int_guc(
        c"outbox.max_event_bytes",
        c"The largest Kafka record, with key and headers, that an event may make.",
        c"",
        &MAX_EVENT_BYTES,
        1 << 10,
        64 << 20,
        GucContext::Suset,
        GucFlags::UNIT_BYTE,
    );
    define_for_workers(
        c"outbox.retention",
        c"How long delivered events stay.",
        &RETENTION_SECONDS,
        0,
        GucFlags::UNIT_S,
    );
    define_for_workers(
        c"outbox.max_retained_size",
        c"How much disk delivered events may take, whatever their age. -1 is no limit.",
        &MAX_RETAINED_KB,
        -1,
        GucFlags::UNIT_KB,
    );
    GucRegistry::define_bool_guc(
        c"outbox.archive",
        c"Detaches old partitions of outbox.events instead of dropping them.",
        c"",
        &ARCHIVE,
        GucContext::Sighup,
        GucFlags::default(),
    );
    define_for_workers(
        c"outbox.segment_size",
        c"The size at which outbox.events gets a new partition.",
        &SEGMENT_KB,
        64,
        GucFlags::UNIT_KB,
    );
    define_for_workers(
        c"outbox.max_slot_wal",
        c"How much WAL the decoder's slot may hold before it is given up.",
        &MAX_SLOT_WAL_KB,
        1 << 10,
        GucFlags::UNIT_KB,
    );
}

pub fn define_for_workers(
    name: &'static CStr,
    help: &'static CStr,
    setting: &'static GucSetting<i32>,
    min: i32,
    unit: GucFlags,
) {
    GucRegistry::define_int_guc(name, help, c"", setting, min, i32::MAX, GucContext::Sighup, unit);
}
