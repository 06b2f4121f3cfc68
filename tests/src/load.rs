//! Concurrent writers that end their transactions in every way an application can, and outlast crashes.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use fastrand::Rng;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_postgres::Error;

use crate::database::is_outage;
use crate::{Database, Ledger, eventually, in_time};

/// What to write. Every event goes through the [`Ledger`].
#[derive(Clone)]
pub struct Load {
    db: Database,
    writers: u64,
    aggregates: u32,
    events: u64,
    pause: Duration,
    seed: u64,
}

impl Load {
    /// Four writers on 50 aggregates, at up to some 2,000 events a second, until they are stopped.
    pub fn on(db: Database) -> Self {
        let (pause, seed) = (Duration::from_millis(10), fastrand::u64(..));
        Self { db, writers: 4, aggregates: 50, events: u64::MAX, pause, seed }
    }

    pub fn writers(self, writers: u64) -> Self {
        Self { writers, ..self }
    }

    pub fn aggregates(self, aggregates: u32) -> Self {
        Self { aggregates, ..self }
    }

    /// Stops after about this many events have committed.
    pub fn events(self, events: u64) -> Self {
        Self { events, ..self }
    }

    /// Each writer's rest between transactions.
    pub fn pause(self, pause: Duration) -> Self {
        Self { pause, ..self }
    }

    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    pub async fn start(self) -> Writers {
        Ledger::create(&self.db).await;
        let tally = Arc::new(Tally { committed: 0.into(), goal: self.events.into() });
        let writer = |number| Writer {
            random: Rng::with_seed(self.seed.wrapping_add(number)),
            gid: format!("writer-{}", uuid::Uuid::new_v4()),
            load: self.clone(),
            tally: tally.clone(),
        };
        Writers { tasks: (0..self.writers).map(|number| writer(number).run()).collect(), tally }
    }

    /// Writes this many events and returns.
    pub async fn write(self, events: u64) {
        self.events(events).pause(Duration::ZERO).start().await.finish().await;
    }
}

struct Tally {
    committed: AtomicU64,
    goal: AtomicU64,
}

#[must_use = "the writers stop when this is dropped"]
pub struct Writers {
    tasks: JoinSet<()>,
    tally: Arc<Tally>,
}

impl Writers {
    /// Events whose commit a writer saw succeed. A crash can make the ledger differ either way.
    pub fn committed(&self) -> u64 {
        self.tally.committed.load(Relaxed)
    }

    /// Waits until this many more events have committed, or the load's last has.
    pub async fn advance(&self, events: u64) {
        let target = self.committed().saturating_add(events).min(self.tally.goal.load(Relaxed));
        while let before = self.committed()
            && before < target
        {
            eventually("the writers commit", async || self.committed() > before).await;
        }
    }

    /// Waits for the load's last event.
    pub async fn finish(self) {
        self.advance(u64::MAX).await;
        self.stop().await;
    }

    /// Lets each writer end its transaction. The server must be up, so that none stays prepared.
    pub async fn stop(self) {
        self.tally.goal.store(0, Relaxed);
        in_time("the writers to stop", self.tasks.join_all()).await;
    }
}

struct Writer {
    load: Load,
    tally: Arc<Tally>,
    random: Rng,
    /// The name of its prepared transactions.
    gid: String,
}

impl Writer {
    async fn run(mut self) {
        while let Err(error) = self.write().await {
            assert!(is_outage(&error), "a writer failed (seed {}): {error:?}", self.load.seed);
            sleep(Duration::from_millis(50)).await;
        }
    }

    async fn write(&mut self) -> Result<(), Error> {
        let session = self.load.db.try_connect().await?;
        let commit_prepared = format!("COMMIT PREPARED '{}'", self.gid);
        if session.query_opt("SELECT FROM pg_prepared_xacts WHERE gid = $1", &[&self.gid]).await?.is_some() {
            session.batch_execute(&commit_prepared).await?;
        }
        while self.tally.committed.load(Relaxed) < self.tally.goal.load(Relaxed) {
            let (body, events) = self.transaction();
            let prepare = format!("PREPARE TRANSACTION '{}'", self.gid);
            let (ending, commits) = match self.random.u8(..20) {
                0..2 => (vec!["ROLLBACK".to_owned()], false),
                2 => (vec![prepare, format!("ROLLBACK PREPARED '{}'", self.gid)], false),
                3..5 => (vec![prepare, commit_prepared.clone()], true),
                5..9 => (vec!["SET LOCAL synchronous_commit = off; COMMIT".to_owned()], true),
                _ => (vec!["COMMIT".to_owned()], true),
            };
            for statements in [body].iter().chain(&ending) {
                session.batch_execute(statements).await?;
            }
            self.tally.committed.fetch_add(if commits { events } else { 0 }, Relaxed);
            if !self.load.pause.is_zero() {
                sleep(self.load.pause).await;
            }
        }
        Ok(())
    }

    /// A transaction up to its ending, and how many of its events no savepoint undoes.
    fn transaction(&mut self) -> (String, u64) {
        let count = self.random.usize(1..=3);
        let mut aggregates: Vec<u32> = (0..count).map(|_| self.random.u32(..self.load.aggregates)).collect();
        // One order of locking, so that writers cannot deadlock.
        aggregates.sort_unstable();
        let (mut sql, mut kept) = ("BEGIN;".to_owned(), 0);
        for aggregate in aggregates {
            let events = if self.random.u8(..50) == 0 { self.random.u64(20..100) } else { self.random.u64(1..=4) };
            let emit = self.emit(aggregate, events);
            let (statements, survivors) = match self.random.u8(..10) {
                0 => (format!("SAVEPOINT s; {emit} ROLLBACK TO s;"), 0),
                1 => (format!("SAVEPOINT s; {emit} RELEASE s;"), events),
                2 => (format!("SAVEPOINT s; {emit} SAVEPOINT t; {emit} RELEASE t; ROLLBACK TO s; {emit}"), events),
                _ => (emit, events),
            };
            sql += &statements;
            kept += survivors;
        }
        (sql, kept)
    }

    /// The payload has what a trip through a JSON library would change: spacing, key order, digits and escapes.
    fn emit(&mut self, aggregate: u32, events: u64) -> String {
        let aggregate_type = if aggregate.is_multiple_of(5) { "Customer" } else { "Order" };
        let length = if self.random.u8(..200) == 0 { 10_000 } else { self.random.usize(..200) };
        let filler: String = (0..length).map(|_| self.random.alphanumeric()).collect();
        let (as_bytes, lock_first) = (self.random.u8(..5) == 0, self.random.u8(..3) != 0);
        format!(
            r#"SELECT ledger.emit('{aggregate_type}', 'id-{aggregate}', 'Changed' || n % 3,
                   '{{"z": ' || n || ',  "a":[], "big":12345678901234567890.10, "t":"주문 \u00e9 {filler}"}}',
                   {as_bytes}, {lock_first}) FROM generate_series(1, {events}) n;"#
        )
    }
}
