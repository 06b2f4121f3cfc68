//! What the producer hears of the records that it has sent.

use std::sync::OnceLock;

use rdkafka::ClientContext;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::{DeliveryResult, Message};
use rdkafka::producer::ProducerContext;

use super::complaints::Complaints;

#[derive(Default)]
pub struct Reports {
    pub(super) complaints: Complaints,
    pub(super) refusal: OnceLock<String>,
}

impl ClientContext for Reports {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        self.complaints.log(level, facility, message);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.complaints.error(error, reason);
    }
}

impl ProducerContext for Reports {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        let refusal = match result {
            Ok(record) if record.offset() >= 0 => return,
            // No broker answered for it. The client took it for stored because a later one was; see `gate`.
            Ok(record) => format!("Kafka did not confirm a record for {}", record.topic()),
            // This record and its topic are not to blame.
            Err((error, _)) if error.rdkafka_error_code() == Some(RDKafkaErrorCode::PurgeQueue) => {
                "Kafka did not take a record, and the rest were purged".into()
            }
            Err((error, record)) => format!("Kafka did not take a record for {}: {error}", record.topic()),
        };
        self.refusal.get_or_init(|| refusal);
    }
}
