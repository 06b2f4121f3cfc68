//! A `read_committed` consumer that notes when each new record reaches it.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use outbox_tests::{Isolation, Kafka, PATIENCE};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::{Message, Offset, TopicPartitionList};
use tokio::sync::mpsc;
use tokio::time::timeout;

use crate::events::number;

/// Seconds on the clock that the broker stamps records with.
pub fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64()
}

pub struct Tap(mpsc::UnboundedReceiver<(u64, f64)>);

impl Tap {
    pub fn on(kafka: &Kafka, topic: &str, partitions: i32) -> Self {
        let mut config = kafka.consumer_config(Isolation::ReadCommitted);
        // The broker answers a fetch as soon as it has a record, so a long wait adds no delay.
        config.set("fetch.wait.max.ms", "500").set("enable.partition.eof", "false");
        let consumer: BaseConsumer = config.create().unwrap();
        let mut assignment = TopicPartitionList::new();
        for partition in 0..partitions {
            let (_, end) = consumer.fetch_watermarks(topic, partition, PATIENCE).unwrap();
            assignment.add_partition_offset(topic, partition, Offset::Offset(end)).unwrap();
        }
        consumer.assign(&assignment).unwrap();

        let (sender, receiver) = mpsc::unbounded_channel();
        std::thread::spawn(move || {
            while !sender.is_closed() {
                if let Some(Ok(message)) = consumer.poll(Duration::from_millis(200)) {
                    sender.send((number(message.payload().unwrap()), now())).ok();
                }
            }
        });
        Self(receiver)
    }

    /// The next event's number, and when it arrived.
    pub async fn next(&mut self) -> (u64, f64) {
        timeout(5 * PATIENCE, self.0.recv()).await.expect("a record arrives in time").unwrap()
    }
}
