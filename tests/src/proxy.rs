//! A TCP proxy that plays a bad network.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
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

/// Sees requests until it names the link to change to.
type Trigger = Box<dyn FnMut(&mut [u8]) -> Option<Link> + Send>;

struct Network {
    link: watch::Sender<Link>,
    target: Mutex<String>,
    /// Connections of an earlier era pass nothing.
    era: AtomicU64,
    trigger: Mutex<Option<Trigger>>,
}

pub struct Proxy {
    pub port: Arc<Port>,
    network: Arc<Network>,
    task: JoinHandle<()>,
}

impl Proxy {
    /// A proxy for PostgreSQL's port. Brokers need [`Kafka::proxies`](crate::Kafka::proxies).
    pub async fn to(target: &Port) -> Self {
        Self::listen(Port::reserve().into(), target).await
    }

    pub(crate) async fn listen(port: Arc<Port>, target: &Port) -> Self {
        let listener = TcpListener::bind(port.to_string()).await.unwrap();
        let (link, target) = (watch::Sender::new(Link::Up), target.to_string().into());
        let network = Arc::new(Network { link, target, era: 0.into(), trigger: None.into() });
        let shared = network.clone();
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(shared.clone().connect(client));
                while connections.try_join_next().is_some() {}
            }
        });
        Self { port, network, task }
    }

    pub fn set(&self, link: Link) {
        self.network.trigger.lock().unwrap().take();
        self.network.link.send_replace(link);
    }

    pub fn link(&self) -> Link {
        *self.network.link.borrow()
    }

    /// New connections go there.
    pub fn retarget(&self, target: &Port) {
        *self.network.target.lock().unwrap() = target.to_string();
    }

    /// Leaves the present connections half-open for good, as a firewall does that forgets them. New ones work.
    pub fn strand(&self) {
        self.network.era.fetch_add(1, SeqCst);
    }

    /// Passes on the first request that `is_last` accepts, and becomes a black hole before the reply.
    pub fn black_hole_after(&self, mut is_last: impl FnMut(&[u8]) -> bool + Send + 'static) {
        self.intercept(move |request| is_last(request).then_some(Link::BlackHole));
    }

    /// Lets `trigger` see and change each piece of each request, until it returns the link to change to.
    pub fn intercept(&self, trigger: impl FnMut(&mut [u8]) -> Option<Link> + Send + 'static) {
        *self.network.trigger.lock().unwrap() = Some(Box::new(trigger));
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// Whether these bytes begin Kafka's `EndTxn` request, which commits a transaction.
pub fn is_kafka_commit(request: &[u8]) -> bool {
    matches!(request, [0, 0, 0, _, 0, 26, ..])
}

impl Network {
    async fn connect(self: Arc<Self>, client: TcpStream) -> io::Result<()> {
        let (target, era) = (self.target.lock().unwrap().clone(), self.era.load(SeqCst));
        let server = TcpStream::connect(target).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let ((from_client, to_client), (from_server, to_server)) = (client.into_split(), server.into_split());
        let mut link = self.link.subscribe();
        tokio::select! {
            biased;
            _ = link.wait_for(|&link| link == Link::Cut) => {}
            _ = self.forward(from_client, to_server, era, true) => {}
            _ = self.forward(from_server, to_client, era, false) => {}
        }
        Ok(())
    }

    async fn forward(&self, mut from: OwnedReadHalf, mut to: OwnedWriteHalf, era: u64, are_requests: bool) {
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
            let mut link = self.link.subscribe();
            loop {
                let chunk = in_flight.recv().await;
                let current = *link.wait_for(|&link| link != Link::BlackHole).await.ok()?;
                if self.era.load(SeqCst) != era {
                    std::future::pending::<()>().await;
                }
                let (sent, mut bytes) = chunk?;
                if let Link::Delayed(delay) = current {
                    sleep_until(sent + delay).await;
                }
                if are_requests {
                    self.trigger
                        .lock()
                        .unwrap()
                        .take_if(|trigger| trigger(&mut bytes).map(|next| self.link.send_replace(next)).is_some());
                }
                to.write_all(&bytes).await.ok()?;
            }
        };
        let _: Option<()> = tokio::select! { never = read => never, closed = write => closed };
    }
}
