//! What `outbox.claim()` costs, by the number of ids that are stored.

use std::time::Instant;

use outbox_tests::Postgres;

use crate::metric::{Metric, Sample};
use crate::plan::Plan;
use crate::rig;

const GROWING_ID: &str = "(lpad(to_hex(n), 12, '0') || '7' || left(md5(n::text), 19))::uuid";
const RANDOM_ID: &str = "md5(n::text)::uuid";

pub struct Inbox {
    postgres: Postgres,
    /// The SQL of the `n`th id.
    id: &'static str,
    stored: u64,
}

/// Filling an inbox takes minutes, so a full one is `kept` for the next run.
pub async fn run(plan: &Plan, random_ids: bool, kept: &mut Option<Inbox>) -> Sample {
    let id = if random_ids { RANDOM_ID } else { GROWING_ID };
    if plan.warm_up == 0 {
        return Inbox::fill(id, 0).await.claim(plan.count).await;
    }
    let inbox = match kept.take().filter(|inbox| inbox.id == id) {
        Some(inbox) => inbox,
        None => Inbox::fill(id, plan.warm_up).await,
    };
    kept.insert(inbox).claim(plan.count).await
}

impl Inbox {
    /// Builds the indexes afterwards, which is several times as fast as `import_claims()`.
    async fn fill(id: &'static str, stored: u64) -> Self {
        let postgres = rig::server().start().await;
        let db = postgres.db().connect().await;
        db.run("CREATE EXTENSION outbox; SET maintenance_work_mem = '1GB'").await;
        db.run(&format!(
            "UPDATE pg_index SET indisready = false WHERE indrelid = 'outbox._claims'::regclass;
             INSERT INTO outbox._claims SELECT 'bench', {id}, now() FROM (SELECT generate_series(1, {stored})) AS ids (n)"
        ))
        .await;
        db.run("REINDEX TABLE outbox._claims").await;
        if stored > 0 {
            db.run("VACUUM ANALYZE outbox._claims").await;
        }
        Self { postgres, id, stored }
    }

    async fn claim(&mut self, count: u64) -> Sample {
        let (db, id, stored) = (self.postgres.db().connect().await, self.id, self.stored);
        // The first change of a page after a checkpoint writes all of it to the WAL.
        db.run("CHECKPOINT; SET synchronous_commit = off").await;
        let began = Instant::now();
        db.run(&format!(
            "DO $$ BEGIN FOR n IN {stored} + 1..{stored} + {count} LOOP
                ASSERT outbox.claim('bench', {id});
                COMMIT;
            END LOOP; END $$"
        ))
        .await;
        let seconds = began.elapsed().as_secs_f64();
        self.stored += count;
        assert_eq!(db.one::<i64>("SELECT count(*) FROM outbox.claims").await.cast_unsigned(), self.stored);
        // Every 1,000th id, from the first stored to the last claimed.
        let again =
            format!("SELECT bool_or(outbox.claim('bench', {id})) FROM generate_series(1, {}, 1000) n", self.stored);
        assert!(!db.one::<bool>(&again).await, "an id was claimed twice");
        // Leaves nothing to be written during the next run.
        db.run("CHECKPOINT").await;
        Sample::from([(Metric::Step, seconds * 1e6 / count as f64)])
    }
}
