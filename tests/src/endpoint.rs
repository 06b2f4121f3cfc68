//! A client for what `--listen` serves.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::{Port, eventually};

/// A loopback address for an HTTP server: `stack.relay().args(&["--listen", &endpoint.address()])`.
pub struct Endpoint(Port);

impl Endpoint {
    pub fn reserve() -> Self {
        Self(Port::reserve())
    }

    pub fn address(&self) -> String {
        self.0.to_string()
    }

    /// The status code and the body. Waits until something listens.
    pub async fn get(&self, path: &str) -> (u16, String) {
        let mut answer = String::new();
        eventually(&format!("{path} answers"), async || {
            answer.clear();
            let Ok(mut stream) = TcpStream::connect(self.address()).await else { return false };
            stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await.is_ok()
                && stream.read_to_string(&mut answer).await.is_ok_and(|length| length > 0)
        })
        .await;
        let (head, body) = answer.split_once("\r\n\r\n").expect("an HTTP answer");
        (head.split(' ').nth(1).and_then(|code| code.parse().ok()).expect("a status code"), body.to_owned())
    }

    /// The value of a series, named with its labels as `/metrics` prints them.
    pub async fn metric(&self, series: &str) -> Option<f64> {
        let (_, metrics) = self.get("/metrics").await;
        metrics.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
    }

    pub async fn wait_for_metric(&self, series: &str, value: f64) {
        eventually(&format!("{series} is {value}"), async || self.metric(series).await == Some(value)).await;
    }
}
