//! The settings of the Kafka clients.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use rdkafka::ClientConfig;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::BaseConsumer;
use rdkafka::error::KafkaError;
use rdkafka::producer::BaseProducer;

use super::complaints::Complaints;
use super::partitioner;
use crate::text_file::read_secret;

/// librdkafka's other names for the properties that the relay sets or checks. It applies properties in no order.
const ALIASES: &[(&str, &str)] = &[
    ("auto.commit.enable", "enable.auto.commit"),
    ("compression.codec", "compression.type"),
    ("delivery.timeout.ms", "message.timeout.ms"),
    ("max.in.flight.requests.per.connection", "max.in.flight"),
    ("message.send.max.retries", "retries"),
    ("metadata.broker.list", "bootstrap.servers"),
    ("queue.buffering.max.ms", "linger.ms"),
    ("request.required.acks", "acks"),
    ("sasl.mechanisms", "sasl.mechanism"),
];

/// The promises depend on these, so `-X` may give them only the values listed.
const RESERVED: &[(&str, &[&str])] = &[
    ("acks", &["all", "-1"]),
    ("allow.auto.create.topics", &["false"]),
    ("auto.offset.reset", &[]),
    ("bootstrap.servers", &[]),
    ("delivery.report.only.error", &[]),
    ("enable.auto.commit", &["false"]),
    ("enable.gapless.guarantee", &[]),
    ("enable.idempotence", &["true"]),
    ("group.id", &[]),
    ("isolation.level", &[]),
    ("max.in.flight", &[]),
    ("message.timeout.ms", &[]),
    ("partitioner", partitioner::NAMES),
    ("queuing.strategy", &[]),
    ("retries", &[]),
    // It would deliver to a mock inside the client.
    ("test.mock.num.brokers", &[]),
    ("topic.blacklist", &[]),
    ("transactional.id", &[]),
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
    /// A librdkafka setting whose value is in a file, such as sasl.password; may be repeated
    #[arg(long, value_name = "PROPERTY=FILE")]
    kafka_secret: Vec<String>,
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
        // Some complaints are only logged, and at this level.
        if !tracing::enabled!(tracing::Level::DEBUG) {
            config.set_log_level(RDKafkaLogLevel::Info);
        }
        for (name, value) in defaults {
            config.set(*name, *value);
        }
        config.extend(self.user_settings()?);
        config.set("bootstrap.servers", self.brokers.join(",")).set("allow.auto.create.topics", "false");
        match config.create_native_config() {
            Err(KafkaError::ClientConfig(_, reason, name, _)) => bail!("-X {name} is refused: {reason}"),
            created => Ok(created.map(|_| config)?),
        }
    }

    /// For partitions that are assigned by hand. The client wants a group even so, and never joins it.
    pub(super) fn consumer(
        &self,
        group: &str,
        isolation: &str,
        defaults: &[(&str, &str)],
    ) -> Result<BaseConsumer<Complaints>> {
        let mut config = self.client_config(&[&[("fetch.wait.max.ms", "20")], defaults].concat())?;
        config.set("group.id", group).set("enable.auto.commit", "false").set("auto.offset.reset", "earliest");
        Ok(config.set("isolation.level", isolation).create_with_context(Complaints::default())?)
    }

    /// Finds what only a client's creation finds, such as an unreadable certificate. It connects to nothing.
    pub fn check(&self) -> Result<()> {
        let mut config = self.client_config(&[("enable.idempotence", "true")])?;
        let client =
            config.remove("bootstrap.servers").create_with_context::<_, BaseProducer<_>>(Complaints::default());
        client.map(drop).context("the Kafka settings are refused")
    }

    /// Parsed here and not by clap, whose errors would quote a password.
    fn user_settings(&self) -> Result<BTreeMap<String, String>> {
        let plain = self.properties.iter().map(|pair| (pair, false));
        let (mut settings, mut spellings) = (BTreeMap::new(), BTreeMap::new());
        for (pair, is_in_file) in plain.chain(self.kafka_secret.iter().map(|pair| (pair, true))) {
            let (spelling, value) = pair
                .split_once('=')
                .map(|(spelling, value)| (spelling.trim(), value))
                .filter(|(spelling, _)| !spelling.contains([' ', ':']))
                .context("-X takes PROPERTY=VALUE, and --kafka-secret PROPERTY=FILE")?;
            let name = canonical(spelling);
            // The path is not shown, in case it is the secret itself.
            ensure!(!is_in_file || Path::new(value).exists(), "the file of --kafka-secret {name} does not exist");
            let value = if is_in_file { read_secret(Path::new(value))? } else { value.to_owned() };
            check_reserved(name, &value).with_context(|| format!("-X {spelling} is refused"))?;
            if let Some(other) = spellings.insert(name, spelling).filter(|&other| other != spelling) {
                bail!("-X {other} and -X {spelling} are one property; give only one");
            }
            settings.insert(name.to_owned(), value);
        }
        // librdkafka would only warn, and go on in the clear.
        let protocol = settings.get("security.protocol").map(|protocol| protocol.to_lowercase()).unwrap_or_default();
        for (layer, protocols) in [("ssl", "ssl or sasl_ssl"), ("sasl", "sasl_ssl or sasl_plaintext")] {
            let unused =
                settings.keys().find(|name| name.split('.').next() == Some(layer) && !protocol.contains(layer));
            if let Some(name) = unused {
                bail!("-X {name} has no effect unless -X security.protocol is {protocols}");
            }
        }
        Ok(settings)
    }
}

