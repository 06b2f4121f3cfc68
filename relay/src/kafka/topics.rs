//! Creates topics, and knows before a record is sent whether its topic would refuse it.
//!
//! A record that the broker refuses fails its whole batch and everything behind it, so finding out
//! afterwards would blame the neighbours.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use outbox_batch::{MAX_TOPIC_BYTES, is_topic_char};
use rdkafka::admin::{AdminClient, AdminOptions, ConfigResource, NewTopic, ResourceSpecifier, TopicReplication};
use rdkafka::error::RDKafkaErrorCode;
use tokio::runtime::Handle;

use super::config::{Complaints, KafkaOptions};
use super::{REQUEST_TIMEOUT, STATE_PREFIX, Sink};
use crate::record::Record;

/// Stands in when the relay may not read a topic's settings.
const DEFAULT_MAX_MESSAGE_BYTES: usize = 1_048_588;
/// Nothing is refused on older knowledge than this, so a retry sees what an operator mended.
const REFUSAL_AGE: Duration = Duration::from_millis(250);
const BROKER_DEFAULT: i32 = -1;

/// What outlasts a session.
pub struct TopicLimits {
    /// The least `max.message.bytes` seen. It limits a whole batch, so the producer must keep below it.
    pub smallest: usize,
    pub creations_left: usize,
}

struct Topic {
    partitions: usize,
    max_bytes: usize,
    compacted: bool,
}

pub struct Topics<'a> {
    admin: AdminClient<Complaints>,
    runtime: &'a Handle,
    limits: &'a mut TopicLimits,
    /// An `Err` is why the topic cannot exist.
    known: HashMap<String, (Result<Topic, String>, Instant)>,
}

impl<'a> Topics<'a> {
    pub fn new(options: &KafkaOptions, runtime: &'a Handle, limits: &'a mut TopicLimits) -> Result<Self> {
        let admin = options.client_config(&[])?.create_with_context(Complaints::default())?;
        Ok(Self { admin, runtime, limits, known: HashMap::new() })
    }

    /// Learns of the records' topics all at once, and creates those that are missing.
    pub fn prepare<'r>(&mut self, records: impl Iterator<Item = &'r Record<'r>>, sink: &Sink) -> Result<()> {
        // Only topics that exist are remembered for long: a module could name a new one for each event.
        self.known.retain(|_, (topic, learned)| topic.is_ok() || learned.elapsed() <= REFUSAL_AGE);
        let doubtful = records.filter(|record| match self.known.get(&*record.topic) {
            Some((_, learned)) => self.refusal(record, sink).is_some() && learned.elapsed() > REFUSAL_AGE,
            None => illegal(&record.topic).is_none(),
        });
        let names: BTreeSet<&str> = doubtful.map(|record| &*record.topic).collect();
        if names.is_empty() {
            return Ok(());
        }
        let (mut missing, mut refused) = (Vec::new(), HashMap::new());
        for &name in &names {
            match self.partitions(name, sink)? {
                Some(_) => {}
                None if missing.len() < self.limits.creations_left => missing.push(name),
                None => {
                    _ = refused.insert(
                        name.to_owned(),
                        "the relay has created as many topics as --max-new-topics allows".into(),
                    )
                }
            }
        }
        let new =
            missing.iter().map(|name| NewTopic::new(name, BROKER_DEFAULT, TopicReplication::Fixed(BROKER_DEFAULT)));
        let not_created = self.create(&new.collect::<Vec<_>>())?;
        self.limits.creations_left -= missing.len() - not_created.len();
        refused.extend(not_created);

