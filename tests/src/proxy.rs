//! A TCP proxy that plays a bad network.

use std::sync::Arc;
use std::time::Duration;

use tokio::io::{self, AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, watch};
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{Instant, sleep_until};

use crate::Port;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    Up,
    /// Adds this much each way.
    Delayed(Duration),
    /// Closes every connection, and each new one at once.
    Cut,
    /// Passes nothing, not even a close, until the link changes.
    BlackHole,
}

pub struct Proxy {
    pub port: Arc<Port>,
    link: watch::Sender<Link>,
    task: JoinHandle<()>,
}

impl Proxy {
    /// A proxy for PostgreSQL's port. Brokers need [`Kafka::proxies`](crate::Kafka::proxies).
    pub async fn to(target: &Port) -> Self {
        Self::listen(Port::reserve().into(), target).await
    }

    pub(crate) async fn listen(port: Arc<Port>, target: &Port) -> Self {
        let listener = TcpListener::bind(port.to_string()).await.unwrap();
        let (link, current) = watch::channel(Link::Up);
        let target = target.to_string();
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(connect(client, target.clone(), current.clone()));
                while connections.try_join_next().is_some() {}
            }
        });
        Self { port, link, task }
    }

    pub fn set(&self, link: Link) {
        self.link.send_replace(link);
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn connect(client: TcpStream, target: String, mut link: watch::Receiver<Link>) -> io::Result<()> {
    let server = TcpStream::connect(target).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((from_client, to_client), (from_server, to_server)) = (client.into_split(), server.into_split());
    let (up, down) = (forward(from_client, to_server, link.clone()), forward(from_server, to_client, link.clone()));
    tokio::select! {
        biased;
        _ = link.wait_for(|&link| link == Link::Cut) => {}
        _ = up => {}
        _ = down => {}
    }
    Ok(())
}

async fn forward(mut from: OwnedReadHalf, mut to: OwnedWriteHalf, mut link: watch::Receiver<Link>) {
    // Reading runs ahead of writing, so that a delay does not limit the bandwidth.
    let (sender, mut in_flight) = mpsc::channel(1024);
    let read = async move {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(length @ 1..) = from.read(&mut buffer).await {
            sender.send((Instant::now(), buffer[..length].to_vec())).await.ok();
        }
        drop(sender);
        std::future::pending().await
    };
    let write = async {
        loop {
            let chunk = in_flight.recv().await;
            let current = *link.wait_for(|&link| link != Link::BlackHole).await.ok()?;
            let (sent, bytes) = chunk?;
            if let Link::Delayed(delay) = current {
                sleep_until(sent + delay).await;
            }
            to.write_all(&bytes).await.ok()?;
        }
    };
    let _: Option<()> = tokio::select! { never = read => never, closed = write => closed };
}
