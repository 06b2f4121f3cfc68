//! Loopback ports that stay free while their server is down.

use std::fmt;
use std::net::{Ipv4Addr, TcpListener, UdpSocket};

/// A TCP port below the range that outgoing connections draw from. Holding its UDP twin keeps other harnesses off it.
pub struct Port {
    pub number: u16,
    _claim: UdpSocket,
}

impl Port {
    pub fn reserve() -> Self {
        let claim = |number| {
            let claim = UdpSocket::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
            TcpListener::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
            Some(Self { number, _claim: claim })
        };
        (0..1000).find_map(|_| claim(fastrand::u16(12_000..32_000))).expect("a free loopback port")
    }
}

/// As `host:port`.
impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "127.0.0.1:{}", self.number)
    }
}
