//! Finds out what a client may do in Kafka, without storing a record or fencing a relay.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::metadata::Metadata;
use rdkafka::producer::{BaseProducer, BaseRecord, DeliveryResult, Producer, ProducerContext};
use rdkafka::{ClientContext, Message, Offset, TopicPartitionList};

use super::REQUEST_TIMEOUT;
use super::complaints::Complaints;
use super::config::KafkaOptions;

/// Kafka's protocol has only -1, 0 and 1. A broker checks the ACLs first, and then refuses the request for this.
const INVALID_ACKS: &str = "2";
const PATIENCE: Duration = Duration::from_secs(15);
const POLL: Duration = Duration::from_millis(20);

#[derive(Default)]
struct Answers {
    complaints: Complaints,
    by_topic: Mutex<BTreeMap<String, RDKafkaErrorCode>>,
}

impl ClientContext for Answers {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        self.complaints.log(level, facility, message);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.complaints.error(error, reason);
    }
}

impl ProducerContext for Answers {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        if let Err((error, record)) = result
            && let Some(code) = error.rdkafka_error_code().filter(|&code| code != RDKafkaErrorCode::InvalidRequiredAcks)
        {
            self.by_topic.lock().expect("no holder of the lock panics").insert(record.topic().to_owned(), code);
        }
    }
}

pub struct Probe<'a> {
    options: &'a KafkaOptions,
    producer: BaseProducer<Answers>,
}

impl<'a> Probe<'a> {
    pub fn new(options: &'a KafkaOptions) -> Result<Self> {
        options.check()?;
        let mut config = options.client_config(&[])?;
        config.set("enable.idempotence", "false").set("acks", INVALID_ACKS).set("retries", "0");
        config.set("message.timeout.ms", PATIENCE.as_millis().to_string());
        Ok(Self { options, producer: config.create_with_context(Answers::default())? })
    }

    /// Of one topic, or of all that the client may see.
    pub fn metadata(&self, topic: Option<&str>) -> Result<Metadata> {
        self.producer.client().fetch_metadata(topic, REQUEST_TIMEOUT).map_err(|error| {
            self.producer.poll(POLL);
            anyhow!(self.producer.context().complaints.explain(format_args!("cannot reach Kafka: {error}")))
        })
    }

    /// The topics that would not take a record, each with the reason.
    pub fn unwritable(&self, topics: &[&str]) -> Result<BTreeMap<String, RDKafkaErrorCode>> {
        for topic in topics {
            self.producer.send(BaseRecord::<(), ()>::to(topic).partition(0)).map_err(|(error, _)| error)?;
        }
        self.producer.flush(2 * PATIENCE)?;
        Ok(std::mem::take(&mut self.producer.context().by_topic.lock().expect("no holder of the lock panics")))
    }

    pub fn read(&self, topic: &str) -> Result<Result<(), RDKafkaErrorCode>> {
        let consumer = self.options.consumer(topic, "read_committed", &[("enable.partition.eof", "true")])?;
        let mut assignment = TopicPartitionList::new();
        assignment.add_partition_offset(topic, 0, Offset::End)?;
        consumer.assign(&assignment)?;
        let deadline = Instant::now() + PATIENCE;
        while Instant::now() < deadline {
            match consumer.poll(POLL) {
                Some(Ok(_) | Err(KafkaError::PartitionEOF(_))) => return Ok(Ok(())),
                Some(Err(KafkaError::MessageConsumption(code @ RDKafkaErrorCode::TopicAuthorizationFailed))) => {
                    return Ok(Err(code));
                }
                _ => {}
            }
        }
        Ok(Err(RDKafkaErrorCode::OperationTimedOut))
    }

    /// `id` must not be a relay's, which this would fence.
    pub fn start_transactions(&self, id: &str) -> Result<Result<(), RDKafkaErrorCode>> {
        let mut config = self.options.client_config(&[])?;
        let producer: BaseProducer<Complaints> =
            config.set("transactional.id", id).create_with_context(Complaints::default())?;
        let started = producer.init_transactions(PATIENCE);
        Ok(started.map_err(|error| error.rdkafka_error_code().unwrap_or(RDKafkaErrorCode::Unknown)))
    }
}
