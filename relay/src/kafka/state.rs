//! Reads a stream's state topic, whose last record is its cursor.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use outbox_batch::STATE_PREFIX;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::{Message, Offset, TopicPartitionList};
use uuid::Uuid;

use super::complaints::Complaints;
use super::config::KafkaOptions;
use super::{Destination, REQUEST_TIMEOUT};
use crate::core::cursor::Cursor;
use crate::monitor::Health;
use crate::record::Record;

/// Longer than a transaction can stay open, since one that is open hides what follows it.
const READ_TIMEOUT: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(5);

impl ConsumerContext for Complaints {}

pub struct StateTopic {
    pub name: String,
}

pub struct StateReader<'a> {
    topic: &'a str,
    committed: BaseConsumer<Complaints>,
    uncommitted: BaseConsumer<Complaints>,
    health: &'a Health,
}

impl StateTopic {
    pub const DESTINATION: Destination = Destination { partitions: 1, max_bytes: usize::MAX };

    pub fn of(stream: Uuid) -> Self {
        Self { name: format!("{STATE_PREFIX}{stream}") }
    }

    pub fn record(&self, cursor: &Cursor) -> Record<'_> {
        let (key, value) = (Some(b"cursor".into()), Some(cursor.to_json().into()));
        Record { topic: self.name.as_str().into(), partition: None, timestamp: None, key, value, headers: Vec::new() }
    }

    pub fn reader<'a>(&'a self, options: &KafkaOptions, health: &'a Health) -> Result<StateReader<'a>> {
        let consumer = |isolation| options.consumer(&self.name, isolation, &[("fetch.error.backoff.ms", "20")]);
        Ok(StateReader {
            topic: &self.name,
            committed: consumer("read_committed")?,
            uncommitted: consumer("read_uncommitted")?,
            health,
        })
    }
}

impl StateReader<'_> {
    /// The last record and its offset, committed or not.
    pub fn last_heartbeat(&self) -> Result<Option<(i64, Cursor)>> {
        self.last_record(&self.uncommitted)
    }

    /// Call it after fencing, when nobody can commit another.
    pub fn cursor(&self) -> Result<Option<Cursor>> {
        Ok(self.last_record(&self.committed)?.map(|(_, cursor)| cursor))
    }

    /// Reads ever longer stretches of the topic's end. Only reaching the end counts: a time-out
    /// or an empty poll never means that there is no cursor.
    fn last_record(&self, consumer: &BaseConsumer<Complaints>) -> Result<Option<(i64, Cursor)>> {
        let (first, end) = self.offsets()?;
        let (mut start, mut stretch) = (end, 16);
        while start > first {
            (start, stretch) = ((end - stretch).max(first), stretch * 16);
            if let Some((offset, json)) = self.read(consumer, start, end)? {
                return Ok(Some((offset, Cursor::from_json(&json)?)));
            }
        }
        Ok(None)
    }

    /// A new topic's leader may not be ready yet.
    fn offsets(&self) -> Result<(i64, i64)> {
        let deadline = Instant::now() + REQUEST_TIMEOUT;
        loop {
            match self.uncommitted.fetch_watermarks(self.topic, 0, REQUEST_TIMEOUT) {
                Err(_) if Instant::now() < deadline => std::thread::sleep(4 * POLL),
                offsets => return offsets.with_context(|| format!("cannot find the end of {}", self.topic)),
            }
        }
    }

    fn read(&self, consumer: &BaseConsumer<Complaints>, start: i64, end: i64) -> Result<Option<(i64, Vec<u8>)>> {
        let mut assignment = TopicPartitionList::new();
        assignment.add_partition_offset(self.topic, 0, Offset::Offset(start))?;
        consumer.unassign()?;
        consumer.assign(&assignment)?;
        let (started, mut last) = (Instant::now(), None);
        loop {
            match consumer.poll(POLL) {
                Some(Ok(record)) => last = Some((record.offset(), record.payload().unwrap_or_default().to_vec())),
                Some(Err(error)) => consumer.context().set(Some(&error.to_string())),
                None => {}
            }
            // The position also moves past markers and aborted records.
            let position = consumer.position()?.find_partition(self.topic, 0).map(|partition| partition.offset());
            if matches!(position, Some(Offset::Offset(offset)) if offset >= end) {
                return Ok(last);
            }
            self.health.check()?;
            ensure!(!self.health.is_stopping(), "stopped while reading the cursor");
            if started.elapsed() >= REQUEST_TIMEOUT {
                let problem = consumer
                    .context()
                    .explain(format_args!("cannot read {} to its end, as when a transaction hangs on it", self.topic));
                if started.elapsed() >= READ_TIMEOUT {
                    bail!(problem);
                }
                self.health.stalled(problem);
            }
        }
    }
}
