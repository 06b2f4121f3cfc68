//! Moves the stream into Kafka. A transaction takes whatever has piled up, and no more.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use outbox_batch::Entries;
use tokio::runtime::Handle;

use super::lease::Lease;
use super::meter::Meter;
use super::session::HEARTBEAT;
use super::source::Source;
use super::store::Batch;
use crate::core::breaker::Breaker;
use crate::core::cursor::Cursor;
use crate::core::holds::Holds;
use crate::core::sift::Placed;
use crate::failpoint::{self, Step};
use crate::kafka::{Delivery, Sink, StateTopic, Topics};
use crate::modules::Chain;
use crate::monitor::Health;
use crate::routing::Routing;

/// Under a backlog, consumers see records after this long at most.
const MAX_TRANSACTION: Duration = Duration::from_millis(250);
const IDLE_WAIT: Duration = Duration::from_millis(200);

pub struct Pump<'a> {
    pub runtime: &'a Handle,
    pub health: &'a Health,
    pub routing: &'a Routing,
    pub delivery: Delivery,
    pub lease: &'a mut Lease,
    pub sink: Sink<'a>,
    pub topics: Topics<'a>,
    pub state: &'a StateTopic,
    pub chain: &'a mut Chain,
    /// The highest that the database has named.
    pub chain_version: i64,
    pub holds: Holds,
    pub breaker: Breaker,
    pub last_error: String,
    /// How far events are sent or parked, and how far that is committed.
    pub cursor: Cursor,
    pub committed: i64,
    pub heartbeat_due: Instant,
    pub retries_due: bool,
    pub meter: Meter,
}

/// Whether the session goes on.
#[derive(PartialEq, Eq)]
pub enum Flow {
    Continue,
    End,
}

impl Pump<'_> {
    pub fn run(mut self, mut source: Source) -> Result<()> {
        'session: while !self.health.is_stopping() {
            if self.catch_up()? == Flow::End {
                break;
            }
            let wait = if self.has_uncommitted() { Duration::ZERO } else { IDLE_WAIT };
            let batches = self.runtime.block_on(source.next(wait))?;
            for batch in &batches {
                failpoint::pass(Step::AfterFetch);
                if self.deliver(batch)? == Flow::End {
                    break 'session;
                }
            }
            if batches.is_empty() && self.commit()? {
                self.health.flowing();
            }
        }
        self.commit().map(drop)
    }

    /// Takes in what the lease has heard, and sends the dead letters that were released.
    fn catch_up(&mut self) -> Result<Flow> {
        self.hear_news()?;
        self.runtime.block_on(self.lease.store.note_partitions(&self.topics.take_counts()))?;
        if self.retries_due { self.retry() } else { Ok(Flow::Continue) }
    }

    pub(super) fn hear_news(&mut self) -> Result<()> {
        if let Some(news) = self.lease.take_news() {
            self.chain_version = self.chain_version.max(news.chain_version);
            self.retries_due |= news.has_retries;
        }
        self.health.check()
    }

    fn deliver(&mut self, batch: &Batch) -> Result<Flow> {
        self.chain_version = self.chain_version.max(batch.chain_version);
        let entries = batch.unpack()?;
        let (start, events) = place(batch, &entries)?;
        ensure!(
            start <= self.cursor.position,
            "outbox._batches lacks the positions {} to {start}",
            self.cursor.position + 1
        );
        self.meter.began(batch);
        let mut rest = &events[events.partition_point(|(position, _)| *position <= self.cursor.position)..];
        while !rest.is_empty() {
            let sifted = self.sift(rest)?;
            failpoint::pass(Step::AfterSend);
            if !sifted.parked.is_empty() {
                self.runtime.block_on(self.lease.store.park(&sifted.parked))?;
                self.runtime.block_on(self.lease.store.blame(&sifted.failures))?;
                self.await_standbys()?;
                failpoint::pass(Step::AfterPark);
            }
            sifted.advance(&mut self.cursor, rest, batch.id);
            rest = &rest[sifted.done..];
            let is_due =
                Instant::now() >= self.heartbeat_due || self.sink.open_for().is_some_and(|age| age >= MAX_TRANSACTION);
            if (is_due || sifted.halt.is_some()) && self.commit()? && sifted.halt.is_none() {
                self.health.flowing();
            }
            let halted = sifted.halt.is_some();
            if let Some(halt) = sifted.halt
                && self.sit_out(halt)? == Flow::End
            {
                return Ok(Flow::End);
            }
            if self.health.is_stopping() || halted && self.catch_up()? == Flow::End {
                return Ok(Flow::End);
            }
        }
        (self.cursor.position, self.cursor.batch) = (batch.end_position, Some(batch.id));
        Ok(Flow::Continue)
    }

    fn has_uncommitted(&self) -> bool {
        self.cursor.position > self.committed || self.sink.open_for().is_some()
    }

    /// Commits what was sent, or just a heartbeat if that is due. Returns whether it did either.
    pub(super) fn commit(&mut self) -> Result<bool> {
        let heartbeat_is_due = Instant::now() >= self.heartbeat_due;
        if !self.has_uncommitted() && !heartbeat_is_due {
            return Ok(false);
        }
        let stores_cursor = self.delivery == Delivery::ExactlyOnce || heartbeat_is_due;
        if stores_cursor {
            // The cursor must not be stored while its events are not, nor name a batch that a crash could lose.
            if self.delivery == Delivery::AtLeastOnce {
                self.sink.flush()?;
                self.runtime.block_on(self.lease.confirm())?;
            }
            self.sink.send(&self.state.record(&self.cursor), StateTopic::DESTINATION)?;
        }
        failpoint::pass(Step::BeforeCommit);
        self.sink.commit()?;
        failpoint::pass(Step::AfterCommit);
        self.meter.committed();
        if stores_cursor {
            // Counted from the commit's end, or a slow Kafka would get a commit for every batch.
            self.heartbeat_due = Instant::now() + HEARTBEAT;
        }
        self.committed = self.cursor.position;
        self.lease.acknowledge_soon(self.committed);
        Ok(true)
    }

    /// What the cursor is about to pass must survive a failover.
    pub(super) fn await_standbys(&self) -> Result<()> {
        while !self.runtime.block_on(self.lease.store.await_standbys())? {
            ensure!(!self.health.is_stopping(), "stopped while waiting for a synchronous standby");
            self.health.stalled("a synchronous standby has not confirmed the dead letters".into());
        }
        Ok(())
    }
}

/// The position before the batch, and its events that are not erased.
pub fn place<'a>(batch: &Batch, entries: &'a Entries) -> Result<(i64, Vec<Placed<'a>>)> {
    let events = entries.events()?;
    let start = batch.end_position - events.len() as i64;
    Ok((start, (start + 1..).zip(events).filter_map(|(position, event)| Some((position, event?))).collect()))
}
