//! Seeing what is wrong, and mending it.

mod erase;
mod prometheus;
mod replay;
mod retention;
mod stalls;
mod status;
mod trace;
mod verify;

use outbox_tests::{Finished, Record, Stack, outbox, run};

/// Runs `outbox` on the stack's database, as a user who has only these roles.
async fn outbox_as(stack: &Stack, roles: &str, arguments: &[&str]) -> Finished {
    let url = user_with(stack, roles).await.url;
    run(outbox(&[arguments, &["--database-url", &url]].concat())).await
}

async fn user_with(stack: &Stack, roles: &str) -> outbox_tests::Database {
    let user = format!("user_{}", fastrand::u32(..));
    stack.db.run(&format!("CREATE ROLE {user} LOGIN IN ROLE {roles}")).await;
    stack.postgres.database("postgres", &user)
}

fn ids(records: &[Record]) -> Vec<&str> {
    records.iter().map(Record::id).collect()
}

/// Makes the next event of the aggregate a dead letter with the id `huge`, given a topic from [`small_topic`].
fn emit_huge(aggregate_type: &str, aggregate_id: &str) -> String {
    format!(
        "SELECT outbox.emit('{aggregate_type}', '{aggregate_id}'::text, 'Huge', to_json(repeat('x', 30000)), id => 'huge');"
    )
}

/// One partition, so that its records have one order.
async fn small_topic(stack: &Stack, aggregate_type: &str) {
    stack.kafka.create_topic(&stack.topic(aggregate_type), 1, &[("max.message.bytes", "20000")]).await;
}

/// Emits events whose payloads are the numbers of the range, and whose ids are like `Order-42-1`.
fn emit(aggregate_type: &str, aggregate_id: &str, numbers: std::ops::RangeInclusive<u32>) -> String {
    format!(
        "SELECT count(outbox.emit('{aggregate_type}', '{aggregate_id}'::text, 'Changed', n::text,
             id => '{aggregate_type}-{aggregate_id}-' || n)) FROM generate_series({}, {}) n;",
        numbers.start(),
        numbers.end()
    )
}
