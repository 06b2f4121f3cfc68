//! The launcher keeps a keeper running in every database that has the extension.
//!
//! It cannot see into a database, so it starts a keeper in each once, and leaves alone those whose
//! keeper found no extension until a backend there asks for another look. Keepers outlive a launcher.

use std::collections::HashMap;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use pgrx::pg_sys::Oid;

use crate::pg::{self, worker};
use crate::registry::{Database, Registry};
use crate::settings;

const RESTART_DELAY: Duration = Duration::from_secs(1);
const IDLE_WAIT: Duration = Duration::from_secs(10);
const NO_FREE_WORKER: &str = "no background worker slot is free for the keeper; raise max_worker_processes";

#[derive(Default)]
struct Candidate {
    lacks_extension: bool,
    /// A look was asked for after the last keeper started, so that keeper's answer may be stale.
    requested: bool,
    started_at: Option<Instant>,
}

pub fn run(registry: &'static Registry) {
    worker::start(&registry.launcher, None);
    let mut candidates: HashMap<Oid, Candidate> = HashMap::new();
    loop {
        let is_requested = registry.take_requests();
        let oids = worker::transaction(pg::catalog::connectable_databases);
        candidates.retain(|oid, _| oids.contains(oid));
        for database in &registry.databases {
            let oid = Oid::from(database.oid.load(SeqCst));
            if oid != Oid::INVALID && !candidates.contains_key(&oid) && database.keeper.pid().is_none() {
                database.oid.store(0, SeqCst);
            }
        }
        let (mut unsettled, mut starved) = (false, false);
        for oid in oids {
            let candidate = candidates.entry(oid).or_default();
            candidate.requested |= is_requested(oid);
            if settings::WORKERS.get()
                && let Some(database) = candidate.tend(registry, oid)
            {
                unsettled = true;
                starved |= database.keeper_problem.get().is_some_and(|problem| problem == NO_FREE_WORKER);
            }
        }
        registry.starved.store(starved, SeqCst);
        worker::wait(if unsettled { RESTART_DELAY / 5 } else { IDLE_WAIT });
    }
}

impl Candidate {
    /// Starts the keeper if that is due. Returns the database's entry while it lacks a keeper.
    fn tend(&mut self, registry: &'static Registry, oid: Oid) -> Option<&'static Database> {
        if self.lacks_extension && !self.requested {
            return None;
        }
        let database = registry.database(oid).or_else(|| admit(registry, oid))?;
        if database.keeper.pid().is_some() {
            return None;
        }
        self.lacks_extension = database.lacks_extension.swap(false, SeqCst);
        if self.lacks_extension {
            self.started_at = None;
            if !self.requested {
                database.oid.store(0, SeqCst);
                return None;
            }
            self.lacks_extension = false;
        }
        if self.started_at.is_none_or(|started| started.elapsed() >= RESTART_DELAY) {
            if worker::spawn(worker::Kind::Keeper, oid, 0).is_some() {
                self.requested = false;
                self.started_at = Some(Instant::now());
                if database.keeper_problem.get().is_some_and(|problem| problem == NO_FREE_WORKER) {
                    database.keeper_problem.set("");
                }
            } else {
                database.keeper_problem.set(NO_FREE_WORKER);
            }
        }
        Some(database)
    }
}

fn admit(registry: &'static Registry, oid: Oid) -> Option<&'static Database> {
    let database = registry.database(Oid::INVALID)?;
    database.lacks_extension.store(false, SeqCst);
    database.keeper_problem.set("");
    database.oid.store(oid.to_u32(), SeqCst);
    Some(database)
}