fn canonical(spelling: &str) -> &str {
    let name = spelling.strip_prefix("kafka.").unwrap_or(spelling);
    // A topic's property may have this prefix, but a few global ones have it in their names.
    let is_global = name.starts_with("topic.metadata.") || name == "topic.blacklist";
    let name = if is_global { name } else { name.trim_start_matches("topic.") };
    ALIASES.iter().find(|(alias, _)| *alias == name).map_or(name, |(_, name)| name)
}

fn check_reserved(name: &str, value: &str) -> Result<()> {
    match RESERVED.iter().find(|(reserved, _)| *reserved == name) {
        Some(_) if name == "bootstrap.servers" => bail!("use --brokers"),
        Some((_, [])) => bail!("the relay's guarantees depend on its own value"),
        Some((_, allowed)) if !allowed.iter().any(|allowed| allowed.eq_ignore_ascii_case(value)) => {
            bail!("the relay's guarantees need {}", allowed.join(" or "))
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn configured(properties: &[&str]) -> Result<ClientConfig, String> {
        let properties = properties.iter().map(|&property| property.to_owned()).collect();
        let options = KafkaOptions { brokers: Vec::new(), properties, kafka_secret: Vec::new() };
        options.client_config(&[("linger.ms", "0"), ("partitioner", "murmur2")]).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn no_spelling_sets_what_the_guarantees_depend_on() {
        for pair in [
            "acks=1",
            "request.required.acks=0",
            "enable.idempotence=false",
            "transactional.id=mine",
            "message.send.max.retries=1",
            "delivery.timeout.ms=1",
            "auto.commit.enable=true",
            "metadata.broker.list=other",
            "max.in.flight.requests.per.connection=5",
            "partitioner=random",
            "test.mock.num.brokers=1",
        ] {
            for prefix in ["", " ", "kafka.", "topic.", "kafka.topic.", "topic.topic."] {
                let error = configured(&[&format!("{prefix}{pair}")]).map(drop).unwrap_err();
                let causes = ["guarantees", "--brokers", "No such configuration property"];
                assert!(causes.iter().any(|cause| error.contains(cause)), "{prefix}{pair}: {error}");
            }
        }
        assert!(
            configured(&["acks=all", "enable.idempotence=true", "topic.metadata.refresh.interval.ms=9000"]).is_ok()
        );
    }

    #[test]
    fn an_alias_replaces_the_relays_default() {
        let config = configured(&["queue.buffering.max.ms=7", "topic.partitioner=fnv1a"]).unwrap();
        assert_eq!([config.get("linger.ms"), config.get("partitioner")], [Some("7"), Some("fnv1a")]);
        let error = configured(&["linger.ms=1", "queue.buffering.max.ms=7"]).map(drop).unwrap_err();
        assert!(error.contains("are one property"), "{error}");
    }

    #[test]
    fn credentials_are_neither_ignored_nor_shown() {
        for (properties, cause) in [
            (&["sasl.password=hunter2"][..], "unless -X security.protocol is sasl_ssl"),
            (&["security.protocol=sasl_plaintext", "ssl.key.password=hunter2"], "security.protocol is ssl"),
            (&["sasl.password:hunter2=="], "PROPERTY=VALUE"),
            (&["security.protocol=SASL_SSL", "sasl.pasword=hunter2"], "No such configuration property"),
        ] {
            let error = configured(properties).map(drop).unwrap_err();
            assert!(error.contains(cause) && !error.contains("hunter2"), "{error}");
        }
    }
}
