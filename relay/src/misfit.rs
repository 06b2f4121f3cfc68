//! A fault in the set-up, which no waiting mends. At start-up it ends the relay at once.

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Misfit(pub String);
