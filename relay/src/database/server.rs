//! The hosts of a connection string, and logging in to one.

use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use tokio_postgres::config::SslMode;
use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, Config, SimpleQueryMessage};

use super::attempts::{Failures, first_success};
use super::diagnosis::{describe, is_refusal, tls_fault};
use super::files;
use super::parameters::Parameters;
use super::syntax::ENCODING_HINT;
use super::tls::Tls;
use crate::text_file::read_text;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const DEFAULT_PORT: u16 = 5432;

/// The keywords that the driver reads as libpq does, and its names for them.
const FOR_THE_DRIVER: &[(&str, &str)] = &[
    ("channel_binding", "channel_binding"),
    ("connect_timeout", "connect_timeout"),
    ("keepalives", "keepalives"),
    ("keepalives_count", "keepalives_retries"),
    ("keepalives_idle", "keepalives_idle"),
    ("keepalives_interval", "keepalives_interval"),
    ("options", "options"),
    ("sslnegotiation", "sslnegotiation"),
    ("tcp_user_timeout", "tcp_user_timeout"),
];

/// Each gives a row that says why a server is not the wanted one.
const IF_NOT_WRITABLE: &str =
    "SELECT 'it is read-only' WHERE pg_catalog.current_setting('transaction_read_only')::pg_catalog.bool";
const IF_NOT_READ_ONLY: &str =
    "SELECT 'it is not read-only' WHERE NOT pg_catalog.current_setting('transaction_read_only')::pg_catalog.bool";
const IF_NOT_PRIMARY: &str = "SELECT 'it is a standby' WHERE pg_catalog.pg_is_in_recovery()";
const IF_NOT_STANDBY: &str = "SELECT 'it is not a standby' WHERE NOT pg_catalog.pg_is_in_recovery()";

#[derive(Clone)]
pub struct Server {
    /// A name, an address or a socket's folder.
    host: String,
    address: Option<IpAddr>,
    port: u16,
    config: Config,
    tls: Tls,
    objection: Option<&'static str>,
}

impl Server {
    pub fn all(parameters: &Parameters) -> Result<Vec<Self>> {
        let [hosts, addresses, ports] = ["host", "hostaddr", "port"].map(|keyword| parameters.list(keyword));
        let count = hosts.len().max(addresses.len()).max(1);
        ensure!(
            [&hosts, &addresses].iter().all(|list| [0, count].contains(&list.len())),
            "give a hostaddr for each host"
        );
        ensure!([0, 1, count].contains(&ports.len()), "give one port, or one for each host");
        let objection = match parameters.get("target_session_attrs").unwrap_or("any") {
            "any" | "prefer-standby" => (count > 1).then_some(IF_NOT_WRITABLE),
            "read-write" => Some(IF_NOT_WRITABLE),
            "read-only" => Some(IF_NOT_READ_ONLY),
            "primary" => Some(IF_NOT_PRIMARY),
            "standby" => Some(IF_NOT_STANDBY),
            _ => bail!("target_session_attrs must be any, read-write, read-only, primary, standby or prefer-standby"),
        };
        let config = common_config(parameters)?;
        let server = |index: usize| {
            let item = |list: &[&'_ str]| {
                list.get(index).or(list.first()).filter(|item| !item.is_empty()).map(|item| item.to_string())
            };
            let address =
                item(&addresses).map(|address| address.parse()).transpose().context("hostaddr is not valid")?;
            let port = item(&ports).map_or(Ok(DEFAULT_PORT), |port| port.parse());
            let port = port.map_err(|_| anyhow!("a port is not a number up to 65535; {ENCODING_HINT}"))?;
            let host = item(&hosts).or(item(&addresses)).unwrap_or(default_socket_folder().into());
            let mut config = config.clone();
            if let Some(password) = password(parameters, &config, &host, port)? {
                config.password(password);
            }
            config.host(&host).port(port);
            Ok(Self { tls: Tls::new(parameters, &host)?, host, address, port, config, objection })
        };
        (0..count).map(server).collect()
    }

    /// A name may have many addresses, of which any may be silent.
    pub async fn connect(self) -> Result<Client, Failures> {
        if self.address.is_some() || self.host.starts_with('/') {
            return self.connect_in_time().await;
        }
        let found = tokio::net::lookup_host((self.host.as_str(), self.port)).await;
        let addresses: Vec<_> = found.map_err(|error| self.failure(error, false))?.collect();
        let servers: Vec<_> =
            addresses.iter().map(|found| Self { address: Some(found.ip()), ..self.clone() }).collect();
        first_success(servers.into_iter().map(Self::connect_in_time)).await
    }

