//! Taking over a stream: the lease, then Kafka's producer id, then the cursor.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use uuid::Uuid;

use super::Relay;
use super::lease::Lease;
use super::meter::Meter;
use super::pump::Pump;
use super::source::Source;
use super::store::{Acquired, Store};
use crate::core::breaker::Breaker;
use crate::core::cursor::Cursor;
use crate::failpoint::{self, Step};
use crate::kafka::{Sink, StateReader, StateTopic, Topics};
use crate::misfit::Misfit;
use crate::monitor::{Health, relay_name};
use crate::terminal::printable;

const STANDBY_POLL: Duration = Duration::from_millis(500);
/// An active relay writes its cursor at least this often.
pub const HEARTBEAT: Duration = Duration::from_secs(2);
const HEARTBEAT_WATCH: Duration = Duration::from_secs(5);
/// A relay that has met the original must not take over whenever that restarts.
const KNOWN_CLONE_WATCH: Duration = Duration::from_secs(120);

impl Relay<'_> {
    /// Returns `Ok` when the relay is stopping.
    pub(super) fn session(&mut self) -> Result<()> {
        self.health.new_session();
        self.chain.invalidate();
        self.runtime.block_on(super::pooler::refuse_transaction_pooling(&self.options.database))?;
        let lease_id = Uuid::new_v4();
        let store = self.runtime.block_on(Store::connect(&self.options.database, lease_id))?;
        let Some((stream, server)) = self.stand_by(&store)? else { return Ok(()) };
        let mut lease = Lease::keep(store, &self.health, self.runtime);
        let result = self.deliver(&mut lease, lease_id, stream, Cursor { server, relay: self.id, ..Cursor::default() });
        // A task's failure is the cause of whatever failed after it.
        let result = result.map_err(|error| self.health.check().err().unwrap_or(error));
        if let Err(error) = &result {
            self.health.note(format!("{error:#}"));
        }
        self.runtime.block_on(lease.release());
        if result.is_err() {
            // The fault may be this relay's alone, so a standby gets its turn first.
            self.health.sleep(STANDBY_POLL);
        }
        result
    }

    fn stand_by(&mut self, store: &Store) -> Result<Option<(Uuid, String)>> {
        let name = relay_name();
        let mut logged = String::new();
        while !self.health.is_stopping() {
            match self.runtime.block_on(store.acquire(&name))? {
                Acquired::Lease { stream, server } => return Ok(Some((stream, server))),
                Acquired::Standby(reason) if reason != logged => {
                    tracing::info!("on standby: {}", printable(&reason));
                    (logged, self.started) = (reason, true);
                }
                Acquired::Standby(_) => self.health.sleep(STANDBY_POLL),
            }
        }
        Ok(None)
    }

    fn deliver(&mut self, lease: &mut Lease, lease_id: Uuid, stream: Uuid, mut cursor: Cursor) -> Result<()> {
        let Self { options, runtime, ref health, .. } = *self;
        let state = StateTopic::of(stream);
        let sink = Sink::new(&options.kafka, options.delivery, &state.name, options.routing.sets_timestamps(), health)?;
        let topics = Topics::new(&options.kafka, runtime, &mut self.topic_limits)?;
        topics.prepare_state_topic(&state.name, &sink)?;

        let reader = state.reader(&options.kafka, health)?;
        refuse_to_be_a_clone(&reader, &cursor, &mut self.met_original, health)?;
        // Fencing cannot be undone, so only a relay that has just seen its lease does it.
        runtime.block_on(lease.confirm())?;
        tracing::debug!("fencing earlier relays");
        failpoint::pass(Step::BeforeFence);
        sink.fence().map_err(|error| {
            topics.obstacle_to_transactions(&sink).map_or(error, |obstacle| Misfit(obstacle).into())
        })?;
        let stored = reader.cursor()?;
        drop(reader);

        let (position, batch) = runtime.block_on(lease.store.resume(stored.as_ref()))?;
        cursor.resume(stored.as_ref(), position, batch);
        let fetcher = runtime.block_on(Store::connect(&options.database, lease_id))?;
        tracing::info!("delivering the stream {stream} from position {}", cursor.position);
        self.started = true;
        let source = Source::start(fetcher, cursor.position, options.delivery, health, runtime);
        let mut pump = Pump {
            runtime,
            health,
            routing: &options.routing,
            chain: &mut self.chain,
            chain_version: 0,
            holds: runtime.block_on(lease.store.holds())?,
            breaker: Breaker::new(options.pause_after_failures),
            last_error: String::new(),
            retries_due: false,
            meter: Meter::default(),
            heartbeat_due: Instant::now(),
            committed: cursor.position,
            delivery: options.delivery,
            lease,
            sink,
            topics,
            state: &state,
            cursor,
        };
        if pump.cursor.must_replace(stored.as_ref()) {
            pump.commit()?;
        }
        pump.run(source)
    }
}

/// A copy of the database has the same stream id. Its relay must not fence the original's.
fn refuse_to_be_a_clone(reader: &StateReader, own: &Cursor, met_original: &mut bool, health: &Health) -> Result<()> {
    let foreign_heartbeat = || anyhow::Ok(reader.last_heartbeat()?.filter(|(_, last)| last.is_foreign_to(own)));
    if let Some((offset, _)) = foreign_heartbeat()? {
        let deadline = Instant::now() + if *met_original { KNOWN_CLONE_WATCH } else { HEARTBEAT_WATCH };
        while Instant::now() < deadline {
            health.sleep(HEARTBEAT / 2);
            ensure!(!health.is_stopping(), "stopped while watching another server's heartbeat");
            if let Some((_, last)) = foreign_heartbeat()?.filter(|(later, _)| *later > offset) {
                *met_original = true;
                bail!(Misfit(format!(
                    "this database is a clone: another PostgreSQL server ({}) is delivering the same stream to this \
                     Kafka cluster; point this relay at another cluster, or stop the other one",
                    last.server
                )));
            }
        }
    }
    *met_original = false;
    Ok(())
}
