//! The `outbox` binary: the relay, and the commands that operate it.

mod cli;
mod core;
mod database;
mod delivery;
mod event_row;
mod failpoint;
mod kafka;
mod modules;
mod monitor;
mod record;
mod routing;
mod text_file;

use std::process::ExitCode;

/// It serves librdkafka's C allocations too, which about doubles the producer's speed.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    cli::main()
}
