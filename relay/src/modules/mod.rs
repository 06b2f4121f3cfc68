//! Runs WebAssembly modules on events, one call an event, so that a trap names its event.
//!
//! The chain fails closed: an event comes out as records only when every module for its type has seen it.

mod bindings;
mod chain;
mod compiler;
mod fault;
mod instance;
mod limits;
mod log;
mod lookups;
mod records;
mod sandbox;
mod slice;
pub mod trial;
mod wasi;
mod worker;

pub use chain::Chain;
pub use limits::Limits;
pub use lookups::Lookups;

use crate::core::failure::Failure;
use crate::record::Record;

#[derive(Debug)]
pub enum Outcome<'a> {
    /// No module applies to the event.
    Untouched,
    /// None, if a module dropped the event.
    Records(Vec<Record<'a>>),
    /// A module rejected the event, or failed on it at every try.
    Failed(Failure),
    /// A module cannot load or a lookup cannot run, for this reason. The event is not to blame.
    Wait(String),
}
