//! What a module may use.

use std::time::Duration;

use bytesize::ByteSize;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Module limits")]
#[group(id = "module_limits")]
pub struct Limits {
    /// Processor time for one call of a module
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = humantime::parse_duration)]
    pub module_time: Duration,

    /// Memory of one instance of a module; each core has its own instance
    #[arg(long, value_name = "SIZE", default_value = "128MiB")]
    pub module_memory: ByteSize,

    /// Records that the chain may make of one event
    #[arg(long, value_name = "N", default_value_t = 100)]
    pub module_records: usize,

    /// Size of all the records that the chain makes of one event
    #[arg(long, value_name = "SIZE", default_value = "8MiB")]
    pub module_output: ByteSize,

    /// Lines that a module may log in a second
    #[arg(long, value_name = "N", default_value_t = 100)]
    pub module_log_rate: u32,

    /// Lookups in one call of a module
    #[arg(long, value_name = "N", default_value_t = 100)]
    pub module_lookups: u32,

    /// Tries before an event that makes a module fail becomes a dead letter
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(i32).range(1..=100))]
    pub module_attempts: i32,

    /// Memory for the cached results of all lookups
    #[arg(long, value_name = "SIZE", default_value = "16MiB")]
    pub lookup_cache: ByteSize,
}

pub fn in_bytes(size: ByteSize) -> usize {
    size.as_u64().try_into().unwrap_or(usize::MAX)
}
