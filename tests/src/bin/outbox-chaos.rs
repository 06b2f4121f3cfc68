//! `make chaos`: random faults under load, then the checker's verdict.

use std::time::Duration;

use clap::Parser;
use outbox_tests::Chaos;

/// Goes on until both the time and the number of faults are reached.
#[derive(Parser)]
#[command(bin_name = "make chaos ARGS=")]
struct Options {
    #[arg(long, default_value_t = 20)]
    minutes: u64,
    #[arg(long, default_value_t = 200)]
    faults: u32,
    /// Repeats the faults of the run that printed it
    #[arg(long)]
    seed: Option<u64>,
}

#[tokio::main]
async fn main() {
    let Options { minutes, faults, seed } = Options::parse();
    Chaos::run(seed.unwrap_or_else(|| fastrand::u64(..)), Duration::from_secs(60 * minutes), faults).await;
}
