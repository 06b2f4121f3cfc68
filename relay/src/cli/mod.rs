//! The command line.

mod dead_letters;
mod module;
mod sources;

use std::io::IsTerminal;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches};
use tracing_subscriber::EnvFilter;

use crate::delivery;

/// The transactional outbox for PostgreSQL and Kafka
#[derive(clap::Parser)]
#[command(name = "outbox", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// A TOML file whose keys are the names of options
    #[arg(long, value_name = "FILE", global = true)]
    config: Option<std::path::PathBuf>,
    /// What to log: a level, or tracing's filter directives
    #[arg(long, value_name = "FILTER", global = true, default_value = "info")]
    log: String,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Deliver events from PostgreSQL to Kafka
    Relay(Box<delivery::Options>),
    /// List, retry or discard events that could not be delivered
    DeadLetters(dead_letters::Command),
    /// Make, test and manage WebAssembly modules
    #[command(subcommand)]
    Module(module::Command),
}

pub fn run() -> Result<()> {
    let cli = Cli::from_arg_matches(&sources::parse(Cli::command())?)?;
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_new(&cli.log)?)
        .with_target(false)
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .init();
    // The runtime only waits on sockets. Events are handled on this thread and by the modules' pool.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    match cli.command {
        Command::Relay(options) => delivery::run(&options, runtime.handle()),
        Command::DeadLetters(command) => runtime.block_on(command.run()),
        Command::Module(command) => runtime.block_on(command.run()),
    }
}

/// Text from users, made safe for a terminal and for one line of a log.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}
