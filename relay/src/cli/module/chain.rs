//! The commands that read and change the chain.

use std::sync::Arc;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use tokio_postgres::Transaction;

use super::parse_json;
use super::project::Source;
use crate::database::Database;
use crate::modules::Limits;
use crate::modules::trial::{LookupsOnDemand, Trial};
use crate::terminal::printable;

#[derive(clap::Args)]
pub struct Upload {
    #[command(flatten)]
    source: Source,

    /// Store it without enabling it
    #[arg(long, conflicts_with_all = ["aggregate_types", "module_config", "step"])]
    no_enable: bool,

    #[command(flatten)]
    placement: Placement,
}

#[derive(clap::Args)]
pub struct Enable {
    #[arg(value_name = "NAME")]
    module: String,

    /// [default: the newest]
    #[arg(value_name = "VERSION")]
    module_version: Option<i32>,

    #[command(flatten)]
    placement: Placement,
}

/// What is left out stays as it was.
#[derive(clap::Args)]
struct Placement {
    /// The aggregate types that it sees, or '*' [default: as before, at first all]
    #[arg(long, value_name = "TYPE,...", value_delimiter = ',')]
    aggregate_types: Option<Vec<String>>,

    /// Its config [default: as before, at first {}]
    #[arg(long, value_name = "JSON", value_parser = parse_json)]
    module_config: Option<String>,

    /// Its place in the chain [default: as before, at first last]
    #[arg(long, value_name = "N")]
    step: Option<i32>,

    #[command(flatten)]
    database: Database,

    #[command(flatten)]
    limits: Limits,
}

impl Upload {
    pub async fn run(self) -> Result<()> {
        let (name, wasm) = self.source.load()?;
        let mut client = self.placement.database.connect().await?;
        let transaction = client.transaction().await?;
        let version: i32 = transaction.query_one("SELECT outbox.upload_module($1, $2)", &[&name, &wasm]).await?.get(0);
        if !self.no_enable {
            return self.placement.enable(transaction, name, Some(version)).await;
        }
        transaction.commit().await?;
        println!("Stored {name} version {version}.");
        Ok(())
    }
}

impl Enable {
    pub async fn run(self) -> Result<()> {
        let mut client = self.placement.database.connect().await?;
        self.placement.enable(client.transaction().await?, self.module, self.module_version).await
    }
}

impl Placement {
    /// Commits only once the module has started here with its config, so that a mistake stalls no delivery.
    async fn enable(self, transaction: Transaction<'_>, name: String, version: Option<i32>) -> Result<()> {
        let enable = "SELECT outbox.enable_module($1, $2, $3, $4::text::jsonb, $5)";
        transaction.execute(enable, &[&name, &version, &self.aggregate_types, &self.module_config, &self.step]).await?;
        let enabled = "SELECT version, step, coalesce(array_to_string(aggregate_types, ', '), 'every aggregate type'),
                              config::text, wasm
                       FROM outbox.modules JOIN outbox._module_versions USING (name, version)
                       WHERE name = $1 AND enabled";
        let row = transaction.query_one(enabled, &[&name]).await?;
        let (version, step, types): (i32, i32, String) = (row.get(0), row.get(1), row.get(2));
        let done = format!("Enabled {name} version {version} at step {step}, for {types}.");

        let lookups = Arc::new(LookupsOnDemand::new(&self.database, &self.limits));
        tokio::task::spawn_blocking(move || {
            Trial::start(&name, row.get(4), row.get(3), &self.limits, lookups).map(drop)
        })
        .await?
        .context("nothing was changed")?;
        transaction.commit().await?;
        println!("{done}");
        Ok(())
    }
}

pub async fn disable(database: &Database, name: &str) -> Result<()> {
    database.connect().await?.execute("SELECT outbox.disable_module($1)", &[&name]).await?;
    println!("Disabled {name}.");
    Ok(())
}

pub async fn list(database: &Database) -> Result<()> {
    let query = "SELECT name, version::text, CASE WHEN enabled THEN step::text END, bytes,
                        to_char(uploaded_at AT TIME ZONE 'UTC', 'YYYY-MM-DD HH24:MI'),
                        CASE WHEN enabled THEN coalesce(array_to_string(aggregate_types, ','), '*') END,
                        CASE WHEN enabled THEN config::text END
                 FROM outbox.modules m ORDER BY enabled DESC, CASE WHEN enabled THEN step END, name, m.version DESC";
    let rows = database.connect().await?.query(query, &[]).await?;
    if rows.is_empty() {
        println!("No module has been uploaded.");
        return Ok(());
    }
    let mut table = vec![["NAME", "VERSION", "STEP", "SIZE", "UPLOADED (UTC)", "TYPES", "CONFIG"].map(String::from)];
    table.extend(rows.iter().map(|row| {
        let text = |column| printable(row.get::<_, Option<&str>>(column).unwrap_or("-"));
        let size = ByteSize(row.get::<_, i32>(3).unsigned_abs().into()).to_string();
        [text(0), text(1), text(2), size, text(4), text(5), text(6)]
    }));
    let widths: [usize; 7] = std::array::from_fn(|column| table.iter().map(|row| row[column].len()).max().unwrap_or(0));
    for row in &table {
        let cells: Vec<_> =
            row.iter().zip(widths).map(|(cell, width)| cell.clone() + &" ".repeat(width - cell.len())).collect();
        println!("{}", cells.join("  ").trim_end());
    }
    Ok(())
}
