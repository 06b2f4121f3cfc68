//! The trace context of events that triggers make, which have no caller to pass headers. Only SQL reads it.

use std::ffi::CString;

use pgrx::guc::{GucContext, GucFlags, GucRegistry, GucSetting};

static TRACEPARENT: GucSetting<Option<CString>> = GucSetting::<Option<CString>>::new(Some(c""));

pub fn define_settings() {
    GucRegistry::define_string_guc(
        c"outbox.traceparent",
        c"The traceparent header of events from captured and adopted tables.",
        c"",
        &TRACEPARENT,
        GucContext::Userset,
        GucFlags::default(),
    );
}
