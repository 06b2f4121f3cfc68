//! Everything that talks to Kafka.

mod admin;
mod audit;
mod complaints;
mod config;
mod gate;
mod metadata;
mod partitioner;
mod probe;
mod reports;
mod sink;
mod state;
mod topics;

pub use admin::{Admin, TopicOptions, creation_advice, is_compacted, setting};
pub use audit::Audit;
pub use config::{Delivery, KafkaOptions};
pub use probe::Probe;
pub use sink::{Destination, Sink};
pub use state::{StateReader, StateTopic};
pub use topics::{TopicLimits, Topics};

/// How long one question to a broker may take.
const REQUEST_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(5);
