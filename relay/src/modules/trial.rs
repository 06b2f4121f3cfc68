//! Runs one module outside a relay, as a relay would, for `outbox module`.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock, mpsc};

use anyhow::{Result, anyhow};
use outbox_batch::Event;
use serde_json::value::RawValue;
use tokio::runtime::Handle;

use super::bindings::Level;
use super::compiler::Compiler;
use super::fault::{Fault, bounded};
use super::log::Log;
use super::lookups::{DatabaseLookups, Lookups, read_definitions};
use super::sandbox::Surroundings;
use super::worker::{Step, Worker};
use super::{Limits, Outcome};
use crate::database::Database;
use crate::routing::Routing;

/// It blocks, so it must not be used on an async thread.
pub struct Trial {
    worker: Worker,
    logged: mpsc::Receiver<String>,
}

impl Trial {
    pub fn start(name: &str, wasm: &[u8], config: &str, limits: &Limits, lookups: Arc<dyn Lookups>) -> Result<Self> {
        let (sender, logged) = mpsc::channel();
        let log = Log::new(limits.module_log_rate, move |level, line| {
            let level = match level {
                Level::Debug => "debug",
                Level::Info => "info",
                Level::Warn => "warn",
                Level::Error => "error",
            };
            sender.send(format!("{level}: {line}")).ok();
        });
        let mut worker = Worker::new(&[Arc::new(Step {
            name: name.into(),
            version: 0,
            aggregate_types: None,
            config: config.into(),
            compiled: Compiler::new().and_then(|compiler| compiler.compile(wasm)).map_err(|error| format!("{error:#}")),
            surroundings: Arc::new(Surroundings { limits: limits.clone(), log, lookups }),
        })]);
        worker.start().map_err(|fault| anyhow!("module {name} {}", bounded(&fault.to_string())))?;
        Ok(Self { worker, logged })
    }

    pub fn run<'a>(&mut self, event: &Event<'a>, routing: &Routing) -> Outcome<'a> {
        self.worker.run(event, routing)
    }

    /// The lines logged since this was last asked.
    pub fn take_log(&mut self) -> Vec<String> {
        self.logged.try_iter().collect()
    }
}

/// Rows by lookup and key, from a file.
#[derive(serde::Deserialize)]
pub struct FixedLookups(HashMap<String, HashMap<String, Box<RawValue>>>);

impl Lookups for FixedLookups {
    fn row(&self, name: String, key: String) -> Result<Option<String>, Fault> {
        let rows = self.0.get(&name).ok_or_else(|| Fault::Crashed(format!("lookup {name:?} is not in the file")))?;
        Ok(rows.get(&key).map(|row| row.get().to_owned()))
    }
}

/// The database's lookups. A module that makes none needs no database.
pub struct LookupsOnDemand {
    database: Database,
    limits: Limits,
    runtime: Handle,
    lookups: OnceLock<Result<DatabaseLookups, Fault>>,
}

impl LookupsOnDemand {
    pub fn new(database: &Database, limits: &Limits) -> Self {
        Self {
            database: database.clone(),
            limits: limits.clone(),
            runtime: Handle::current(),
            lookups: OnceLock::new(),
        }
    }

    async fn read(&self) -> Result<DatabaseLookups> {
        let definitions = read_definitions(&self.database.connect().await?).await?;
        Ok(DatabaseLookups::new(definitions, &self.limits, self.database.clone(), self.runtime.clone()))
    }
}

impl Lookups for LookupsOnDemand {
    fn row(&self, name: String, key: String) -> Result<Option<String>, Fault> {
        let unreachable = |error| Fault::Unavailable(format!("a lookup needs --database-url or --lookups: {error:#}"));
        let lookups = self.lookups.get_or_init(|| self.runtime.block_on(self.read()).map_err(unreachable));
        lookups.as_ref().map_err(Fault::clone)?.row(name, key)
    }
}
