//! Ends every run: reads Kafka back, and fails unless each event is there once, in order and intact.

use outbox_tests::{Checker, Isolation, Record, digest};

use crate::events::number;
use crate::rig::Rig;

/// When the broker stored the first and the last of the measured events.
pub struct Stored {
    pub first: f64,
    pub last: f64,
}

pub async fn check(rig: &Rig, first_measured: u64) -> Stored {
    let rewritten = rig.plan.modules.iter().any(|module| module.rewrites);
    let visit = move |(checker, stored): &mut (Checker<u64>, Stored), record: Record| {
        let value = record.value.as_deref().expect("a value");
        let n = number(value);
        checker.read(&n, record.partition, digest(&[record.key().as_bytes(), if rewritten { b"" } else { value }]));
        if n >= first_measured {
            let time = record.timestamp as f64 / 1000.0;
            *stored = Stored { first: stored.first.min(time), last: stored.last.max(time) };
        }
    };
    let start = (committed(rig, rewritten).await, Stored { first: f64::INFINITY, last: 0.0 });
    let orders = rig.stack.topic("Order");
    let (checker, stored) =
        rig.stack.kafka.fold(|name| name.starts_with(&orders), Isolation::ReadCommitted, start, visit).await;
    checker.verdict().assert_exactly_once();
    stored
}

/// PostgreSQL works the events out again from their numbers, apart from anything that stored them.
async fn committed(rig: &Rig, rewritten: bool) -> Checker<u64> {
    const CHUNK: u64 = 100_000;
    let (events, written) = (&rig.plan.events, rig.writers.written);
    let payload = match (rewritten, events.is_binary()) {
        (true, _) => "''".to_owned(),
        (_, true) => events.payload(),
        (_, false) => format!("convert_to({}, 'UTF8')", events.payload()),
    };
    let session = rig.stack.db.connect().await;
    session.run("SET jit = off").await;
    let mut checker = Checker::default();
    for first in (0..written).step_by(CHUNK as usize) {
        let sql = format!(
            r"SELECT n, key, ('x' || left(md5(convert_to(key, 'UTF8') || '\x0a' || ({payload}) || '\x0a'), 16))::bit(64)::bigint
              FROM generate_series({first}::bigint, {}) n, LATERAL (SELECT {}) AS aggregate (key)",
            written.min(first + CHUNK) - 1,
            events.aggregate_id(),
        );
        for row in session.rows(&sql).await {
            let [n, digest] = [0, 2].map(|column| row.get::<_, i64>(column).cast_unsigned());
            checker.committed(n, row.get(1), digest);
        }
    }
    checker
}
