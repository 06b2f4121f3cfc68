//! The WIT world as Rust. Parameters borrow, so an event is copied once: into the module's memory.

wasmtime::component::bindgen!({
    path: "../guest-sdk/wit",
    ownership: Borrowing { duplicate_if_necessary: true },
    imports: { default: trappable },
});

pub use exports::outbox::module::transformer::{Change, Event as Input, HeaderParam, Output};
pub use outbox::module::host::{self, Level};
