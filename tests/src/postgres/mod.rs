//! A throw-away PostgreSQL server.

mod copies;
mod options;

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

pub use self::options::PostgresOptions;
use crate::process::{isolated, signal};
use crate::procfs::{children_of, is_root, state};
use crate::{Database, Port, Process, environment, eventually, run, scratch_dir};

/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65534;

/// Trusts every loopback connection. The superuser is `postgres`.
pub struct Postgres {
    postmaster: Option<Process>,
    pub major: u32,
    pub port: Port,
    dir: TempDir,
}

impl Postgres {
    /// With the library preloaded and `wal_level = logical`, but without `CREATE EXTENSION`.
    pub async fn start() -> Self {
        Self::options().start().await
    }

    fn empty(major: u32) -> Self {
        let dir = scratch_dir();
        if is_root() {
            chown(&dir, Some(NOBODY), Some(NOBODY)).unwrap();
        }
        Self { postmaster: None, major, port: Port::reserve(), dir }
    }

    /// The database `postgres`, as the superuser.
    pub fn db(&self) -> Database {
        self.database("postgres", "postgres")
    }

    pub fn database(&self, name: &str, user: &str) -> Database {
        Database { url: format!("postgres://{user}@{}/{name}", self.port) }
    }

    pub async fn create_database(&self, name: &str) -> Database {
        self.db().run(&format!("CREATE DATABASE \"{name}\"")).await;
        self.database(name, "postgres")
    }

