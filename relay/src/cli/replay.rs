//! `outbox replay`.

use std::num::NonZeroU32;

use anyhow::Result;

use super::selection::Selection;

#[derive(clap::Args)]
pub struct Command {
    #[command(flatten)]
    selection: Selection,
    /// Send them to this topic, whatever the routing and the modules say
    #[arg(long, value_name = "TOPIC")]
    to_topic: Option<String>,
    /// Queue at most this many events a second
    #[arg(long, value_name = "N")]
    rate: Option<NonZeroU32>,
    /// Only count the events
    #[arg(long)]
    dry_run: bool,
}

impl Command {
    pub async fn run(self) -> Result<()> {
        let chosen = self.selection.choose().await?;
        chosen.client.execute("SELECT outbox._check_replay_topic($1)", &[&self.to_topic]).await?;
        let left_out = chosen.client.execute("DELETE FROM chosen WHERE NOT outbox._is_replayable(state)", &[]).await?;
        if self.dry_run {
            println!("Would replay: {}", chosen.count().await?);
        } else {
            println!("Queued for the relay: {}", chosen.copy(self.to_topic.as_deref(), self.rate).await?);
        }
        if left_out > 0 {
            println!("Left out as dead or discarded letters: {left_out}");
        }
        Ok(())
    }
}
