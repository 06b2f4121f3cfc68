//! The producer. Any error is final for it: whether a commit happened is then unknown, so the
//! caller drops it, and the next one fences it and reads the cursor again.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use rdkafka::client::Client;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

use super::config::{Delivery, KafkaOptions};
use super::gate::Gate;
use super::partitioner::Partitioner;
use super::reports::Reports;
use crate::monitor::Health;
use crate::record::Record;

/// A wait for Kafka shows in the status after the first, and ends the session after the second.
const WORRY_AFTER: Duration = Duration::from_secs(3);
const GIVE_UP_AFTER: Duration = Duration::from_secs(20);
const MIN_SETTLING: Duration = Duration::from_micros(500);
const MAX_SETTLING: Duration = Duration::from_millis(5);
const CALL_TIMEOUT: Duration = Duration::from_secs(1);

const QUEUED_FOR_A_PARTITION: usize = 768;
const MIN_QUEUED_PARTITIONS: usize = 4;

const DEFAULTS: [(&str, &str); 10] = [
    ("partitioner", "murmur2_random"),
    ("compression.type", "lz4"),
    // Batches form from what piles up behind the requests in flight.
    ("linger.ms", "0"),
    ("queue.buffering.max.kbytes", "16384"),
    ("queue.buffering.max.messages", "32768"),
    // Each record is checked against its own topic's limit instead.
    ("message.max.bytes", "1000000000"),
    ("batch.size", "524288"),
    ("retry.backoff.ms", "10"),
    ("topic.metadata.propagation.max.ms", "10000"),
    ("transaction.timeout.ms", "30000"),
];

/// What the producer must know of a record's topic.
#[derive(Clone, Copy)]
pub struct Destination {
    pub partitions: usize,
    pub max_bytes: usize,
}

pub struct Sink<'a> {
    producer: BaseProducer<Reports>,
    partitioner: Partitioner,
    gate: Gate,
    delivery: Delivery,
    health: &'a Health,
    /// When the first record since the last commit was sent.
    opened: Option<Instant>,
    /// A broker answers a commit before it has written the markers, which takes up to twice as long. It turns away
    /// a transaction that begins before this, and the client then waits 20 ms.
    settled: Instant,
    /// The most that the producer puts in one request for a partition, and in its queue.
    batch_bytes: usize,
    pub queue_bytes: usize,
}

impl<'a> Sink<'a> {
    /// Fences nobody yet.
    pub fn new(
        options: &KafkaOptions,
        delivery: Delivery,
        id: &str,
        has_own_timestamps: bool,
        health: &'a Health,
    ) -> Result<Self> {
        let mut config = options.client_config(&DEFAULTS)?;
        // A refused record must stop the producer, or its aggregate's next one could overtake it.
        config.set("enable.idempotence", "true").set("enable.gapless.guarantee", "true");
        // Outside transactions, a partition forgets the producer by its last record's timestamp, which may be old.
        let may_be_forgotten = has_own_timestamps && delivery == Delivery::AtLeastOnce;
        config.set("max.in.flight", if may_be_forgotten { "1" } else { "5" });
        match delivery {
            Delivery::ExactlyOnce => config.set("transactional.id", id),
            Delivery::AtLeastOnce => config.set("message.timeout.ms", "0"),
        };
        let setting = |name: &str| config.get(name).unwrap_or_default();
        Ok(Self {
            producer: config.create_with_context(Reports::default())?,
            partitioner: Partitioner::named(setting("partitioner"))?,
            gate: Gate::default(),
            delivery,
            health,
            opened: None,
            settled: Instant::now(),
            batch_bytes: setting("batch.size").parse()?,
            queue_bytes: setting("queue.buffering.max.kbytes").parse::<usize>()? << 10,
        })
    }

    pub fn client(&self) -> &Client<Reports> {
        self.producer.client()
    }

    pub fn explain(&self, problem: impl std::fmt::Display) -> String {
        self.unreported();
        self.producer.context().complaints.explain(problem)
    }

    /// Ends every earlier producer of this stream, and settles the transaction that it left open.
    pub fn fence(&self) -> Result<()> {
        match self.delivery {
            Delivery::ExactlyOnce => {
                self.call("start transactions", GIVE_UP_AFTER / 2, || self.producer.init_transactions(CALL_TIMEOUT))
            }
            Delivery::AtLeastOnce => Ok(()),
        }
    }

    pub fn open_for(&self) -> Option<Duration> {
        self.opened.map(|opened| opened.elapsed())
    }

    /// Returns when the first record since the last commit was sent.
    fn open(&mut self) -> Result<Instant> {
        if self.opened.is_none() && self.delivery == Delivery::ExactlyOnce {
            std::thread::sleep(self.settled.saturating_duration_since(Instant::now()));
            self.producer.begin_transaction().context("Kafka cannot begin a transaction")?;
        }
        Ok(*self.opened.get_or_insert_with(Instant::now))
    }

