//! What the functions and commands beside `emit()` cost, in a database that has delivered its warm-up.

use std::time::Instant;

use outbox_tests::{Isolation, outbox, run};

use crate::metric::{Metric, Sample};
use crate::rig::Rig;

#[derive(Clone, Copy)]
pub enum Feature {
    /// `$count` stands for the plan's. Each step emits this many events of the aggregate type `Item`.
    Sql {
        statement: &'static str,
        events_a_step: u64,
    },
    /// These two take a step for each event of the warm-up.
    Verify,
    Replay,
}

pub const CAPTURE_SETUP: &str = "
    CREATE TABLE items (id bigint PRIMARY KEY, name text, price numeric, added_at timestamptz DEFAULT now());
    SELECT outbox.capture('items', 'Item')";
pub const CAPTURE: Feature = Feature::Sql {
    statement: "INSERT INTO items SELECT n, 'item ' || n, 19.90 FROM generate_series(1, $count) n",
    events_a_step: 1,
};

pub const ADOPT_SETUP: &str = "
    CREATE TABLE old_outbox (id bigint PRIMARY KEY, aggregate_type text, aggregate_id text, event_type text, payload jsonb);
    SELECT outbox.adopt('old_outbox')";
pub const ADOPT: Feature = Feature::Sql {
    statement: "INSERT INTO old_outbox SELECT n, 'Item', n, 'Added', '{\"price\": 19.90}' FROM generate_series(1, $count) n",
    events_a_step: 1,
};

pub const SAGA_SETUP: &str = r#"SELECT outbox.define_saga('Item', '[
    {"name": "reserve", "timeout": "1h", "command": {"aggregate_type": "Item", "event_type": "Reserve"}},
    {"name": "charge", "timeout": "1h", "command": {"aggregate_type": "Item", "event_type": "Charge"}}]')"#;
pub const SAGA: Feature = Feature::Sql {
    statement: "
        DO $$ BEGIN FOR n IN 1..$count LOOP
            PERFORM outbox.start_saga('Item', n);
            COMMIT;
            FOR step IN 1..2 LOOP
                PERFORM outbox.saga_reply(command_id, true) FROM outbox.sagas WHERE name = 'Item' AND saga_id = n::text;
                COMMIT;
            END LOOP;
        END LOOP; END $$",
    events_a_step: 3,
};

pub const STATUS: Feature = Feature::Sql {
    statement: "DO $$ BEGIN FOR n IN 1..$count LOOP ASSERT (SELECT state = 'ok' FROM outbox.status); END LOOP; END $$",
    events_a_step: 0,
};

pub const TRACE: Feature = Feature::Sql {
    statement: "DO $$ BEGIN FOR n IN 1..$count LOOP
        ASSERT (SELECT bool_and(state = 'delivered') FROM outbox.trace('Order', 'order-' || n)); END LOOP; END $$",
    events_a_step: 0,
};

pub async fn measure(rig: &Rig, feature: Feature) -> Sample {
    let (stack, count, stored) = (&rig.stack, rig.plan.count, rig.writers.written);
    let (items, session) = (stack.topic("Item"), stack.db.connect().await);
    let selection = ["--database-url", &stack.db.url, "--since", "1h", "--aggregate-type", "Order"];
    session.run("SET synchronous_commit = off").await;
    stack.drained().await;

    let began = Instant::now();
    let (steps, expected_items) = match feature {
        Feature::Sql { statement, events_a_step } => {
            session.run(&statement.replace("$count", &count.to_string())).await;
            (count, count * events_a_step)
        }
        Feature::Verify => {
            run(outbox(&[&["verify", "--brokers", &stack.kafka.address()][..], &selection].concat())).await.success();
            (stored, 0)
        }
        Feature::Replay => {
            run(outbox(&[&["replay", "--to-topic", &items][..], &selection].concat())).await.success();
            (stored, stored)
        }
    };
    let seconds = began.elapsed().as_secs_f64();

    stack.drained().await;
    let found = stack.kafka.fold(|name| name == items, Isolation::ReadCommitted, 0, |found, _| *found += 1).await;
    assert_eq!(found, expected_items, "the records in {items}");
    Sample::from([(Metric::Step, seconds * 1e6 / steps as f64)])
}
