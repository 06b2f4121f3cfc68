//! The whole path, from `outbox.emit()` to Kafka, while its parts are killed.

use std::time::Duration;

use outbox_tests::{Isolation, Stack, eventually};

const EVENTS: u64 = 200_000;
const FAULTS: u64 = 12;

async fn delivered_events(stack: &Stack) -> i64 {
    stack.db.one("SELECT delivered_events FROM outbox.status").await
}

#[tokio::test(flavor = "multi_thread")]
async fn events_arrive_once_in_order_and_intact_through_kills_and_crashes() {
    let mut stack = Stack::start().await;
    let mut relay = stack.relay().spawn();
    let load = stack.load().writers(8).aggregates(500).pause(Duration::ZERO);

    for fault in 0..FAULTS {
        // Each round starts drained, so that its fault hits a relay that is delivering and writers that are writing.
        let before = delivered_events(&stack).await;
        let writers = load.clone().events(EVENTS / FAULTS).start().await;
        eventually("delivery resumes", async || delivered_events(&stack).await > before).await;
        writers.advance(fastrand::u64(..EVENTS / FAULTS / 2)).await;
        match fault % 6 {
            1 => stack.postgres.crash().await,
            3 => stack.postgres.crash_backend("outbox keeper").await,
            5 => stack.postgres.crash_backend("checkpointer").await,
            _ => {
                relay.assert_running();
                relay.kill().await;
                relay = stack.relay().spawn();
            }
        }
        writers.finish().await;
        stack.drained().await;
    }
    // A crash takes the last asynchronous commits with it.
    let committed = stack.db.one::<i64>("SELECT count(*) FROM ledger.events").await.cast_unsigned();
    load.write(EVENTS.saturating_sub(committed)).await;

    let verdict = stack.check(Isolation::ReadCommitted).await;
    assert!(verdict.committed as u64 >= EVENTS, "{verdict:?}");
    verdict.assert_exactly_once();
    stack.check(Isolation::ReadUncommitted).await.assert_at_least_once();
}

#[tokio::test]
async fn keys_land_in_the_partitions_that_javas_producer_picks() {
    let stack = Stack::start().await;
    let _relay = stack.relay().spawn();
    stack.db.run("SELECT outbox.emit('Order', 'order-' || n, 'Placed', n::text) FROM generate_series(1, 10) n").await;

    let mut records = stack.delivered().await;
    records.sort_by_key(|record| record.json().as_u64());
    let partitions: Vec<i32> = records.iter().map(|record| record.partition).collect();
    assert_eq!(partitions, [4, 3, 3, 2, 2, 3, 1, 5, 4, 0]);
}
