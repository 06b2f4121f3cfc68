//! Child processes that log to a file and never outlive their handle.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Mutex;

use crate::{eventually, janitor};

pub struct Process {
    name: String,
    child: Mutex<Child>,
    pid: u32,
    log: PathBuf,
    stop_signal: &'static str,
}

impl Process {
    /// Appends the command's output to `log`. `stop_signal` must end it at once.
    pub fn spawn(name: &str, command: &mut Command, log: &Path, stop_signal: &'static str) -> Self {
        let output = File::options().create(true).append(true).open(log).unwrap();
        command.stdin(Stdio::null()).stdout(output.try_clone().unwrap()).stderr(output).process_group(0);
        let child = command.spawn().unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
        let pid = child.id();
        janitor::watch(pid, stop_signal);
        Self { name: name.to_owned(), child: Mutex::new(child), pid, log: log.to_owned(), stop_signal }
    }

    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Sends a signal, named as in `kill -s`, unless the process has ended.
    pub fn signal(&self, name: &str) {
        if self.exit_status().is_none() {
            signal(self.pid, name);
        }
    }

    /// `None` while it runs.
    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.child.lock().unwrap().try_wait().unwrap().inspect(|_| janitor::forget(self.pid))
    }

    pub fn assert_running(&self) {
        if let Some(status) = self.exit_status() {
            panic!("{} ended with {status}:\n{}", self.name, tail(&self.log()));
        }
    }

    /// Waits for it to end.
    pub async fn exited(&self) -> ExitStatus {
        eventually(&format!("{} ends", self.name), async || self.exit_status().is_some()).await;
        self.exit_status().unwrap()
    }

    /// SIGKILL, and waits for the end.
    pub async fn kill(&self) {
        self.signal("KILL");
        self.exited().await;
    }

    /// SIGTERM, and waits for the end.
    pub async fn terminate(&self) -> ExitStatus {
        self.signal("TERM");
        self.exited().await
    }

    pub fn freeze(&self) {
        self.signal("STOP");
    }

    pub fn thaw(&self) {
        self.signal("CONT");
    }

    /// Its stdout and stderr so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    pub fn log_path(&self) -> &Path {
        &self.log
    }

    pub async fn wait_for_log(&self, text: &str) {
        eventually(&format!("{} logs {text:?}", self.name), async || self.log().contains(text)).await;
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let state = self.exit_status().map_or("running".to_owned(), |status| status.to_string());
            eprintln!("---- the log of {} ({state}) ends with ----\n{}", self.name, tail(&self.log()));
        }
        self.signal(self.stop_signal);
        self.thaw();
        self.child.get_mut().unwrap().wait().ok();
        janitor::forget(self.pid);
    }
}

fn tail(log: &str) -> String {
    let mut lines: Vec<String> = log.lines().rev().take(40).map(|line| line.chars().take(400).collect()).collect();
    lines.reverse();
    lines.join("\n")
}

/// Through the shell, since the standard library sends only SIGKILL.
pub(crate) fn signal(pid: u32, name: &str) {
    Command::new("sh").args(["-c", &format!("kill -s {name} {pid}")]).output().expect("start sh");
}

/// A command that the caller's own PostgreSQL, Kafka or relay settings cannot point elsewhere.
pub(crate) fn isolated(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os() {
        if ["PG", "OUTBOX_", "KAFKA_", "FAILPOINTS"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command.env("RUST_BACKTRACE", "0");
    command
}

#[derive(Debug)]
pub struct Finished {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    /// The output of a command that must have succeeded.
    #[track_caller]
    pub fn success(self) -> String {
        assert!(self.status.success(), "the command ended with {}:\n{}{}", self.status, self.stdout, self.stderr);
        self.stdout
    }

    /// The complaint of a command that must have failed.
    #[track_caller]
    pub fn failure(self) -> String {
        assert!(!self.status.success(), "the command succeeded:\n{}{}", self.stdout, self.stderr);
        self.stderr
    }
}

/// Runs a command to its end.
pub async fn run(command: Command) -> Finished {
    let what = format!("{command:?}");
    let mut command = tokio::process::Command::from(command);
    let output = tokio::time::timeout(5 * crate::PATIENCE, command.kill_on_drop(true).output()).await;
    let output = output.unwrap_or_else(|_| panic!("{what} hangs")).unwrap_or_else(|error| panic!("{what}: {error}"));
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Finished { status: output.status, stdout: text(&output.stdout), stderr: text(&output.stderr) }
}