    /// Waits while the queue is full, so that no later record gets ahead.
    pub fn send(&mut self, record: &Record, to: Destination) -> Result<()> {
        let opened = self.open()?;
        let partition = match record.partition {
            Some(partition) => partition.try_into()?,
            None => self.partitioner.choose(record.key.as_deref(), to.partitions),
        };
        let max_bytes = if to.max_bytes < self.batch_bytes { to.max_bytes } else { usize::MAX };
        while !self.gate.admits(&record.topic, partition, record.wire_bytes(), max_bytes, opened) {
            self.flush()?;
        }
        let headers = record
            .headers
            .iter()
            .fold(OwnedHeaders::new_with_capacity(record.headers.len()), |headers, (key, value)| {
                headers.insert(Header { key, value: value.as_deref() })
            });
        let mut unsent = Some(BaseRecord::<[u8], [u8]> {
            partition: Some(partition.try_into()?),
            timestamp: record.timestamp,
            key: record.key.as_deref(),
            payload: record.value.as_deref(),
            headers: Some(headers),
            ..BaseRecord::to(&record.topic)
        });
        self.wait_until("take records", || match self.producer.send(unsent.take().expect("it is put back")) {
            Err((KafkaError::MessageProduction(RDKafkaErrorCode::QueueFull), record)) => {
                unsent = Some(record);
                Ok(false)
            }
            Err((error, _)) => {
                self.poll()?;
                bail!(self.explain(format!("Kafka did not take a record for {}: {error}", record.topic)))
            }
            Ok(()) => Ok(true),
        })
    }

    /// Waits until the queue holds no more than fills a request for each partition. Records that wait in a longer
    /// one leave the CPU's cache, which costs a fifth of the throughput.
    pub fn await_room(&self, partitions: usize) -> Result<()> {
        let room = i32::try_from(partitions.max(MIN_QUEUED_PARTITIONS) * QUEUED_FOR_A_PARTITION).unwrap_or(i32::MAX);
        self.wait_until("take records", || Ok(self.unreported() <= room))
    }

    /// Returns when all that was sent is stored. It does not commit.
    pub fn flush(&mut self) -> Result<()> {
        self.wait_until("acknowledge records", || Ok(self.unreported() == 0))?;
        self.gate.flushed();
        self.poll()
    }

    pub fn commit(&mut self) -> Result<()> {
        // The commit's own flush would poll in steps of 100 ms.
        self.flush()?;
        if self.opened.take().is_some() && self.delivery == Delivery::ExactlyOnce {
            let started = Instant::now();
            self.call("commit", GIVE_UP_AFTER, || self.producer.commit_transaction(CALL_TIMEOUT))?;
            self.settled = Instant::now() + (2 * started.elapsed() + MIN_SETTLING).min(MAX_SETTLING);
        }
        self.producer.context().complaints.set(None);
        Ok(())
    }

    /// Takes in the reports that have come, one for each poll, and says how many records still lack theirs.
    fn unreported(&self) -> i32 {
        loop {
            let before = self.producer.in_flight_count();
            self.producer.poll(Duration::ZERO);
            if self.producer.in_flight_count() >= before {
                return self.producer.in_flight_count();
            }
        }
    }

    fn poll(&self) -> Result<()> {
        self.unreported();
        if let Some(refusal) = self.producer.context().refusal.get() {
            bail!(self.producer.context().complaints.explain(refusal));
        }
        self.client().fatal_error().map_or(Ok(()), |(_, reason)| Err(anyhow!("the Kafka producer failed: {reason}")))
    }

    fn wait_until(&self, task: &str, mut done: impl FnMut() -> Result<bool>) -> Result<()> {
        if done()? {
            return Ok(());
        }
        let started = Instant::now();
        loop {
            self.poll()?;
            self.bear_with(task, started, GIVE_UP_AFTER)?;
            // The client's own waits count in whole milliseconds, which is longer than a round trip.
            std::thread::sleep((started.elapsed() / 4).clamp(Duration::from_micros(100), Duration::from_millis(10)));
            if done()? {
                return Ok(());
            }
        }
    }

    /// Repeats a transactional call, which resumes where it timed out.
    fn call(&self, task: &str, patience: Duration, call: impl Fn() -> KafkaResult<()>) -> Result<()> {
        let started = Instant::now();
        loop {
            match call() {
                Err(KafkaError::Transaction(error)) if error.is_retriable() => {
                    self.bear_with(task, started, patience)?
                }
                result => {
                    return result.map_err(|error| anyhow!(self.explain(format!("Kafka did not {task}: {error}"))));
                }
            }
        }
    }

    fn bear_with(&self, task: &str, started: Instant, patience: Duration) -> Result<()> {
        self.health.check()?;
        if started.elapsed() >= WORRY_AFTER {
            let problem = self.explain(format_args!("Kafka does not {task}"));
            if started.elapsed() >= patience || self.health.is_stopping() {
                bail!(problem);
            }
            self.health.stalled(problem);
        }
        Ok(())
    }
}
