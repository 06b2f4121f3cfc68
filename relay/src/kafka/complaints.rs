//! What a Kafka client says of its own accord, which its calls do not return.

use std::sync::{Arc, Mutex, MutexGuard};

use rdkafka::ClientContext;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::{DeliveryResult, ProducerContext};

/// Under TLS 1.3, a broker objects to a certificate after the handshake, which counts as a transport error.
const ALERT: &str = "SSL alert";

/// Keeps a client's latest complaint, which says more than the time-out that follows from it.
#[derive(Clone, Default)]
pub struct Complaints(Arc<Mutex<Option<Complaint>>>);

#[derive(Clone)]
struct Complaint {
    text: String,
    /// It is about a password, a certificate or an ACL.
    is_refusal: bool,
}

impl Complaints {
    fn latest(&self) -> MutexGuard<'_, Option<Complaint>> {
        self.0.lock().expect("no holder of the lock panics")
    }

    pub fn explain(&self, problem: impl std::fmt::Display) -> String {
        match &*self.latest() {
            Some(complaint) => format!("{problem}; the client last said: {}", complaint.text),
            None => problem.to_string(),
        }
    }

    pub fn set(&self, complaint: Option<&str>) {
        *self.latest() = complaint.map(|text| Complaint { text: text.to_owned(), is_refusal: false });
    }

    /// A refusal says more than the disconnections that follow it.
    fn note(&self, text: String, is_refusal: bool) {
        if is_refusal || !self.is_refusal() {
            *self.latest() = Some(Complaint { text, is_refusal });
        }
    }

    pub fn is_refusal(&self) -> bool {
        self.latest().as_ref().is_some_and(|complaint| complaint.is_refusal)
    }
}

impl ClientContext for Complaints {
    fn log(&self, _level: RDKafkaLogLevel, facility: &str, message: &str) {
        tracing::debug!("librdkafka: {facility} {message}");
        // Only this line names a topic that a transaction may not write to. The records just come back as purged.
        if facility == "ADDPARTS" && message.contains("authorization failed") {
            self.note(message.to_owned(), true);
        }
        // A broker that hangs up causes no error, only this line.
        if facility == "FAIL" {
            let mentions = |words: [&str; 2]| words.iter().any(|words| message.contains(words));
            let is_early = mentions(["in state SSL_HANDSHAKE", "in state APIVERSION_QUERY"]);
            if message.contains("ssl://") && is_early && mentions(["Disconnected", "Broken pipe"]) {
                let meaning =
                    "the broker hung up at the TLS handshake, as when a client certificate fails authentication";
                self.note(format!("{meaning}: {message}"), true);
            } else {
                self.note(message.to_owned(), message.contains(ALERT));
            }
        }
    }

    fn error(&self, error: KafkaError, reason: &str) {
        tracing::debug!("librdkafka: {error}: {reason}");
        let code = error.rdkafka_error_code();
        let is_refusal =
            matches!(code, Some(RDKafkaErrorCode::Authentication | RDKafkaErrorCode::SSL)) || reason.contains(ALERT);
        if code != Some(RDKafkaErrorCode::AllBrokersDown) {
            self.note(reason.to_owned(), is_refusal);
        }
    }
}

impl ProducerContext for Complaints {
    type DeliveryOpaque = ();

    fn delivery(&self, _result: &DeliveryResult<'_>, (): ()) {}
}
