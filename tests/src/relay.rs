//! The `outbox` binary.

use std::ops::Deref;
use std::process::Command;

use tempfile::TempDir;

use crate::process::isolated;
use crate::{Process, environment, scratch_dir};

/// `outbox` with these arguments and no others, for [`run`](crate::run) or [`Relay::spawn`].
pub fn outbox(arguments: &[&str]) -> Command {
    let mut command = isolated(environment::relay_binary());
    command.args(arguments).env("NO_COLOR", "1");
    command
}

/// How to start a relay. It can start many.
#[derive(Clone)]
pub struct RelayOptions {
    database_url: String,
    brokers: String,
    topic: Option<String>,
    arguments: Vec<String>,
    variables: Vec<(String, String)>,
}

impl RelayOptions {
    pub fn new(database_url: &str, brokers: &str) -> Self {
        let (database_url, brokers) = (database_url.to_owned(), brokers.to_owned());
        Self { database_url, brokers, topic: None, arguments: Vec::new(), variables: Vec::new() }
    }

    pub fn database_url(self, url: &str) -> Self {
        Self { database_url: url.to_owned(), ..self }
    }

    pub fn brokers(self, brokers: &str) -> Self {
        Self { brokers: brokers.to_owned(), ..self }
    }

    pub fn topic(self, template: &str) -> Self {
        Self { topic: Some(template.to_owned()), ..self }
    }

    pub fn args(mut self, arguments: &[&str]) -> Self {
        self.arguments.extend(arguments.iter().map(|&argument| argument.to_owned()));
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.variables.push((name.to_owned(), value.to_owned()));
        self
    }

    /// In the syntax of the `fail` crate: `name=action;name=action`.
    pub fn failpoints(self, failpoints: &str) -> Self {
        self.env("FAILPOINTS", failpoints)
    }

    pub fn spawn(&self) -> Relay {
        Relay::spawn(self.command())
    }

    /// Unless the test sets a start-up time-out, the relay waits for ever, so that a slow machine cannot fail it.
    pub fn command(&self) -> Command {
        let mut command = outbox(&["relay", "--database-url", &self.database_url, "--brokers", &self.brokers]);
        command.args(self.topic.iter().flat_map(|topic| ["--topic", topic])).args(&self.arguments);
        if !self.arguments.iter().any(|argument| argument.starts_with("--startup-timeout")) {
            command.args(["--startup-timeout", "0s"]);
        }
        command.envs(self.variables.iter().cloned());
        command
    }
}

/// A running relay. Signals, its log and its exit status are those of [`Process`].
#[must_use = "a relay is killed when it is dropped"]
pub struct Relay {
    process: Process,
    _dir: TempDir,
}

impl Relay {
    pub fn spawn(mut command: Command) -> Self {
        let dir = scratch_dir();
        Self { process: Process::spawn("the relay", &mut command, &dir.path().join("log"), "KILL"), _dir: dir }
    }

    /// Whether `outbox.status` calls it so.
    pub fn is_named(&self, name: &str) -> bool {
        name.ends_with(&format!(":{}", self.pid()))
    }
}

impl Deref for Relay {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}
