//! Reads topics back, for `outbox verify`.

use std::collections::BTreeSet;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::{BorrowedMessage, Headers};
use rdkafka::{Message, Offset, TopicPartitionList};

use super::REQUEST_TIMEOUT;
use super::complaints::Complaints;
use super::config::KafkaOptions;
use crate::record::Record;

/// Longer than a transaction can stay open, since one that is open hides what follows it.
const PATIENCE: Duration = Duration::from_secs(90);
const POLL: Duration = Duration::from_millis(20);
const DEFAULTS: [(&str, &str); 2] = [("fetch.queue.backoff.ms", "10"), ("queued.max.messages.kbytes", "16384")];

pub struct Audit {
    committed: BaseConsumer<Complaints>,
    /// Only this one is told a partition's true end.
    uncommitted: BaseConsumer<Complaints>,
}

impl Audit {
    pub fn new(options: &KafkaOptions) -> Result<Self> {
        let consumer = |isolation| options.consumer("outbox.verify", isolation, &DEFAULTS);
        Ok(Self { committed: consumer("read_committed")?, uncommitted: consumer("read_uncommitted")? })
    }

    /// Visits each committed record from a time up to the topic's present end. Returns whether the topic exists.
    pub fn read(&self, topic: &str, since: SystemTime, mut visit: impl FnMut(&Record) -> Result<()>) -> Result<bool> {
        let Some(mut ends) = self.assign(topic, since)? else { return Ok(false) };
        let mut last_record = Instant::now();
        while !ends.is_empty() {
            match self.committed.poll(POLL) {
                Some(Ok(record)) => {
                    visit(&record_of(&record))?;
                    last_record = Instant::now();
                    if ends.iter().all(|&(partition, end)| partition != record.partition() || record.offset() < end) {
                        continue;
                    }
                }
                Some(Err(KafkaError::MessageConsumption(code @ RDKafkaErrorCode::TopicAuthorizationFailed))) => {
                    bail!("{code}; this takes an ACL that allows Read on it")
                }
                Some(Err(error)) => self.committed.context().set(Some(&error.to_string())),
                None => {}
            }
            // The position also moves past markers and aborted records.
            let positions = self.committed.position()?;
            ends.retain(|&(partition, end)| {
                let position = positions.find_partition(topic, partition).map(|partition| partition.offset());
                !matches!(position, Some(Offset::Offset(offset)) if offset >= end)
            });
            ensure!(last_record.elapsed() < PATIENCE, self.committed.context().explain("cannot read it to its end"));
        }
        self.committed.unassign()?;
        Ok(true)
    }

    /// Returns the partitions that have something to read, each with its end, if the topic exists.
    fn assign(&self, topic: &str, since: SystemTime) -> Result<Option<BTreeSet<(i32, i64)>>> {
        let metadata = self.uncommitted.fetch_metadata(Some(topic), REQUEST_TIMEOUT).map_err(|error| {
            self.uncommitted.poll(POLL);
            anyhow!(self.uncommitted.context().explain(format_args!("cannot reach Kafka: {error}")))
        })?;
        let described = metadata.topics().first().context("Kafka's metadata lacks it")?;
        match described.error().map(RDKafkaErrorCode::from) {
            None => {}
            Some(RDKafkaErrorCode::UnknownTopicOrPartition | RDKafkaErrorCode::InvalidTopic) => {
                return Ok(None);
            }
            Some(code) => return Err(code.into()),
        }
        let milliseconds = since.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as i64;
        let mut times = TopicPartitionList::new();
        for partition in described.partitions() {
            times.add_partition_offset(topic, partition.id(), Offset::Offset(milliseconds))?;
        }
        let (mut assignment, mut ends) = (TopicPartitionList::new(), BTreeSet::new());
        for start in self.uncommitted.offsets_for_times(times, REQUEST_TIMEOUT)?.elements() {
            start.error()?;
            if start.offset() != Offset::End {
                let (_, end) = self.uncommitted.fetch_watermarks(topic, start.partition(), REQUEST_TIMEOUT)?;
                assignment.add_partition_offset(topic, start.partition(), start.offset())?;
                ends.insert((start.partition(), end));
            }
        }
        self.committed.assign(&assignment)?;
        Ok(Some(ends))
    }
}

fn record_of<'a>(message: &'a BorrowedMessage) -> Record<'a> {
    let headers = message.headers().into_iter().flat_map(Headers::iter);
    Record {
        topic: message.topic().into(),
        partition: Some(message.partition()),
        timestamp: message.timestamp().to_millis(),
        key: message.key().map(Into::into),
        value: message.payload().map(Into::into),
        headers: headers.map(|header| (header.key.into(), header.value.map(Into::into))).collect(),
    }
}
