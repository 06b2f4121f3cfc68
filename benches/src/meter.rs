//! The CPU time and memory of whatever delivers, read from /proc.

use std::collections::HashMap;
use std::fs;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

/// Linux's USER_HZ.
const TICKS_A_SECOND: f64 = 100.0;

/// The titles of the server's processes that work for delivery: our workers, and all that the user `relay` starts.
const TITLES: [&str; 3] = ["postgres: outbox ", "postgres: relay ", "postgres: walsender relay "];

pub struct Meter {
    stop: mpsc::Sender<()>,
    sampler: JoinHandle<f64>,
}

impl Meter {
    /// Samples four times a second, so that a process which ends on the way still counts.
    pub fn start(deliverer: u32, postmaster: u32) -> Self {
        let before = ticks(deliverer, postmaster);
        let (stop, stopped) = mpsc::channel();
        let sampler = thread::spawn(move || {
            let (mut latest, mut running) = (HashMap::new(), true);
            while running {
                running = stopped.recv_timeout(Duration::from_millis(250)) == Err(RecvTimeoutError::Timeout);
                latest.extend(ticks(deliverer, postmaster));
            }
            let used = latest.iter().map(|(pid, ticks)| ticks - before.get(pid).unwrap_or(&0));
            used.sum::<u64>() as f64 / TICKS_A_SECOND
        });
        Self { stop, sampler }
    }

    pub fn cpu_seconds(self) -> f64 {
        drop(self.stop);
        self.sampler.join().unwrap()
    }
}

fn ticks(deliverer: u32, postmaster: u32) -> HashMap<u32, u64> {
    let works_for_delivery = |pid: &u32| {
        fs::read_to_string(format!("/proc/{pid}/cmdline"))
            .is_ok_and(|title| TITLES.iter().any(|t| title.starts_with(t)))
    };
    let pids = outbox_tests::children_of(postmaster).into_iter().filter(works_for_delivery).chain([deliverer]);
    pids.filter_map(|pid| Some((pid, user_and_system_ticks(pid)?))).collect()
}

fn user_and_system_ticks(pid: u32) -> Option<u64> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(2).map(|ticks| ticks.parse::<u64>().ok()).sum()
}

/// `VmHWM` is a process's peak of resident memory, and `VmRSS` what it has now.
pub fn megabytes(pid: u32, field: &str) -> f64 {
    let kibibytes = outbox_tests::status_field(pid, field).expect("the process runs");
    kibibytes.trim_end_matches(" kB").parse::<f64>().unwrap() * 1024.0 / 1e6
}
