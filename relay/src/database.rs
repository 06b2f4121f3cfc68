//! Connecting to PostgreSQL.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio_postgres::config::TargetSessionAttrs;
use tokio_postgres::{Client, Config, NoTls};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, clap::Args)]
pub struct Database {
    /// The database, as a URL or as key=value pairs
    #[arg(long, value_name = "URL")]
    pub database_url: String,
}

impl Database {
    /// Of several hosts it takes the primary.
    pub async fn connect(&self) -> Result<Client> {
        let mut config: Config = self.database_url.parse().context("the database URL is not valid")?;
        if config.get_hosts().len() > 1 {
            config.target_session_attrs(TargetSessionAttrs::ReadWrite);
        }
        if config.get_application_name().is_none() {
            config.application_name("outbox");
        }
        let timeout = config.get_connect_timeout().copied().unwrap_or(CONNECT_TIMEOUT);
        config.connect_timeout(timeout).tcp_user_timeout(4 * timeout).keepalives_idle(2 * timeout);
        // The driver's own time-out covers a host's socket, but not a server that accepts and stays silent.
        let hosts = config.get_hosts().len().max(1) as u32;
        let connecting = tokio::time::timeout(timeout * (hosts + 1), config.connect(NoTls));
        let (client, connection) = connecting
            .await
            .map_err(anyhow::Error::from)
            .and_then(|connected| Ok(connected?))
            .context("cannot connect to PostgreSQL")?;
        tokio::spawn(connection);
        Ok(client)
    }
}
