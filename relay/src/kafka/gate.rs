//! Says when a record must wait until all before it are stored.
//!
//! A partition that does not know the producer takes any sequence number. If it turns one request away and takes the
//! next, librdkafka concludes that both are stored, and the first is lost. So a partition's first record goes alone.
//!
//! And `max.message.bytes` limits a whole batch, while librdkafka has one batch size for all topics. So a partition
//! with a lower limit gets no more than that between two flushes.

use std::time::{Duration, Instant};

/// Far below a broker's `producer.id.expiration.ms`, which is a day by default.
const REMEMBERED: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Gate {
    topics: foldhash::HashMap<String, Vec<Option<Sent>>>,
    flushes: u64,
}

/// What a partition was sent between two flushes.
#[derive(Clone, Copy)]
struct Sent {
    flushes_before: u64,
    at: Instant,
    bytes_left: usize,
}

impl Gate {
    /// Counts the record as sent, unless a flush must come first.
    pub fn admits(&mut self, topic: &str, partition: usize, bytes: usize, max_bytes: usize, now: Instant) -> bool {
        let partitions = match self.topics.get_mut(topic) {
            Some(partitions) => partitions,
            None => self.topics.entry(topic.to_owned()).or_default(),
        };
        if partitions.len() <= partition {
            partitions.resize(partition + 1, None);
        }
        match &mut partitions[partition] {
            Some(sent) if sent.flushes_before == self.flushes => {
                sent.bytes_left.checked_sub(bytes).map(|left| sent.bytes_left = left).is_some()
            }
            stored => {
                let knows_producer = stored.is_some_and(|sent| now - sent.at < REMEMBERED);
                let bytes_left = if knows_producer { max_bytes.saturating_sub(bytes) } else { 0 };
                *stored = Some(Sent { flushes_before: self.flushes, at: now, bytes_left });
                true
            }
        }
    }

    pub fn flushed(&mut self) {
        self.flushes += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_partitions_first_record_goes_alone_and_again_after_a_long_silence() {
        let (mut gate, now) = (Gate::default(), Instant::now());
        let mut round = |after: Duration| {
            let places = [("a", 1), ("a", 0), ("b", 1), ("a", 1)];
            let admitted = places.map(|(topic, partition)| gate.admits(topic, partition, 200, usize::MAX, now + after));
            gate.flushed();
            admitted
        };
        assert_eq!(round(Duration::ZERO), [true, true, true, false]);
        assert_eq!(round(REMEMBERED / 2), [true; 4]);
        assert_eq!(round(2 * REMEMBERED), [true, true, true, false]);
    }

    #[test]
    fn what_is_unflushed_fits_one_batch() {
        let (mut gate, now) = (Gate::default(), Instant::now());
        assert!(gate.admits("a", 0, 200, 1000, now));
        gate.flushed();
        assert_eq!([400, 600, 1].map(|bytes| gate.admits("a", 0, bytes, 1000, now)), [true, true, false]);
    }
}
