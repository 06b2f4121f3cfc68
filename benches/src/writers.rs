//! Writes events: through `outbox.emit()` for us, into a table for a peer.

use std::ops::Range;
use std::time::Duration;

use outbox_tests::{Database, Postgres, Session};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use crate::events::NOISE;
use crate::plan::{Plan, System};
use crate::tap::now;

/// The aggregate type of the event that follows all others.
pub const MARKER: &str = "Marker";

pub struct Writers {
    plan: Plan,
    db: Database,
    /// Events `0..written` are committed.
    pub written: u64,
}

impl Writers {
    pub async fn new(plan: &Plan, postgres: &Postgres) -> Self {
        // A custom plan would copy the noise for each statement.
        let role = "CREATE ROLE writer LOGIN SUPERUSER; ALTER ROLE writer SET plan_cache_mode = force_generic_plan";
        postgres.db().run(role).await;
        let writers = Self { plan: plan.clone(), db: postgres.database("postgres", "writer"), written: 0 };
        writers.db.run(NOISE).await;
        if plan.system != System::Outbox {
            writers.db.run(&writers.table()).await;
        }
        // Making a whole payload would cost a writer several times what storing it does.
        let events = &plan.events;
        let tails = format!("SELECT {} FROM generate_series(0, {} - 1) i", events.tail("i"), events.tails());
        let element = if events.is_binary() { "bytea" } else { "text" };
        let from_tails = format!("{} || tails[n % {} + 1]", events.head(), events.tails());
        writers.define("write_many", &format!("tails {element}[] := array({tails});"), &from_tails).await;
        writers.define("write", "", &events.payload()).await;
        writers
    }

    /// A procedure that writes every `step`th event from `n` on.
    async fn define(&self, name: &str, declaration: &str, payload: &str) {
        let (events, column_type) = (&self.plan.events, self.column_type());
        let aggregate_id = events.aggregate_id();
        let store = self.store("event_id :=", &format!("{}, key", events.aggregate_type()), "body", "");
        let procedure = format!(
            "CREATE PROCEDURE {name}(n bigint, before bigint, step bigint, per_transaction bigint)
             LANGUAGE plpgsql AS $$
             DECLARE
                 {declaration}
                 done bigint := 0;
                 key text;
                 body {column_type};
                 event_id text;
             BEGIN
                 WHILE n < before LOOP
                     key := {aggregate_id};
                     body := ({payload})::{column_type};
                     {store};
                     n := n + step;
                     done := done + 1;
                     IF done % per_transaction = 0 THEN COMMIT; END IF;
                 END LOOP;
             END $$"
        );
        self.db.run(&procedure).await;
    }

