//! The command line.

mod dead_letters;
mod doctor;
mod import_debezium;
mod module;
mod replay;
mod selection;
mod shell_help;
mod sources;
mod status;
mod tail;
mod verify;

use std::io::{ErrorKind, IsTerminal};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches};
use tracing_subscriber::EnvFilter;

use crate::delivery;
use crate::terminal::printable;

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
    /// How to write the log
    #[arg(long, value_enum, ignore_case = true, global = true, default_value = "text")]
    log_format: LogFormat,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

/// A command did its job, and has printed that something is wrong.
#[derive(Debug, thiserror::Error)]
#[error("something is wrong")]
struct Unwell;

const UNWELL_EXIT_CODE: u8 = 3;

#[derive(clap::Subcommand)]
enum Command {
    /// Deliver events from PostgreSQL to Kafka
    Relay(Box<delivery::Options>),
    /// Show whether events flow, and if not, why
    Status(status::Command),
    /// Serve the status as metrics and health checks, with no relay
    Monitor(status::Monitor),
    /// Follow events as they are committed
    Tail(tail::Command),
    /// Compare stored events with Kafka, and list what is missing or repeated
    Verify(Box<verify::Command>),
    /// Send stored events again
    Replay(replay::Command),
    /// Check the set-up that a relay with the same options would meet, and say how to mend it
    Doctor(Box<delivery::Options>),
    /// List, retry or discard events that could not be delivered
    DeadLetters(dead_letters::Command),
    /// Print the adopt() call and the relay's config that replace a Debezium connector
    ImportDebezium(import_debezium::Command),
    /// Make, test and manage WebAssembly modules
    #[command(subcommand)]
    Module(module::Command),
    /// Print a shell's completions for this program
    Completions { shell: clap_complete::Shell },
    /// Write this program's man pages into a folder
    #[command(hide = true)]
    ManPages { folder: std::path::PathBuf },
}

pub fn main() -> ExitCode {
    let (format, result) = match start() {
        Ok(cli) => (cli.log_format, run(cli)),
        Err(error) => (LogFormat::Text, Err(error)),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    if error.is::<Unwell>() {
        return ExitCode::from(UNWELL_EXIT_CODE);
    }
    // As after `outbox tail | head`. The error of a socket comes wrapped in its client's.
    if error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) {
        return ExitCode::FAILURE;
    }
    let message = printable(&format!("{error:#}"));
    match format {
        LogFormat::Json if tracing::enabled!(tracing::Level::ERROR) => tracing::error!("{message}"),
        _ => eprintln!("outbox: {message}"),
    }
    ExitCode::FAILURE
}

/// Reads the options, and starts the log.
fn start() -> Result<Cli> {
    let cli = Cli::from_arg_matches(&sources::parse(Cli::command())?)?;
    // The driver's debug lines show a statement's parameters, such as a dead letter's payload.
    let log = tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_new(&cli.log)?.add_directive("tokio_postgres::query=off".parse()?))
        .with_target(false)
        .with_writer(std::io::stderr);
    match cli.log_format {
        LogFormat::Text => log.with_ansi(std::io::stderr().is_terminal()).init(),
        LogFormat::Json => log.json().flatten_event(true).init(),
    }
    Ok(cli)
}

fn run(cli: Cli) -> Result<()> {
    // The runtime only waits on sockets. Events are handled on this thread and by the modules' pool.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    match cli.command {
        Command::Relay(options) => delivery::run(&options, runtime.handle()),
        Command::Status(command) => runtime.block_on(command.run()),
        Command::Monitor(command) => runtime.block_on(command.run()),
        Command::Tail(command) => runtime.block_on(command.run()),
        Command::Verify(command) => command.run(runtime.handle()),
        Command::Replay(command) => runtime.block_on(command.run()),
        Command::Doctor(options) => doctor::run(&options, runtime.handle()),
        Command::DeadLetters(command) => runtime.block_on(command.run()),
        Command::ImportDebezium(command) => command.run(),
        Command::Module(command) => runtime.block_on(command.run()),
        Command::Completions { shell } => shell_help::print_completions(shell, Cli::command()),
        Command::ManPages { folder } => shell_help::write_man_pages(&folder, Cli::command()),
    }
}
