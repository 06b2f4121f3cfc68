//! What the thread that delivers and the tasks around it tell each other.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

use crate::monitor::Cause;
use crate::monitor::metrics::METRICS;
use crate::terminal::printable;

/// A problem that lasts is logged again after this, whatever its wording.
const LOG_INTERVAL: Duration = Duration::from_secs(10);
const LONG_TASK: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Health {
    stopping: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Why events do not flow. It outlasts sessions, and goes into `outbox.status`.
    problem: Option<String>,
    logged_at: Option<Instant>,
    task: Option<(&'static str, Instant)>,
    /// Why this session must end, as a task found out.
    failure: Option<String>,
}

impl Health {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder of the lock panics")
    }

    pub fn stop(&self) {
        self.stopping.store(true, Relaxed);
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Relaxed)
    }

    pub fn stalled(&self, problem: String) {
        let (problem, mut state) = (printable(&problem), self.state());
        if state.logged_at.is_none_or(|logged| logged.elapsed() >= LOG_INTERVAL)
            || !same_cause(state.problem.as_deref(), &problem)
        {
            let cause = Cause::of(&problem).name();
            tracing::warn!(cause, "{problem}");
            METRICS.errors.of(cause).inc();
            state.logged_at = Some(Instant::now());
        }
        state.problem = Some(problem);
    }

    /// Like [`Self::stalled`], for a problem that someone else will log.
    pub fn note(&self, problem: String) {
        let mut state = self.state();
        let problem = printable(&problem);
        state.logged_at = state.logged_at.filter(|_| same_cause(state.problem.as_deref(), &problem));
        state.problem = Some(problem);
    }

    pub fn flowing(&self) {
        if self.state().problem.take().is_some() {
            tracing::info!("delivering again");
        }
    }

    pub fn problem(&self) -> Option<String> {
        let state = self.state();
        let overdue = state.task.filter(|(_, began)| began.elapsed() >= LONG_TASK);
        overdue.map(|(problem, _)| problem.to_owned()).or_else(|| state.problem.clone())
    }

    /// Does work that holds up delivery. If that takes long, it shows as this problem.
    pub fn while_busy<T>(&self, problem: &'static str, work: impl FnOnce() -> T) -> T {
        self.state().task = Some((problem, Instant::now()));
        let result = work();
        self.state().task = None;
        result
    }

    pub fn fail_session(&self, error: &anyhow::Error) {
        self.state().failure.get_or_insert_with(|| format!("{error:#}"));
    }

    pub fn new_session(&self) {
        self.state().failure = None;
    }

    pub fn check(&self) -> Result<()> {
        self.state().failure.clone().map_or(Ok(()), |failure| Err(anyhow!(failure)))
    }

    /// Sleeps, unless the relay is stopping.
    pub fn sleep(&self, duration: Duration) {
        let deadline = Instant::now() + duration;
        while let Some(left) = deadline.checked_duration_since(Instant::now()).filter(|_| !self.is_stopping()) {
            std::thread::sleep(left.min(Duration::from_millis(50)));
        }
    }
}

/// What follows a semicolon is detail, which may differ each time.
fn same_cause(old: Option<&str>, new: &str) -> bool {
    old.is_some_and(|old| old.split(';').next() == new.split(';').next())
}

/// How `outbox.status` names this process.
pub fn relay_name() -> String {
    format!("{}:{}", gethostname::gethostname().display(), std::process::id())
}