    fn column_type(&self) -> &'static str {
        if self.plan.usual_table && self.plan.system != System::Outbox { "jsonb" } else { self.plan.events.sql_type() }
    }

    fn table(&self) -> String {
        let headers: String =
            self.plan.events.headers().map(|(name, value)| format!(", {name} text DEFAULT '{value}'")).collect();
        let mut sql = format!(
            "CREATE TABLE outboxevent (id uuid PRIMARY KEY, aggregatetype text NOT NULL, aggregateid text NOT NULL,
                 type text NOT NULL, payload {} {headers});",
            self.column_type()
        );
        if self.plan.usual_table || self.plan.system == System::Poller {
            sql += "ALTER TABLE outboxevent ADD position bigserial, ADD sent_at timestamptz;
                    CREATE INDEX ON outboxevent (position) WHERE sent_at IS NULL;";
        }
        if self.plan.usual_table {
            sql += "ALTER TABLE outboxevent ADD created_at timestamptz NOT NULL DEFAULT now();
                    CREATE INDEX ON outboxevent (created_at);
                    CREATE INDEX ON outboxevent (aggregatetype, aggregateid);";
        }
        sql
    }

    /// The statement that stores an event for each `n` of `from`. `select` takes the result of `emit()`.
    fn store(&self, select: &str, aggregate: &str, payload: &str, from: &str) -> String {
        let events = &self.plan.events;
        let values = format!("{aggregate}, 'OrderPlaced', ({payload})::{}", self.column_type());
        if self.plan.system != System::Outbox {
            return format!("INSERT INTO outboxevent SELECT gen_random_uuid(), {values} {from}");
        }
        let headers: serde_json::Value = events.headers().collect();
        let headers = if events.headers == 0 { String::new() } else { format!(", '{headers}'") };
        format!("{select} outbox.emit({values}{headers}) {from}")
    }

    /// The numbers of the next events.
    fn take(&mut self, count: u64) -> Range<u64> {
        self.written += count;
        self.written - count..self.written
    }

    async fn hasty_session(&self) -> Session {
        let session = self.db.connect().await;
        session.run("SET synchronous_commit = off").await;
        session
    }

    /// Commits durably, which also flushes all that came before.
    pub async fn mark(&self) {
        let from = "FROM (VALUES (0::bigint)) AS marker (n)";
        self.db.run(&self.store("SELECT", &format!("'{MARKER}', '0'"), &self.plan.events.payload(), from)).await;
    }

    /// Each writer is one backend that loops in PL/pgSQL.
    pub async fn flat_out(&mut self, count: u64, writers: u64, per_transaction: u64) {
        let Range { start, end } = self.take(count);
        let mut tasks = JoinSet::new();
        for first in start..start + writers {
            let session = self.hasty_session().await;
            let call = format!("CALL write_many({first}, {end}, {writers}, {per_transaction})");
            tasks.spawn(async move { session.run(&call).await });
        }
        tasks.join_all().await;
    }

    /// Makes the rows for [`Self::bulk`].
    pub async fn stage(&mut self, count: u64) {
        let (Range { start, end }, payload) = (self.take(count), self.plan.events.payload());
        let rows = format!("SELECT n, {payload} AS body FROM generate_series({start}::bigint, {end} - 1) n");
        self.db.run(&format!("CREATE UNLOGGED TABLE staged AS {rows}")).await;
        self.db.run("VACUUM staged").await;
    }

    pub async fn bulk(&self) {
        let store = self.store("PERFORM", &self.plan.events.aggregate(), "body", "FROM staged");
        self.hasty_session().await.run(&format!("DO $$ BEGIN {store}; END $$")).await;
    }

    /// Sends transactions at Poisson arrivals. Returns, for each event, when its transaction began and ended.
    pub async fn paced(&mut self, rate: f64, seconds: f64) -> Vec<Range<f64>> {
        let Plan { writers, per_transaction, .. } = self.plan;
        let stride = writers * per_transaction;
        let rounds = (rate * seconds / stride as f64).ceil() as u64;
        let first = self.take(rounds * stride).start;
        let mut tasks = JoinSet::new();
        for writer in 0..writers {
            let session = self.db.connect().await;
            // No event yet: this only makes the backend load the procedure.
            session.run("CALL write(0, 0, 1, 1)").await;
            let call = session.prepare(&format!("CALL write($1, $2, {writers}, {per_transaction} + 1)")).await.unwrap();
            tasks.spawn(async move {
                let (mut random, mut due, mut sent) = (fastrand::Rng::with_seed(writer), Instant::now(), Vec::new());
                for round in 0..rounds {
                    due += Duration::from_secs_f64(-(1.0 - random.f64()).ln() * stride as f64 / rate);
                    sleep_until(due).await;
                    let [from, before] = [round * stride + writer, (round + 1) * stride].map(|n| (first + n) as i64);
                    let began = now();
                    session.execute(&call, &[&from, &before]).await.expect("write");
                    sent.push(began..now());
                }
                (writer, sent)
            });
        }
        let mut sent = tasks.join_all().await;
        sent.sort_by_key(|&(writer, _)| writer);
        (0..rounds * stride).map(|n| sent[(n % writers) as usize].1[(n / stride) as usize].clone()).collect()
    }

    /// Has pgbench place orders, and returns its transactions a second.
    pub async fn orders(&mut self, postgres: &Postgres) -> f64 {
        let (first, events) = (self.written, &self.plan.events);
        let table = format!(
            "CREATE TABLE orders (id bigint GENERATED ALWAYS AS IDENTITY (MINVALUE 0 START {first}) PRIMARY KEY,
                 customer bigint NOT NULL, total bigint NOT NULL, placed_at timestamptz NOT NULL DEFAULT now())"
        );
        self.db.run(&table).await;
        let from = "FROM (SELECT CAST(:id AS bigint) AS n) AS placed";
        let store = self.store("SELECT", &events.aggregate(), &events.payload(), from);
        let script = format!(
            "\\set customer random(1, 100000)
             BEGIN;
             INSERT INTO orders (customer, total) VALUES (:customer, 1200) RETURNING id \\gset
             {store};
             COMMIT;"
        );
        std::fs::write(postgres.dir().join("orders.sql"), script).unwrap();
        let (clients, time) = (self.plan.writers.to_string(), self.plan.seconds.ceil().to_string());
        let arguments =
            ["-n", "-M", "prepared", "-f", "orders.sql", "-U", "writer", "-c", &clients, "-T", &time, "postgres"];
        let output = postgres.run_tool("pgbench", &arguments).await;
        self.take(self.db.one::<i64>("SELECT count(*) FROM orders").await.cast_unsigned());
        output.lines().find_map(|line| line.strip_prefix("tps = ")?.split(' ').next()?.parse().ok()).expect(&output)
    }
}
