//! Reads topics back, from their start to their end.

use std::collections::HashMap;
use std::fmt;
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::message::{BorrowedMessage, Headers};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};

use crate::kafka::blocking;
use crate::{Kafka, PATIENCE};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isolation {
    ReadCommitted,
    ReadUncommitted,
}

#[derive(Clone, PartialEq, Eq)]
pub struct Record {
    pub topic: String,
    pub partition: i32,
    pub offset: i64,
    /// Milliseconds since 1970.
    pub timestamp: i64,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    pub headers: Vec<(String, Option<Vec<u8>>)>,
}

impl Record {
    pub fn key(&self) -> &str {
        str::from_utf8(self.key.as_deref().expect("a key")).expect("a key in UTF-8")
    }

    /// The value, as text.
    pub fn text(&self) -> &str {
        str::from_utf8(self.value.as_deref().expect("a value")).expect("a value in UTF-8")
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(self.text()).expect("a value in JSON")
    }

    /// `None` if the header is missing or null.
    pub fn header(&self, name: &str) -> Option<&str> {
        let (_, value) = self.headers.iter().find(|(candidate, _)| candidate == name)?;
        Some(str::from_utf8(value.as_deref()?).expect("a header in UTF-8"))
    }

    pub fn id(&self) -> &str {
        self.header("id").expect("an id header")
    }
}

impl From<&BorrowedMessage<'_>> for Record {
    fn from(message: &BorrowedMessage) -> Self {
        let headers = message.headers().into_iter().flat_map(Headers::iter);
        Self {
            topic: message.topic().to_owned(),
            partition: message.partition(),
            offset: message.offset(),
            timestamp: message.timestamp().to_millis().unwrap_or(-1),
            key: message.key().map(Vec::from),
            value: message.payload().map(Vec::from),
            headers: headers.map(|header| (header.key.to_owned(), header.value.map(Vec::from))).collect(),
        }
    }
}

impl fmt::Debug for Record {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let text = |bytes: &Option<Vec<u8>>| match bytes {
            Some(bytes) => format!("{:.200}", String::from_utf8_lossy(bytes)),
            None => "null".to_owned(),
        };
        let Self { topic, partition, offset, key, value, .. } = self;
        write!(f, "{topic}/{partition}@{offset} {} => {}", text(key), text(value))?;
        self.headers.iter().try_for_each(|(name, value)| write!(f, " {name}={}", text(value)))
    }
}

impl Kafka {
    /// What a `read_committed` consumer finds in a topic, by partition and offset. A missing topic is empty.
    pub async fn read(&self, topic: &str) -> Vec<Record> {
        let topic = topic.to_owned();
        self.read_matching(move |name| name == topic, Isolation::ReadCommitted).await
    }

    /// The same for every topic whose name `wanted` accepts, by topic, partition and offset.
    pub async fn read_matching(&self, wanted: impl Fn(&str) -> bool, isolation: Isolation) -> Vec<Record> {
        let mut records = self.fold(wanted, isolation, Vec::new(), Vec::push).await;
        records.sort_by(|a, b| (&a.topic, a.partition, a.offset).cmp(&(&b.topic, b.partition, b.offset)));
        records
    }

    /// Passes each record to `visit` instead of keeping it.
    ///
    /// Reads at least all that was written before the call. Under `read_committed` it first waits for transactions
    /// that were open then to end, since a commit's markers reach the partitions only after the commit has returned.
    pub async fn fold<S: Send + 'static>(
        &self,
        wanted: impl Fn(&str) -> bool,
        isolation: Isolation,
        mut state: S,
        mut visit: impl FnMut(&mut S, Record) + Send + 'static,
    ) -> S {
        let topics: Vec<String> = self.topics().await.into_iter().filter(|name| wanted(name)).collect();
        let [reader, prober] = [isolation, Isolation::ReadUncommitted].map(|level| self.consumer_config(level));
        blocking(move || {
            let [reader, prober]: [BaseConsumer; 2] = [reader, prober].map(|config| config.create().unwrap());
            for topic in &topics {
                let partitions = settled_partitions(&reader, &prober, topic);
                read_to_end(&reader, topic, partitions, |record| visit(&mut state, record));
            }
            state
        })
        .await
    }

    /// For a consumer that is assigned its partitions and commits nothing.
    pub fn consumer_config(&self, isolation: Isolation) -> ClientConfig {
        let level = if isolation == Isolation::ReadCommitted { "read_committed" } else { "read_uncommitted" };
        let mut config = self.client_config();
        config.set("group.id", "harness").set("enable.auto.commit", "false").set("isolation.level", level);
        config.set("auto.offset.reset", "earliest");
        config.set("enable.partition.eof", "true").set("fetch.wait.max.ms", "10").set("fetch.queue.backoff.ms", "10");
        config
    }
}

fn retry<T>(what: &str, mut attempt: impl FnMut(Duration) -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(result) = attempt(Duration::from_secs(5)) {
            return result;
        }
        assert!(start.elapsed() < PATIENCE, "waited {PATIENCE:?} in vain for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// The partitions that hold anything and where each starts, once `reader` may see all that they hold now.
fn settled_partitions(reader: &BaseConsumer, prober: &BaseConsumer, topic: &str) -> HashMap<i32, i64> {
    let count = retry(&format!("the partitions of {topic}"), |timeout| {
        let metadata = prober.fetch_metadata(Some(topic), timeout).ok()?;
        Some(metadata.topics().first()?.partitions().len() as i32).filter(|&count| count > 0)
    });
    let holds_anything = |partition: i32| {
        let what = format!("the end of {topic}/{partition}");
        let (start, end) = retry(&what, |timeout| prober.fetch_watermarks(topic, partition, timeout).ok());
        retry(&format!("the transactions before {what}"), |timeout| {
            reader.fetch_watermarks(topic, partition, timeout).ok().filter(|&(_, stable)| stable >= end)
        });
        (start < end).then_some((partition, start))
    };
    (0..count).filter_map(holds_anything).collect()
}

fn read_to_end(reader: &BaseConsumer, topic: &str, mut unfinished: HashMap<i32, i64>, mut visit: impl FnMut(Record)) {
    let mut assignment = TopicPartitionList::new();
    for (&partition, &start) in &unfinished {
        assignment.add_partition_offset(topic, partition, Offset::Offset(start)).unwrap();
    }
    reader.assign(&assignment).unwrap();
    let mut progress = Instant::now();
    while !unfinished.is_empty() {
        match reader.poll(Duration::from_millis(100)) {
            Some(Ok(message)) => {
                visit(Record::from(&message));
                progress = Instant::now();
            }
            Some(Err(KafkaError::PartitionEOF(partition))) => _ = unfinished.remove(&partition),
            // librdkafka recovers from a lost broker by itself.
            other => assert!(progress.elapsed() < PATIENCE, "reading {topic} is stuck: {other:?}"),
        }
    }
}
