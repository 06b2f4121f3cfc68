//! The symbols that PostgreSQL looks up in the library, other than plain SQL functions.

mod hooks;
mod shared_memory;

use pgrx::pg_sys::{self, Datum, FunctionCallInfo};
use pgrx::{pg_extern, pg_guard};

use super::{Arguments, slot, worker};
use crate::emit::{PayloadType, emit};
use crate::registry::{Database, Registry};
use crate::{consumers, decoder, keeper, launcher, modules, settings, tracing};

#[pg_guard]
pub extern "C-unwind" fn _PG_init() {
    settings::define();
    modules::define_settings();
    consumers::define_settings();
    tracing::define_settings();
    // SAFETY: The prefix is a C string. This makes a misspelt setting an error.
    unsafe { pg_sys::MarkGUCPrefixReserved(c"outbox".as_ptr()) };
    hooks::install_for_emit();
    // SAFETY: A plain global.
    if unsafe { pg_sys::process_shared_preload_libraries_in_progress } {
        shared_memory::install();
        hooks::install_for_workers();
        // pg_upgrade copies files that must not change, into a cluster where nothing else may use up xids or OIDs.
        // SAFETY: A plain global, set from the command line.
        if !unsafe { pg_sys::IsBinaryUpgrade } {
            worker::register_launcher();
        }
    }
}

#[pg_guard]
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn _PG_output_plugin_init(callbacks: *mut pg_sys::OutputPluginCallbacks) {
    // SAFETY: PostgreSQL passes a zeroed struct to fill.
    slot::init_plugin(unsafe { &mut *callbacks });
}

#[pg_guard]
#[unsafe(no_mangle)]
pub extern "C-unwind" fn outbox_launcher_main(_argument: Datum) {
    launcher::run(Registry::get().expect("workers start only when the library is preloaded"));
}

#[pg_guard]
#[unsafe(no_mangle)]
pub extern "C-unwind" fn outbox_keeper_main(argument: Datum) {
    let (oid, _) = worker::unpack(argument);
    let database = entry_of(oid);
    worker::start(&database.keeper, Some(oid));
    worker::noting_errors(&database.keeper_problem, "keeper", || keeper::run(database));
}

#[pg_guard]
#[unsafe(no_mangle)]
pub extern "C-unwind" fn outbox_decoder_main(argument: Datum) {
    let (oid, queue) = worker::unpack(argument);
    let database = entry_of(oid);
    worker::start(&database.decoder, Some(oid));
    worker::noting_errors(&database.decoder_problem, "decoder", || decoder::run(database, queue));
}

fn entry_of(oid: pg_sys::Oid) -> &'static Database {
    Registry::get().and_then(|registry| registry.database(oid)).unwrap_or_else(|| worker::exit())
}

/// Returns bytes, which are laid out like text, so that the id stays in the database's encoding.
fn call_emit(call: FunctionCallInfo, payload_type: PayloadType) -> Vec<u8> {
    // SAFETY: `emit` reads the arguments as sql/21_emit.sql declares them for that payload type.
    let arguments = unsafe { Arguments::new(call) };
    emit(&arguments, payload_type)
}

#[pg_extern(sql = false)]
fn emit_text(call: FunctionCallInfo) -> Vec<u8> {
    call_emit(call, PayloadType::Text)
}

#[pg_extern(sql = false)]
fn emit_json(call: FunctionCallInfo) -> Vec<u8> {
    call_emit(call, PayloadType::Json)
}

#[pg_extern(sql = false)]
fn emit_jsonb(call: FunctionCallInfo) -> Vec<u8> {
    call_emit(call, PayloadType::Jsonb)
}

#[pg_extern(sql = false)]
fn emit_bytes(call: FunctionCallInfo) -> Vec<u8> {
    call_emit(call, PayloadType::Bytea)
}

#[pg_extern(sql = false)]
fn emit_tombstone(call: FunctionCallInfo) -> Vec<u8> {
    call_emit(call, PayloadType::Tombstone)
}

#[pg_extern(sql = false)]
fn append_copy(call: FunctionCallInfo) {
    // SAFETY: It reads the arguments as sql/72_replay.sql declares them.
    crate::emit::append_copy(&unsafe { Arguments::new(call) });
}
