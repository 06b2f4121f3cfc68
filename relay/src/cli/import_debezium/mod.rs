//! `outbox import-debezium`: the `adopt()` call and the relay's config that make a connector's records.

mod config;
mod connection;
mod converter;
mod plan;
mod refusals;
mod router;
mod tables;

use std::path::PathBuf;

use anyhow::{Result, ensure};

use self::config::Config;
use self::converter::Converter;
use self::plan::Plan;
use crate::terminal::printable;

#[derive(clap::Args)]
pub struct Command {
    /// The connector's config: JSON as posted to Connect, that JSON's "config" alone, or a .properties file
    connector: PathBuf,
    /// The Connect worker's .properties file, for the converters that the connector inherits and the brokers
    #[arg(long, value_name = "FILE")]
    worker_config: Option<PathBuf>,
    /// The key converter that the connector inherits
    #[arg(long, value_enum, ignore_case = true)]
    key_converter: Option<Converter>,
    /// The value converter that the connector inherits
    #[arg(long, value_enum, ignore_case = true)]
    value_converter: Option<Converter>,
    /// Connect's schema of a JSON key whose column is not text NOT NULL; the printed SQL fails and gives the right one
    #[arg(long, value_name = "JSON", default_value = r#"{"type":"string","optional":false}"#)]
    key_schema: String,
    /// The outbox table, in place of those in table.include.list
    #[arg(long, value_name = "SCHEMA.TABLE")]
    outbox_table: Option<String>,
    /// Print one part alone, to be piped or saved
    #[arg(long, value_enum, ignore_case = true)]
    only: Option<Part>,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Part {
    Sql,
    Config,
}

impl Command {
    pub fn run(&self) -> Result<()> {
        let connector = Config::read(&self.connector)?;
        let worker = self.worker_config.as_deref().map(Config::read).transpose()?.unwrap_or_default();
        let mut plan = Plan::default();
        connection::import(&connector, &worker, &mut plan);
        router::import(self, &connector, &worker, &mut plan)?;
        refusals::check(&connector, &worker, &mut plan);

        // All of them at once, so that the user sees how far off the connector is.
        plan.refusals.iter().for_each(|refusal| eprintln!("refused: {}", printable(refusal)));
        ensure!(plan.refusals.is_empty(), "{} cannot be reproduced as it is", self.connector.display());
        plan.notes.iter().for_each(|note| eprintln!("note: {}", printable(note)));
        match self.only {
            Some(Part::Sql) => print!("{}", plan.sql()),
            Some(Part::Config) => print!("{}", plan.relay),
            None => print!(
                "-- Run this in the cutover's transaction: beside a running connector it would send each event twice.\n\
                 {}\n# For outbox relay --config FILE\n{}",
                plan.sql(),
                plan.relay
            ),
        }
        Ok(())
    }
}
