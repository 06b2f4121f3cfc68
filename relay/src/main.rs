//! The `outbox` binary: the relay, and the commands that operate it.

mod cli;
mod core;
mod database;
mod delivery;
mod failpoint;
mod kafka;
mod modules;
mod record;
mod routing;

use std::process::ExitCode;

/// It serves librdkafka's C allocations too, which about doubles the producer's speed.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    match cli::run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("outbox: {}", cli::printable(&format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}
