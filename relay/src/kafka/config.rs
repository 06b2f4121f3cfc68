//! The settings of the Kafka clients.

use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail};
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::{ClientConfig, ClientContext};

/// The promises depend on these, so `-X` may not set them.
const RESERVED: [&str; 20] = [
    "acks",
    "request.required.acks",
    "enable.idempotence",
    "enable.gapless.guarantee",
    "max.in.flight",
    "max.in.flight.requests.per.connection",
    "transactional.id",
    "retries",
    "message.send.max.retries",
    "message.timeout.ms",
    "delivery.timeout.ms",
    "delivery.report.only.error",
    "queuing.strategy",
    "allow.auto.create.topics",
    "isolation.level",
    "group.id",
    "enable.auto.commit",
    "auto.offset.reset",
    "bootstrap.servers",
    "metadata.broker.list",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Delivery {
    ExactlyOnce,
    AtLeastOnce,
}

#[derive(Clone, clap::Args)]
pub struct KafkaOptions {
    /// Kafka's bootstrap brokers
    #[arg(long, value_name = "HOST:PORT", required = true, value_delimiter = ',')]
    pub brokers: Vec<String>,
    /// A librdkafka setting; may be repeated
    #[arg(short = 'X', long = "kafka", value_name = "PROPERTY=VALUE")]
    properties: Vec<String>,
}

impl KafkaOptions {
    /// The given defaults, then the user's settings.
    pub fn client_config(&self, defaults: &[(&str, &str)]) -> Result<ClientConfig> {
        let mut config = ClientConfig::new();
        config
            .set("client.id", "outbox")
            .set("socket.keepalive.enable", "true")
            .set("reconnect.backoff.max.ms", "1000");
        config.set("socket.nagle.disable", "true").set("enable.metrics.push", "false");
        for (name, value) in defaults {
            config.set(*name, *value);
        }
        // Parsed here and not by clap, whose errors would quote a password.
        for property in &self.properties {
            let (name, value) = property.split_once('=').context("-X takes PROPERTY=VALUE")?;
            let name = name.trim();
            let name = name.strip_prefix("kafka.").unwrap_or(name);
            if RESERVED.contains(&name.strip_prefix("topic.").unwrap_or(name)) {
                bail!("-X {name} is refused: the relay sets it, and its guarantees depend on that");
            }
            config.set(name, value);
        }
        config.set("bootstrap.servers", self.brokers.join(",")).set("allow.auto.create.topics", "false");
        match config.create_native_config() {
            Err(KafkaError::ClientConfig(_, reason, name, _)) => bail!("-X {name} is refused: {reason}"),
            created => Ok(created.map(|_| config)?),
        }
    }
}

/// Keeps a client's latest complaint, which says more than the time-out that follows from it.
#[derive(Clone, Default)]
pub struct Complaints(Arc<Mutex<Option<String>>>);

impl Complaints {
    pub fn explain(&self, problem: impl std::fmt::Display) -> String {
        match &*self.0.lock().expect("no holder of the lock panics") {
            Some(complaint) => format!("{problem}; the client last said: {complaint}"),
            None => problem.to_string(),
        }
    }

    pub fn set(&self, complaint: Option<&str>) {
        *self.0.lock().expect("no holder of the lock panics") = complaint.map(str::to_owned);
    }
}

impl ClientContext for Complaints {
    fn log(&self, _level: RDKafkaLogLevel, facility: &str, message: &str) {
        tracing::debug!("librdkafka: {facility} {message}");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        tracing::debug!("librdkafka: {error}: {reason}");
        if error.rdkafka_error_code() != Some(RDKafkaErrorCode::AllBrokersDown) {
            self.set(Some(reason));
        }
    }
}
