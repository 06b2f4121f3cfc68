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

/// Works the events out again from their numbers, apart from anything that stored them.
async fn committed(rig: &Rig, rewritten: bool) -> Checker<u64> {
    let events = &rig.plan.events;
    let tail = if events.is_binary() { events.tail("i") } else { format!("convert_to({}, 'UTF8')", events.tail("i")) };
    let tails: Vec<Vec<u8>> =
        rig.stack.db.column(&format!("SELECT {tail} FROM generate_series(0, {} - 1) i", events.tails())).await;
    let mut checker = Checker::default();
    for n in 0..rig.writers.written {
        let (key, payload) = events.key_and_payload(n, &tails);
        checker.committed(n, &key, digest(&[key.as_bytes(), if rewritten { b"" } else { &payload }]));
    }
    checker
}
