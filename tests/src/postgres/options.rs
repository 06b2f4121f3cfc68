//! How a new server is set up.

use super::Postgres;
use crate::{environment, run};

const SETTINGS: &[(&str, &str)] = &[
    ("shared_preload_libraries", "outbox"),
    ("wal_level", "logical"),
    ("listen_addresses", "127.0.0.1"),
    ("unix_socket_directories", ""),
    ("max_prepared_transactions", "100"),
    ("max_worker_processes", "24"),
    ("log_line_prefix", "%m [%p] %b: "),
    ("timezone", "UTC"),
    ("log_timezone", "UTC"),
    // Tests crash processes, never the kernel.
    ("fsync", "off"),
    // Keeps shared memory in the data directory, where a killed server cannot leak it.
    ("dynamic_shared_memory_type", "mmap"),
];

#[derive(Clone)]
pub struct PostgresOptions {
    major: u32,
    encoding: String,
    settings: Vec<(String, String)>,
}

impl PostgresOptions {
    /// A line of postgresql.conf. The value needs no quotes.
    pub fn set(mut self, name: &str, value: &str) -> Self {
        self.settings.push((name.to_owned(), value.to_owned()));
        self
    }

    pub fn without_preload(self) -> Self {
        self.set("shared_preload_libraries", "")
    }

    /// Another major than the one under test; `make test-full` provides them all.
    pub fn major(self, major: u32) -> Self {
        Self { major, ..self }
    }

    pub fn encoding(self, encoding: &str) -> Self {
        Self { encoding: encoding.to_owned(), ..self }
    }

    /// A new cluster that is not running yet, as pg_upgrade wants it.
    pub async fn init(self) -> Postgres {
        let server = Postgres::empty(self.major);
        let mut initdb = server.tool("initdb");
        initdb.args(["--no-sync", "--auth=trust", "--username=postgres", "--locale=C", "--encoding", &self.encoding]);
        run(initdb).await.success();
        let own = self.settings.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        for (name, value) in SETTINGS.iter().copied().chain(own) {
            server.configure(name, value);
        }
        server
    }

    pub async fn start(self) -> Postgres {
        let mut server = self.init().await;
        server.start_again().await;
        server
    }
}

impl Postgres {
    pub fn options() -> PostgresOptions {
        PostgresOptions { major: environment::major(), encoding: "UTF8".to_owned(), settings: Vec::new() }
    }
}
