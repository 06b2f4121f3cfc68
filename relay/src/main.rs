//! The `outbox` binary: the relay, and the commands that operate it.

mod cli;
mod core;
mod database;
mod delivery;
mod event_row;
mod failpoint;
mod kafka;
mod misfit;
mod modules;
mod monitor;
mod record;
mod routing;
mod terminal;
mod text_file;

use std::process::ExitCode;

/// It serves librdkafka's C allocations too, which about doubles the producer's speed.
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

fn main() -> ExitCode {
    cli::main()
}
