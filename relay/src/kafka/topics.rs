//! Creates topics, and knows before a record is sent whether its topic would refuse it.
//!
//! A record that the broker refuses fails its whole batch and everything behind it, so finding out
//! afterwards would blame the neighbours.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use outbox_batch::illegal_topic;
use rdkafka::admin::NewTopic;
use rdkafka::error::RDKafkaErrorCode;
use tokio::runtime::Handle;

use super::admin::{Admin, TopicOptions, creation_advice, is_compacted, setting};
use super::config::KafkaOptions;
use super::metadata::{await_partitions, partitions, partitions_by, partitions_of_each};
use super::{Destination, REQUEST_TIMEOUT, Sink};
use crate::misfit::Misfit;
use crate::record::Record;

/// Stands in when the relay may not read a topic's settings.
const DEFAULT_MAX_MESSAGE_BYTES: usize = 1_048_588;
/// Nothing is refused on older knowledge than this, so a retry sees what an operator mended.
const REFUSAL_AGE: Duration = Duration::from_millis(250);
/// Partitions are counted again this often, and before the first record after a lull. So when partitions are added
/// during a pause, no key goes to its old partition afterwards.
const RECOUNT_INTERVAL: Duration = Duration::from_secs(10);
const LULL: Duration = Duration::from_secs(2);
const MAX_ABSENT: usize = 10_000;

/// What outlasts a session.
pub struct TopicLimits {
    creations_left: usize,
    options: TopicOptions,
}

impl TopicLimits {
    pub fn new(options: &TopicOptions) -> Self {
        let creations_left = if options.no_create_topics { 0 } else { options.max_new_topics };
        Self { creations_left, options: options.clone() }
    }
}

struct Topic {
    partitions: usize,
    counted: Instant,
    max_bytes: usize,
    compacted: bool,
}

pub struct Topics<'a> {
    admin: Admin<'a>,
    limits: &'a mut TopicLimits,
    /// An `Err` is why the topic cannot exist.
    known: foldhash::HashMap<String, (Result<Topic, String>, Instant)>,
    /// Topics that may not be created, and were waited for in vain.
    absent: HashSet<String>,
    last_used: Instant,
    /// Counts from before this are stale.
    recount_since: Instant,
    new_counts: Vec<(String, i32)>,
}

impl<'a> Topics<'a> {
    pub fn new(options: &KafkaOptions, runtime: &'a Handle, limits: &'a mut TopicLimits) -> Result<Self> {
        Ok(Self {
            admin: Admin::new(options, runtime)?,
            limits,
            known: Default::default(),
            absent: HashSet::new(),
            last_used: Instant::now(),
            recount_since: Instant::now(),
            new_counts: Vec::new(),
        })
    }

