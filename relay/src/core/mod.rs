//! The rules for order, failure and resuming. Nothing here owns a socket or a clock.

pub mod breaker;
pub mod cursor;
pub mod failure;
pub mod holds;
pub mod sift;
#[cfg(test)]
mod simulation;
