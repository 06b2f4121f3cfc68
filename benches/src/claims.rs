//! What `outbox.claim()` costs, by the number of ids that are stored.

use std::time::Instant;

use crate::metric::{Metric, Sample};
use crate::plan::Plan;
use crate::rig;

const GROWING_ID: &str = "(lpad(to_hex(n), 12, '0') || '7' || left(md5(n::text), 19))::uuid";
const RANDOM_ID: &str = "md5(n::text)::uuid";

pub async fn run(plan: &Plan, random_ids: bool) -> Sample {
    let (stored, count) = (plan.warm_up, plan.count);
    let id = if random_ids { RANDOM_ID } else { GROWING_ID };
    let postgres = rig::server().start().await;
    let db = postgres.db().connect().await;
    db.run("CREATE EXTENSION outbox").await;
    db.run(&format!("CREATE VIEW seen AS SELECT {id} AS id FROM generate_series(1, {stored}) n")).await;
    db.run("SET work_mem = '512MB'; SELECT outbox.import_claims('bench', 'seen', 'id')").await;
    // A table in service has been vacuumed, and its pages are older than the last checkpoint.
    db.run("VACUUM ANALYZE outbox._claims").await;
    db.run("CHECKPOINT").await;

    db.run("SET synchronous_commit = off").await;
    let began = Instant::now();
    db.run(&format!(
        "DO $$ BEGIN FOR n IN {stored} + 1..{stored} + {count} LOOP
            ASSERT outbox.claim('bench', {id});
            COMMIT;
        END LOOP; END $$"
    ))
    .await;
    let seconds = began.elapsed().as_secs_f64();
    assert_eq!(db.one::<i64>("SELECT count(*) FROM outbox.claims").await.cast_unsigned(), stored + count);
    Sample::from([(Metric::Step, seconds * 1e6 / count as f64)])
}
