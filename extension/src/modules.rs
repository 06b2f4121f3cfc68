//! Checks a module at upload. The bytes are only parsed: nothing here runs them.

use pgrx::guc::{GucContext, GucFlags, GucRegistry, GucSetting};
use pgrx::pg_sys::panic::ErrorReport;
use pgrx::prelude::*;

static MAX_MODULE_BYTES: GucSetting<i32> = GucSetting::<i32>::new(64 << 20);

pub fn define_settings() {
    GucRegistry::define_int_guc(
        c"outbox.max_module_bytes",
        c"The size of the largest module that upload_module() accepts.",
        c"",
        &MAX_MODULE_BYTES,
        1024,
        512 << 20,
        GucContext::Suset,
        GucFlags::UNIT_BYTE,
    );
}

#[pg_extern(sql = false)]
fn check_module(wasm: Option<&[u8]>) {
    let limit = MAX_MODULE_BYTES.get();
    let (code, detail, hint) = match wasm {
        None => {
            (PgSqlErrorCode::ERRCODE_NULL_VALUE_NOT_ALLOWED, "It is NULL.".into(), "Pass the bytes of a .wasm file.")
        }
        Some(wasm) if wasm.len() > limit as usize => (
            PgSqlErrorCode::ERRCODE_PROGRAM_LIMIT_EXCEEDED,
            format!("It has {} bytes, and the limit is {limit}.", wasm.len()),
            "Build it in release mode, or raise outbox.max_module_bytes.",
        ),
        Some(wasm) => match outbox_component::to_component(wasm) {
            Ok(_) => return,
            Err(error) => (
                PgSqlErrorCode::ERRCODE_INVALID_PARAMETER_VALUE,
                // The reason may quote names from the module.
                format!("Checking it showed that {:.1000}.", format!("{error:#}").replace(char::is_control, " ")),
                "Upload the file that \"outbox module build\" makes, or a component of the world outbox:module/module.",
            ),
        },
    };
    ErrorReport::new(code, "the module cannot be stored", pgrx::function_name!())
        .set_detail(detail)
        .set_hint(hint)
        .report(PgLogLevel::ERROR);
}
