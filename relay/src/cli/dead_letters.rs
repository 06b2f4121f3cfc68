//! `outbox dead-letters`.

use anyhow::{Result, ensure};
use tokio_postgres::Client;

use crate::database::Database;
use crate::terminal::printable;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Command {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    database: Database,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show the events that failed, and how many are held behind each (the default)
    List(Database),
    /// Send dead letters again, through the current modules, and then the events held behind them
    Retry(Choice),
    /// Delete dead letters, which releases the events held behind them
    Discard(Choice),
}

#[derive(clap::Args)]
#[group(skip)]
#[command(group = clap::ArgGroup::new("choice").required(true))]
struct Choice {
    /// The event with this id
    #[arg(long, group = "choice")]
    id: Option<String>,
    /// The dead letters of this aggregate
    #[arg(long, group = "choice", num_args = 2, value_names = ["TYPE", "ID"], action = clap::ArgAction::Set)]
    aggregate: Vec<String>,
    /// Every dead letter
    #[arg(long, group = "choice")]
    all: bool,
    #[command(flatten)]
    database: Database,
}

const LIST_LIMIT: i64 = 1000;

impl Command {
    pub async fn run(self) -> Result<()> {
        match self.action.unwrap_or(Action::List(self.database)) {
            Action::List(database) => list(&database.connect().await?).await,
            Action::Retry(choice) => choice.apply("retry", "Released for a retry").await,
            Action::Discard(choice) => choice.apply("discard", "Discarded").await,
        }
    }
}

async fn list(client: &Client) -> Result<()> {
    let sql = "SELECT * FROM (
                   SELECT format('%s  %s %s  %s', id, aggregate_type, aggregate_id, event_type) AS event, error,
                       concat(state, ' after ', attempts, ' attempts, the last at ', date_trunc('second', last_failed_at),
                           '; module ' || module || ' version ' || module_version, '; ',
                           count(*) OVER (PARTITION BY aggregate_type, aggregate_id) - 1, ' held behind it') AS facts,
                       count(error) OVER () AS total, position
                   FROM outbox.dead_letters
               ) AS letters WHERE error IS NOT NULL ORDER BY position LIMIT $1";
    let rows = client.query(sql, &[&LIST_LIMIT]).await?;
    for row in &rows {
        let [event, error, facts] = ["event", "error", "facts"].map(|column| printable(row.get(column)));
        println!("{event}\n    {error}\n    {facts}");
    }
    match rows.first().map(|row| row.get::<_, i64>("total")) {
        None => println!("There are no dead letters."),
        Some(total) if total > LIST_LIMIT => println!("{} more are in outbox.dead_letters.", total - LIST_LIMIT),
        Some(_) => {}
    }
    Ok(())
}

impl Choice {
    async fn apply(&self, verb: &str, done: &str) -> Result<()> {
        let client = self.database.connect().await?;
        let call = |arguments: &str| format!("SELECT outbox.{verb}_dead_letters({arguments})");
        let row = match (&self.id, self.aggregate.as_slice()) {
            (Some(id), _) => client.query_one(&call("$1::text"), &[id]).await?,
            (None, [kind, id]) => client.query_one(&call("$1::text, $2::text"), &[kind, id]).await?,
            _ => client.query_one(&call(""), &[]).await?,
        };
        let count: i64 = row.get(0);
        ensure!(count > 0 || self.all, "no dead letter matches; \"outbox dead-letters\" lists them");
        println!("{done}: {count}");
        Ok(())
    }
}