    /// The driver's own time-out covers the socket, but not a server that accepts and stays silent.
    async fn connect_in_time(self) -> Result<Client, Failures> {
        let timeout = self.config.get_connect_timeout().copied().unwrap_or(CONNECT_TIMEOUT);
        let connected = tokio::time::timeout(timeout, self.negotiate()).await;
        connected.unwrap_or_else(|_| Err(self.failure(format_args!("no answer in {timeout:?}"), false)))
    }

    async fn negotiate(&self) -> Result<Client, Failures> {
        let is_local = self.address.is_none();
        let mut failures = Failures::default();
        for &mode in if is_local { &[SslMode::Disable] } else { self.tls.attempts } {
            let error = match self.log_in(mode).await {
                Ok(Ok(client)) => return Ok(client),
                Ok(Err(objection)) => return Err(self.failure(objection, false)),
                Err(error) => error,
            };
            let failure = self.failure(describe(&error), is_refusal(&error));
            if !failure.refused {
                return Err(failure);
            }
            failures.add(failure);
            // Only a failed handshake or a line of pg_hba.conf can come out otherwise in the next mode.
            if tls_fault(&error).is_none() && error.code() != Some(&SqlState::INVALID_AUTHORIZATION_SPECIFICATION) {
                break;
            }
        }
        Err(failures)
    }

    /// The inner error says why this is the wrong server.
    async fn log_in(&self, mode: SslMode) -> Result<Result<Client, String>, tokio_postgres::Error> {
        let mut config = self.config.clone();
        if let Some(address) = self.address {
            config.hostaddr(address);
        }
        let (client, connection) = config.ssl_mode(mode).connect(self.tls.clone()).await?;
        tokio::spawn(connection);
        let Some(objection) = self.objection else { return Ok(Ok(client)) };
        let objection = client.simple_query(objection).await?.into_iter().find_map(|message| match message {
            SimpleQueryMessage::Row(row) => row.get(0).map(str::to_owned),
            _ => None,
        });
        Ok(objection.map_or(Ok(client), Err))
    }

    fn failure(&self, reason: impl std::fmt::Display, refused: bool) -> Failures {
        Failures { reasons: vec![format!("{} port {}: {reason}", self.host, self.port)], refused }
    }
}

fn common_config(parameters: &Parameters) -> Result<Config> {
    let pair = |&(keyword, name): &(&str, &str)| {
        Some(format!("{name}='{}' ", parameters.get(keyword)?.replace('\\', r"\\").replace('\'', r"\'")))
    };
    let mut config: Config = FOR_THE_DRIVER.iter().filter_map(pair).collect::<String>().parse()?;
    let user = parameters.get("user").map_or_else(whoami::username, |user| Ok(user.into())).context("name a user")?;
    config.dbname(parameters.get("dbname").unwrap_or(&user)).user(&user);
    let name = parameters.get("application_name").or(parameters.get("fallback_application_name"));
    config.application_name(name.unwrap_or("outbox"));
    // The system takes hours to notice a dead connection.
    if config.get_tcp_user_timeout().is_none() {
        config.tcp_user_timeout(4 * CONNECT_TIMEOUT);
    }
    if parameters.get("keepalives_idle").is_none() {
        config.keepalives_idle(2 * CONNECT_TIMEOUT);
    }
    Ok(config)
}

/// Where Linux distributions put it, or else where PostgreSQL itself does.
fn default_socket_folder() -> &'static str {
    Some("/var/run/postgresql").filter(|folder| Path::new(folder).is_dir()).unwrap_or("/tmp")
}

fn password(parameters: &Parameters, config: &Config, host: &str, port: u16) -> Result<Option<String>> {
    if let Some(password) = parameters.get("password") {
        return Ok(Some(password.into()));
    }
    let Some(path) = parameters.file("passfile", ".pgpass").filter(|path| path.exists()) else { return Ok(None) };
    let host = if host == default_socket_folder() { "localhost" } else { host };
    let [name, user] = [config.get_dbname(), config.get_user()].map(Option::unwrap_or_default);
    Ok(files::password(&read_text(&path)?, [host, &port.to_string(), name, user]))
}
