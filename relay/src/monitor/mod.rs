//! What `--listen` serves: `/metrics`, `/livez` and `/readyz`.
//!
//! Requests are answered from the last reading of `outbox.status`, so none waits for PostgreSQL or adds to its load.

mod cause;
mod health;
pub mod metrics;
mod status;
mod verdict;

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tiny_http::{Header, Response, Server};
use tokio::runtime::Handle;
use tokio::sync::watch;

pub use self::cause::Cause;
pub use self::health::{Health, relay_name};
pub use self::status::{Status, StatusReader};
use self::verdict::Verdict;
use crate::database::Database;

const READ_INTERVAL: Duration = Duration::from_secs(1);
const TEXT: &str = "text/plain; charset=utf-8";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// A port alone is on loopback.
pub fn parse_address(text: &str) -> Result<SocketAddr> {
    if let Ok(port) = text.strip_prefix(':').unwrap_or(text).parse::<u16>() {
        return Ok((Ipv4Addr::LOCALHOST, port).into());
    }
    let mut addresses = text.to_socket_addrs().context("give a port, or an address such as 0.0.0.0:9464")?;
    addresses.next().context("the host has no address")
}

/// Serves until the process ends. `relay` is the relay in this process, if there is one.
pub fn serve(address: SocketAddr, database: &Database, relay: Option<Arc<Health>>, runtime: &Handle) -> Result<()> {
    let server = Server::http(address).map_err(|error| anyhow!("cannot listen on {address}: {error}"))?;
    tracing::info!("listening on http://{}", server.server_addr());
    let (latest, reading) = watch::channel(Err("outbox.status has not been read yet".to_owned()));
    let mut reader = StatusReader::new(database);
    runtime.spawn(async move {
        loop {
            _ = latest.send_replace(reader.read().await.map_err(|error| format!("{error:#}")));
            tokio::time::sleep(READ_INTERVAL).await;
        }
    });
    std::thread::spawn(move || {
        for request in server.incoming_requests() {
            let reading = reading.borrow().clone();
            let (code, content_type, body) = answer(request.url(), &reading, relay.as_deref());
            let header = Header::from_bytes("Content-Type", content_type).expect("it is ASCII");
            let response = Response::from_string(body).with_status_code(code).with_header(header);
            // Answering waits for the client, and one that stalls must not fail /livez for the others.
            _ = std::thread::Builder::new().spawn(move || request.respond(response));
        }
    });
    Ok(())
}

fn answer(url: &str, reading: &Result<Status, String>, relay: Option<&Health>) -> (u16, &'static str, String) {
    let verdict = Verdict::of(reading, relay);
    match url.split_once('?').map_or(url, |(path, _)| path) {
        "/livez" => (200, TEXT, "ok\n".into()),
        "/readyz" => (if verdict.trouble.is_none() { 200 } else { 503 }, TEXT, format!("{verdict}\n")),
        "/metrics" => (200, OPEN_METRICS, metrics::render(reading.as_ref().ok(), &verdict)),
        _ => (404, TEXT, "the paths are /metrics, /livez and /readyz\n".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_named_address_leaves_loopback() {
        let parsed = |text| parse_address(text).unwrap().to_string();
        assert_eq!(["9464", ":9464", "0.0.0.0:1"].map(parsed), ["127.0.0.1:9464", "127.0.0.1:9464", "0.0.0.0:1"]);
        assert!(parse_address("70000").unwrap_err().to_string().contains("give a port"));
    }
}
