//! Chooses a key's partition just as librdkafka would, which tells only after it has sent the record.

use anyhow::{Result, bail};

/// All that keep a key in one partition.
pub const NAMES: &[&str] = &["murmur2_random", "murmur2", "consistent_random", "consistent", "fnv1a_random", "fnv1a"];

pub struct Partitioner {
    hash: fn(&[u8]) -> u32,
    /// Whether records with no key go to any partition, and not to that of the empty key.
    spreads: bool,
    empty_is_no_key: bool,
}

impl Partitioner {
    pub fn named(name: &str) -> Result<Self> {
        let name = name.to_lowercase();
        let hash: fn(&[u8]) -> u32 = match name.trim_end_matches("_random") {
            "murmur2" => |key| murmur2::murmur2(key, murmur2::KAFKA_SEED) & 0x7fff_ffff,
            "consistent" => crc32fast::hash,
            "fnv1a" => sarama_fnv1a,
            _ => bail!("the partitioner {name} is not known"),
        };
        Ok(Self { hash, spreads: name.ends_with("_random"), empty_is_no_key: name.starts_with("consistent") })
    }

    pub fn choose(&self, key: Option<&[u8]>, partitions: usize) -> usize {
        match key.filter(|key| !(key.is_empty() && self.empty_is_no_key)) {
            None if self.spreads => fastrand::usize(..partitions),
            key => (self.hash)(key.unwrap_or_default()) as usize % partitions,
        }
    }
}

fn sarama_fnv1a(key: &[u8]) -> u32 {
    let hash = key.iter().fold(0x811c_9dc5, |hash: u32, &byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
    hash.cast_signed().unsigned_abs()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn only_the_random_forms_spread_records_with_no_key() {
        for name in NAMES {
            let partitioner = Partitioner::named(name).unwrap();
            let used = |key| (0..200).map(|_| partitioner.choose(key, 3)).collect::<BTreeSet<_>>().len();
            assert_eq!(used(None), if name.ends_with("_random") { 3 } else { 1 }, "{name}");
            assert_eq!(used(Some(b"")), if *name == "consistent_random" { 3 } else { 1 }, "{name}");
        }
    }
}