    /// A folder that the server and its tools can write to, and the tools' working directory.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub fn data_dir(&self) -> PathBuf {
        self.dir().join("data")
    }

    /// Everything logged, over all restarts.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.dir().join("log")).unwrap_or_default()).into_owned()
    }

    pub async fn wait_for_log(&self, text: &str) {
        eventually(&format!("PostgreSQL logs {text:?}"), async || self.log().contains(text)).await;
    }

    /// One of PostgreSQL's programs, run as the server's user and aimed at this server.
    pub fn tool(&self, program: &str) -> Command {
        let mut command = isolated(environment::postgres_bin(self.major).join(program));
        command.current_dir(self.dir()).env("HOME", self.dir()).env("LC_ALL", "C").env("PGDATA", self.data_dir());
        command.env("PGHOST", "127.0.0.1").env("PGPORT", self.port.number.to_string()).env("PGUSER", "postgres");
        if is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    /// The output of a [tool](Self::tool) that must succeed: `run_tool("pg_dump", &["-Fc", "-f", "dump"])`.
    pub async fn run_tool(&self, program: &str, arguments: &[&str]) -> String {
        let mut command = self.tool(program);
        command.args(arguments);
        run(command).await.success()
    }

    pub async fn psql(&self, sql: &str) -> String {
        self.run_tool("psql", &["-XAtq", "-v", "ON_ERROR_STOP=1", "-c", sql]).await.trim_end().to_owned()
    }

    /// Adds a line to postgresql.conf, for the next reload or start.
    pub fn configure(&self, name: &str, value: &str) {
        let mut file = File::options().append(true).open(self.data_dir().join("postgresql.conf")).unwrap();
        writeln!(file, "{name} = '{}'", value.replace('\'', "''")).unwrap();
    }

    /// Changes a setting and [reloads](Self::reload).
    pub async fn set(&self, name: &str, value: &str) {
        self.configure(name, value);
        self.reload().await;
    }

    /// Returns when new sessions see the new configuration.
    pub async fn reload(&self) {
        let before = self.db().text("SELECT pg_conf_load_time()").await;
        self.postmaster().signal("HUP");
        self.db().wait_for(&format!("SELECT pg_conf_load_time() > '{before}'")).await;
    }

    pub fn postmaster(&self) -> &Process {
        self.postmaster.as_ref().expect("the server is running")
    }

    /// Starts a stopped server on its old port, and waits until it takes connections.
    pub async fn start_again(&mut self) {
        self.postmaster.take_if(|postmaster| postmaster.exit_status().is_some());
        assert!(self.postmaster.is_none(), "the server is already running");
        let mut command = self.tool("postgres");
        let name = format!("PostgreSQL at {}", self.port);
        self.postmaster = Some(Process::spawn(&name, &mut command, &self.dir().join("log"), "QUIT"));
        self.wait_until_ready().await;
    }

    async fn wait_until_ready(&self) {
        eventually("PostgreSQL takes connections", async || {
            self.postmaster().assert_running();
            self.db().holds("SELECT true").await
        })
        .await;
    }

    /// A fast shutdown, which must succeed.
    pub async fn stop(&mut self) {
        self.postmaster().signal("INT");
        assert!(self.postmaster().exited().await.success(), "PostgreSQL did not shut down cleanly");
        self.postmaster = None;
    }

    pub async fn restart(&mut self) {
        self.stop().await;
        self.start_again().await;
    }

    /// SIGKILL for the postmaster and all its children. The server stays down.
    pub async fn kill(&mut self) {
        let postmaster = self.postmaster();
        // Stopped first, so that it starts no child behind our back.
        postmaster.freeze();
        eventually("the postmaster stops", async || state(postmaster.pid()) == Some('T')).await;
        let children = children_of(postmaster.pid());
        children.iter().for_each(|&child| signal(child, "KILL"));
        postmaster.kill().await;
        let is_gone = |&pid: &u32| state(pid).is_none_or(|state| state == 'Z');
        eventually("the server's processes are gone", async || children.iter().all(is_gone)).await;
        self.postmaster = None;

        // The seventh line names the System V segment, which nothing frees if the server never starts again.
        let lock_file = fs::read_to_string(self.data_dir().join("postmaster.pid")).unwrap();
        let mut ipcrm = Command::new("ipcrm");
        ipcrm.arg("-m").args(lock_file.lines().nth(6).and_then(|line| line.split_whitespace().nth(1)));
        run(ipcrm).await.success();
    }

    /// [Kills](Self::kill) the server, starts it, and waits for its recovery.
    pub async fn crash(&mut self) {
        self.kill().await;
        self.start_again().await;
    }

    /// SIGKILL for one process of a `backend_type`, such as `outbox keeper` or `checkpointer`. The postmaster then
    /// resets the whole server, and this waits for the recovery.
    pub async fn crash_backend(&self, backend_type: &str) {
        let resets = || self.log().matches("all server processes terminated; reinitializing").count();
        let before = resets();
        self.signal_backend(backend_type, "KILL").await;
        eventually("the postmaster resets the server", async || resets() > before).await;
        self.wait_until_ready().await;
    }

    /// Waits for a process of a `backend_type`, sends it a signal, and returns its pid.
    pub async fn signal_backend(&self, backend_type: &str, name: &str) -> u32 {
        let sql = format!(
            "SELECT pid FROM pg_stat_activity WHERE backend_type = '{backend_type}' AND pid <> pg_backend_pid()"
        );
        let mut pids: Vec<i32> = Vec::new();
        eventually(&format!("there is a {backend_type}"), async || {
            pids = self.db().column(&sql).await;
            !pids.is_empty()
        })
        .await;
        signal(pids[0].cast_unsigned(), name);
        pids[0].cast_unsigned()
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        if std::thread::panicking() && self.postmaster.is_some() {
            let mut psql = self.tool("psql");
            psql.env("PGCONNECT_TIMEOUT", "10").env("PGOPTIONS", "-c statement_timeout=10s");
            if let Ok(output) = psql.args(["-Xx", "-c", "TABLE outbox.status"]).output() {
                let text = [output.stdout, output.stderr].concat();
                eprintln!("---- outbox.status at {} ----\n{}", self.port, String::from_utf8_lossy(&text));
            }
        }
    }
}
