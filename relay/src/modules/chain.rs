//! Follows the chain that the database holds.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use outbox_batch::Event;
use tokio::runtime::Handle;
use tokio_postgres::{IsolationLevel, Row};

use super::compiler::{Compiled, Compiler};
use super::log::Log;
use super::lookups::{DatabaseLookups, Definition, Lookups, read_definitions};
use super::sandbox::Surroundings;
use super::worker::{Step, Worker};
use super::{Limits, Outcome, slice};
use crate::database::Database;
use crate::routing::Routing;

const READ_TIMEOUT: Duration = Duration::from_secs(120);

type Sha256 = Vec<u8>;

pub struct Chain {
    limits: Limits,
    database: Database,
    runtime: Handle,
    /// `None` until the chain has been read.
    version: Option<i64>,
    compiler: Option<Compiler>,
    /// The code of this chain and of the one before, so that going back is quick.
    compiled: HashMap<Sha256, Compiled>,
    in_use: Vec<Sha256>,
    /// One for each core, and none while no module is enabled.
    workers: Vec<Worker>,
}

impl Chain {
    pub fn new(limits: &Limits, database: &Database, runtime: Handle) -> Self {
        Self {
            limits: limits.clone(),
            database: database.clone(),
            runtime,
            version: None,
            compiler: None,
            compiled: HashMap::new(),
            in_use: Vec::new(),
            workers: Vec::new(),
        }
    }

    /// Whether that is the version last given to [`Self::refresh`].
    pub fn is_at(&self, version: i64) -> bool {
        self.version == Some(version)
    }

    /// Reads the chain, which has at least this version. A module that cannot load is no error here: its events wait.
    pub fn refresh(&mut self, version: i64) -> Result<()> {
        let (rows, definitions) = self
            .runtime
            .block_on(async { tokio::time::timeout(READ_TIMEOUT, self.read()).await? })
            .context("cannot read the module chain")?;
        let lookups = DatabaseLookups::new(definitions, &self.limits, self.database.clone(), self.runtime.clone());
        let lookups: Arc<dyn Lookups> = Arc::new(lookups);
        let steps: Vec<_> = rows.iter().map(|row| Arc::new(self.step(row, lookups.clone()))).collect();

        let in_use: Vec<Sha256> = rows.iter().map(|row| row.get("sha256")).collect();
        if in_use != self.in_use {
            self.compiled.retain(|sha256, _| in_use.contains(sha256) || self.in_use.contains(sha256));
            self.in_use = in_use;
        }
        let cores = if steps.is_empty() { 0 } else { rayon::current_num_threads() };
        self.workers = (0..cores).map(|_| Worker::new(&steps)).collect();
        self.version = Some(version);
        Ok(())
    }

    /// Forgets the version, since a restored database may reuse numbers.
    pub fn invalidate(&mut self) {
        self.version = None;
    }

    pub fn is_empty(&self) -> bool {
        self.workers.is_empty()
    }

    /// One outcome an event for a prefix of `events`, which has at least the first.
    pub fn run<'a>(&mut self, events: &[Event<'a>], routing: &Routing) -> Vec<Outcome<'a>> {
        if self.is_empty() {
            return events.iter().map(|_| Outcome::Untouched).collect();
        }
        slice::run(&mut self.workers, events, routing)
    }

    async fn read(&self) -> Result<(Vec<Row>, HashMap<String, Definition>)> {
        let mut client = self.database.connect().await?;
        let snapshot = client.build_transaction().isolation_level(IsolationLevel::RepeatableRead).start().await?;
        let query = "SELECT name, version, aggregate_types, config::text, sha256,
                            CASE WHEN sha256 <> ALL($1) THEN wasm ELSE '' END AS wasm
                     FROM outbox._chain LEFT JOIN outbox._module_versions USING (name, version)
                     WHERE enabled ORDER BY step";
        let rows = snapshot.query(query, &[&self.compiled.keys().collect::<Vec<_>>()]).await?;
        for row in &rows {
            row.try_get::<_, &[u8]>("sha256").context("an enabled module is not stored")?;
        }
        let definitions = read_definitions(&snapshot).await?;
        snapshot.commit().await?;
        Ok((rows, definitions))
    }

    fn step(&mut self, row: &Row, lookups: Arc<dyn Lookups>) -> Step {
        let (name, version): (String, i32) = (row.get("name"), row.get("version"));
        // Said beforehand, since delivery pauses for as long as a large module takes to compile.
        tracing::info!(module = name, version, "loading a module");
        let compiled = self.compile(row.get("sha256"), row.get("wasm")).map_err(|error| format!("{error:#}"));
        let log = Log::to_tracing(self.limits.module_log_rate, name.clone(), version);
        Step {
            name,
            version,
            aggregate_types: row.get("aggregate_types"),
            config: row.get("config"),
            compiled,
            surroundings: Arc::new(Surroundings { limits: self.limits.clone(), log, lookups }),
        }
    }

    fn compile(&mut self, sha256: Sha256, wasm: &[u8]) -> wasmtime::Result<Compiled> {
        if let Some(compiled) = self.compiled.get(&sha256) {
            return Ok(compiled.clone());
        }
        let compiler = match &mut self.compiler {
            Some(compiler) => compiler,
            none => none.insert(Compiler::new()?),
        };
        let compiled = compiler.compile(wasm)?;
        self.compiled.insert(sha256, compiled.clone());
        Ok(compiled)
    }
}