        let existing: Vec<&str> = names.into_iter().filter(|name| !refused.contains_key(*name)).collect();
        let partitions = existing.iter().map(|name| self.await_partitions(name, sink)).collect::<Result<Vec<_>>>()?;
        let settings = self.describe(&existing.iter().copied().map(ResourceSpecifier::Topic).collect::<Vec<_>>())?;
        for ((name, partitions), settings) in existing.into_iter().zip(partitions).zip(settings) {
            let topic = Topic {
                partitions,
                max_bytes: setting(&settings, "max.message.bytes").map_or(Ok(DEFAULT_MAX_MESSAGE_BYTES), str::parse)?,
                compacted: setting(&settings, "cleanup.policy").is_some_and(|policy| policy.contains("compact")),
            };
            self.limits.smallest = self.limits.smallest.min(topic.max_bytes);
            self.known.insert(name.to_owned(), (Ok(topic), Instant::now()));
        }
        self.known.extend(refused.into_iter().map(|(name, reason)| (name, (Err(reason), Instant::now()))));
        Ok(())
    }

    /// Whether the producer's batches fit every topic seen so far.
    pub fn fit(&self, sink: &Sink) -> bool {
        sink.batch_bytes <= self.limits.smallest
    }

    /// Why Kafka would never take this record, which was [prepared](Self::prepare).
    pub fn refusal(&self, record: &Record, sink: &Sink) -> Option<String> {
        let name = &*record.topic;
        let topic = match self.known.get(name) {
            Some((Ok(topic), _)) => topic,
            Some((Err(reason), _)) => return Some(format!("the topic {name} cannot be created: {reason}")),
            None => {
                return Some(format!(
                    "{name:.300?} is not a legal topic name: {}",
                    illegal(name).expect("it was prepared")
                ));
            }
        };
        let bytes = record.wire_bytes();
        if bytes > topic.max_bytes {
            Some(format!(
                "the record is too large: it takes {bytes} bytes, and max.message.bytes of {name} is {}",
                topic.max_bytes
            ))
        } else if bytes > sink.queue_bytes {
            Some(format!("the record is too large: it takes {bytes} bytes; raise -X queue.buffering.max.kbytes"))
        } else if topic.compacted && record.key.is_none() {
            Some(format!("the record has no key, and the topic {name} is compacted"))
        } else {
            let outside = record
                .partition
                .filter(|&partition| !usize::try_from(partition).is_ok_and(|index| index < topic.partitions));
            outside.map(|partition| format!("the topic {name} has no partition {partition}, only {}", topic.partitions))
        }
    }

    pub fn prepare_state_topic(&self, name: &str, sink: &Sink) -> Result<()> {
        if self.partitions(name, sink)?.is_none() {
            let topic = NewTopic::new(name, 1, TopicReplication::Fixed(BROKER_DEFAULT));
            let topic = topic.set("cleanup.policy", "compact").set("segment.bytes", "16777216");
            if let Some((_, reason)) = self.create(&[topic])?.pop() {
                bail!("the state topic {name} cannot be created: {reason}");
            }
            self.await_partitions(name, sink)?;
        }
        Ok(())
    }

    /// The usual reason that transactions never start: a cluster too small for its own settings.
    pub fn obstacle_to_transactions(&self, sink: &Sink) -> Option<String> {
        let metadata = sink.client().fetch_metadata(Some("__transaction_state"), REQUEST_TIMEOUT).ok()?;
        let brokers = metadata.brokers();
        let settings = self.describe(&[ResourceSpecifier::Broker(brokers.first()?.id())]).ok()?.pop()?;
        ["transaction.state.log.replication.factor", "transaction.state.log.min.isr"].into_iter().find_map(|name| {
            let needed = setting(&settings, name)?.parse().ok().filter(|&needed: &usize| needed > brokers.len())?;
            Some(format!(
                "Kafka cannot do transactions: {name} is {needed}, and the number of live brokers is {}; \
                 lower it, or use --delivery at-least-once",
                brokers.len()
            ))
        })
    }

    /// `None` if the topic does not exist.
    fn partitions(&self, name: &str, sink: &Sink) -> Result<Option<usize>> {
        let metadata = sink.client().fetch_metadata(Some(name), REQUEST_TIMEOUT);
        let metadata = metadata.map_err(|error| anyhow!(sink.explain(format!("cannot reach Kafka: {error}"))))?;
        let topic = metadata.topics().first().context("Kafka's metadata lacks the topic that was asked for")?;
        match topic.error().map(RDKafkaErrorCode::from) {
            None => Ok(Some(topic.partitions().len())),
            Some(RDKafkaErrorCode::UnknownTopicOrPartition | RDKafkaErrorCode::LeaderNotAvailable) => Ok(None),
            Some(code) => bail!("cannot use the topic {name}: {code}"),
        }
    }

    /// A broker hears of a new topic a moment after the controller has made it.
    fn await_partitions(&self, name: &str, sink: &Sink) -> Result<usize> {
        let deadline = Instant::now() + REQUEST_TIMEOUT;
        loop {
            if let Some(partitions) = self.partitions(name, sink)? {
                return Ok(partitions);
            }
            ensure!(Instant::now() < deadline, "the topic {name} was created, but Kafka does not show it");
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    /// Returns the topics that can never exist, each with the reason. Other failures are errors, to be waited out.
    fn create(&self, topics: &[NewTopic]) -> Result<Vec<(String, String)>> {
        let mut refused = Vec::new();
        if topics.is_empty() {
            return Ok(refused);
        }
        for result in
            self.runtime.block_on(self.admin.create_topics(topics, &options())).context("cannot create topics")?
        {
            match result {
                Ok(name) => tracing::info!("created the topic {name}"),
                Err((_, RDKafkaErrorCode::TopicAlreadyExists)) => {}
                Err((name, RDKafkaErrorCode::InvalidTopic)) => {
                    refused.push((name, "it collides with a topic whose name differs only in '.' and '_'".into()));
                }
                Err((name, code)) => bail!("cannot create the topic {name}: {code}"),
            }
        }
        Ok(refused)
    }

    fn describe(&self, resources: &[ResourceSpecifier]) -> Result<Vec<ConfigResource>> {
        if resources.is_empty() {
            return Ok(Vec::new());
        }
        let described = self.runtime.block_on(self.admin.describe_configs(resources, &options()));
        described.context("cannot read settings from Kafka")?.into_iter().map(|settings| Ok(settings?)).collect()
    }
}

fn options() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(2 * REQUEST_TIMEOUT)).operation_timeout(Some(REQUEST_TIMEOUT))
}

fn setting<'a>(settings: &'a ConfigResource, name: &str) -> Option<&'a str> {
    settings.get(name)?.value.as_deref()
}

pub fn illegal(name: &str) -> Option<&'static str> {
    if matches!(name, "" | "." | "..") || name.len() > MAX_TOPIC_BYTES || !name.chars().all(is_topic_char) {
        Some("a name has 1 to 249 ASCII letters, digits, '.', '_' and '-'")
    } else {
        (name.starts_with(STATE_PREFIX) || name.starts_with("__"))
            .then_some("such names are Kafka's and the relay's own")
    }
}
