//! The outbox extension: `emit()`, and the workers that turn commits into batches.

mod consumers;
mod decoder;
mod emit;
mod erase;
mod keeper;
mod launcher;
mod layout;
mod modules;
mod pace;
mod pg;
mod registry;
mod relay_support;
mod replay;
mod settings;
mod tracing;

pgrx::pg_module_magic!();
include!(concat!(env!("OUT_DIR"), "/schema.rs"));
