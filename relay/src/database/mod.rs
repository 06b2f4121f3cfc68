//! Connecting to PostgreSQL with the settings that psql would use.
//!
//! The driver reads only a part of libpq's connection strings, and none of its variables or files.

mod attempts;
mod diagnosis;
mod files;
mod parameters;
mod server;
mod syntax;
mod tls;

use std::path::PathBuf;

use anyhow::{Context, Result};
use tokio_postgres::Client;

use self::attempts::{Failures, first_success};
use self::parameters::Parameters;
use self::server::Server;
use crate::misfit::Misfit;
use crate::text_file::read_secret;

#[derive(Clone, clap::Args)]
pub struct Database {
    /// The database, as psql takes it: a URL or key=value pairs. PG* variables fill in the rest
    #[arg(long, value_name = "URL", default_value = "", hide_default_value = true)]
    pub database_url: String,
    /// A file with the database user's password, read at every connection
    #[arg(long, value_name = "FILE")]
    database_password_file: Option<PathBuf>,
}

impl Database {
    /// Of several hosts it takes the primary. What trying again cannot mend is a [`Misfit`].
    pub async fn connect(&self) -> Result<Client> {
        let connecting = async {
            let servers = self.servers().map_err(|error| Misfit(format!("{error:#}")))?;
            first_success(servers.into_iter().map(Server::connect)).await.map_err(Failures::into_error)
        };
        connecting.await.context("cannot connect to PostgreSQL")
    }

    fn servers(&self) -> Result<Vec<Server>> {
        let mut parameters = Parameters::resolve(&self.database_url)?;
        if let Some(path) = &self.database_password_file {
            parameters.set("password", read_secret(path)?);
        }
        Server::all(&parameters)
    }
}