    /// Learns of the records' topics all at once, and creates those that are missing.
    pub fn prepare<'r>(&mut self, records: impl Iterator<Item = &'r Record<'r>>, sink: &Sink) -> Result<()> {
        let now = Instant::now();
        if now - std::mem::replace(&mut self.last_used, now) >= LULL || now - self.recount_since >= RECOUNT_INTERVAL {
            self.recount_since = now;
        }
        // Only topics that exist are remembered for long: a module could name a new one for each event.
        self.known.retain(|_, (topic, learned)| topic.is_ok() || now - *learned <= REFUSAL_AGE);
        let (mut unknown, mut stale) = (BTreeSet::new(), BTreeSet::new());
        for record in records {
            let name = &*record.topic;
            match self.known.get(name) {
                None if illegal_topic(name).is_none() => unknown.insert(name),
                Some((_, learned)) if self.refusal(record, sink).is_some() && now - *learned > REFUSAL_AGE => {
                    unknown.insert(name)
                }
                Some((Ok(topic), _)) if topic.counted < self.recount_since => stale.insert(name),
                _ => continue,
            };
        }
        let counts = partitions_of_each(&stale, sink)?;
        for name in stale {
            match self.known.get_mut(name) {
                Some((Ok(topic), _)) if counts.get(name) == Some(&topic.partitions) => topic.counted = now,
                _ => _ = unknown.insert(name),
            }
        }
        if unknown.is_empty() { Ok(()) } else { self.learn(unknown, sink) }
    }

    fn learn(&mut self, names: BTreeSet<&str>, sink: &Sink) -> Result<()> {
        let counts = partitions_of_each(&names, sink)?;
        let refused = self.create_missing(names.iter().copied().filter(|name| !counts.contains_key(name)), sink)?;
        let existing: Vec<&str> = names.into_iter().filter(|name| !refused.contains_key(*name)).collect();
        let count = |name: &&str| counts.get(name).map_or_else(|| await_partitions(name, sink), |&count| Ok(count));
        let partitions = existing.iter().map(count).collect::<Result<Vec<_>>>()?;
        let settings = self.admin.topic_settings(&existing)?;
        for ((name, partitions), settings) in existing.into_iter().zip(partitions).zip(settings) {
            let topic = Topic {
                partitions,
                counted: Instant::now(),
                max_bytes: setting(&settings, "max.message.bytes").map_or(Ok(DEFAULT_MAX_MESSAGE_BYTES), str::parse)?,
                compacted: is_compacted(&settings) == Some(true),
            };
            self.absent.remove(name);
            let before = self.known.insert(name.to_owned(), (Ok(topic), Instant::now()));
            if !matches!(before, Some((Ok(before), _)) if before.partitions == partitions) {
                self.new_counts.push((name.to_owned(), partitions.try_into()?));
            }
        }
        self.known.extend(refused.into_iter().map(|(name, reason)| (name, (Err(reason), Instant::now()))));
        Ok(())
    }

    /// Returns the topics that cannot exist, each with the reason.
    fn create_missing<'n>(
        &mut self,
        names: impl Iterator<Item = &'n str>,
        sink: &Sink,
    ) -> Result<HashMap<String, String>> {
        let TopicLimits { creations_left, options, .. } = &mut *self.limits;
        let (mut new, mut refused) = (Vec::new(), HashMap::new());
        let deadline = Instant::now() + REQUEST_TIMEOUT;
        for name in names {
            if new.len() < *creations_left {
                new.push(options.event_topic(name));
            // A broker that is starting may call a topic missing, so one sighting makes no dead letter.
            } else if self.absent.contains(name) || partitions_by(deadline, name, sink)?.is_none() {
                if self.absent.len() >= MAX_ABSENT {
                    self.absent.clear();
                }
                self.absent.insert(name.to_owned());
                let reason = match options.no_create_topics {
                    true => "it does not exist, and the relay runs with --no-create-topics",
                    false => "the relay has created as many topics as --max-new-topics allows",
                };
                refused.insert(name.to_owned(), reason.to_owned());
            }
        }
        let not_created = create(&self.admin, &new)?;
        *creations_left -= new.len() - not_created.len();
        refused.extend(not_created);
        Ok(refused)
    }

    /// The partition counts that were learned or have changed since the last call.
    pub fn take_counts(&mut self) -> Vec<(String, i32)> {
        std::mem::take(&mut self.new_counts)
    }

    /// How many the topics seen so far have.
    pub fn partitions(&self) -> usize {
        self.known.values().filter_map(|(topic, _)| topic.as_ref().ok()).map(|topic| topic.partitions).sum()
    }

    /// For a record that has no [refusal](Self::refusal).
    pub fn destination(&self, record: &Record) -> Destination {
        let topic = self.known[&*record.topic].0.as_ref().expect("its topic exists");
        Destination { partitions: topic.partitions, max_bytes: topic.max_bytes }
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
                    illegal_topic(name).expect("it was prepared")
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
        if partitions(name, sink)?.is_none() {
            ensure!(
                !self.limits.options.no_create_topics,
                Misfit(format!(
                    "the state topic {name} does not exist, and the relay runs with --no-create-topics; create it \
                     with one partition and cleanup.policy=compact"
                ))
            );
            if let Some((_, reason)) = create(&self.admin, &[self.limits.options.state_topic(name)])?.pop() {
                bail!("the state topic {name} cannot be created: {reason}");
            }
            await_partitions(name, sink)?;
        }
        Ok(())
    }

    pub fn obstacle_to_transactions(&self, sink: &Sink) -> Option<String> {
        let metadata = sink.client().fetch_metadata(Some("__transaction_state"), REQUEST_TIMEOUT).ok()?;
        let obstacle = self.admin.obstacle_to_transactions(&metadata)?;
        Some(format!("Kafka cannot do transactions: {obstacle}; lower it, or use --delivery at-least-once"))
    }
}

/// Returns the topics that can never exist, each with the reason. Other failures are errors, to be waited out.
fn create(admin: &Admin, topics: &[NewTopic]) -> Result<Vec<(String, String)>> {
    let mut refused = Vec::new();
    for result in admin.create(topics, false)? {
        match result {
            Ok(name) => tracing::info!("created the topic {name}"),
            Err((_, RDKafkaErrorCode::TopicAlreadyExists)) => {}
            Err((name, RDKafkaErrorCode::InvalidTopic)) => {
                refused.push((name, "it collides with a topic whose name differs only in '.' and '_'".into()));
            }
            Err((name, code)) => bail!("cannot create the topic {name}: {code}; {}", creation_advice(code)),
        }
    }
    Ok(refused)
}
