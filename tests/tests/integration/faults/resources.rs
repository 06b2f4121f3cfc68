//! WAL and memory stay bounded.

use outbox_tests::{Checker, Record, children_of, digest, status_field};

use super::*;

const MB: i64 = 1 << 20;
const SLOT_WAL: &str = "SELECT coalesce(max(pg_current_wal_lsn() - restart_lsn), 0)::bigint FROM pg_replication_slots";

fn private_memory(pid: u32) -> i64 {
    status_field(pid, "RssAnon").map_or(0, |kb| kb.trim_end_matches(" kB").parse::<i64>().unwrap() << 10)
}

/// The most that was seen at any one moment, in MB.
#[derive(Debug, Default)]
struct Peaks {
    slot_wal: i64,
    postgres_process: i64,
    relay: i64,
}

async fn peaks_during(stack: &Stack, relay: &Relay, work: impl Future<Output = ()>) -> Peaks {
    let (mut peaks, session) = (Peaks::default(), stack.db.connect().await);
    let watch = async {
        loop {
            let processes = children_of(stack.postgres.postmaster().pid()).into_iter();
            peaks.postgres_process =
                processes.map(|pid| private_memory(pid) / MB).fold(peaks.postgres_process, i64::max);
            peaks.relay = peaks.relay.max(private_memory(relay.pid()) / MB);
            peaks.slot_wal = peaks.slot_wal.max(session.one::<i64>(SLOT_WAL).await / MB);
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    tokio::select! { () = work => {}, () = watch => {} }
    println!("{peaks:?}");
    peaks
}

async fn write_other_tables(db: &Database, megabytes: i64) {
    let session = db.connect().await;
    session
        .run("CREATE TABLE IF NOT EXISTS other (filler text); ALTER TABLE other ALTER filler SET STORAGE PLAIN")
        .await;
    for _ in 0..megabytes / 8 {
        session.run("TRUNCATE other; INSERT INTO other SELECT repeat('x', 8000) FROM generate_series(1, 1050)").await;
    }
}

#[tokio::test]
async fn wal_and_memory_do_not_pile_up_while_kafka_is_away() {
    let stack = private_stack().await;
    let (relay, writers) = (stack.relay().spawn(), writers(&stack).await);
    stack.caught_up().await;
    let before = private_memory(relay.pid()) / MB;
    stack.kafka.broker(0).kill().await;
    let peaks = peaks_during(&stack, &relay, async {
        let bulky =
            "SELECT ledger.emit('Scan', '1', 'Added', to_json(repeat('x', 100000))::text) FROM generate_series(1, 20)";
        for _ in 0..scale(50, 250) {
            stack.db.run(bulky).await;
        }
        write_other_tables(&stack.db, scale(400, 5120)).await;
    })
    .await;
    assert!(peaks.slot_wal < 256 && peaks.relay < before + 64, "{peaks:?}, and the relay had {before} MB before");
    writers.stop().await;
    stack.kafka.start_again(0).await;
    assert_exactly_once(&stack).await;
}

#[tokio::test]
async fn the_slot_advances_on_a_quiet_outbox() {
    // So high that the slot is not simply given up.
    let stack = Stack::with(Postgres::options().set("outbox.max_slot_wal", "100GB")).await;
    status(&stack, "reader = 'decoder'").await;
    let holder = stack.db.text("SELECT active_pid FROM pg_replication_slots").await;
    write_other_tables(&stack.db, scale(128, 1024)).await;
    stack.db.wait_for(&format!("SELECT ({SLOT_WAL}) < 32 * {MB}")).await;
    assert_eq!(stack.db.text("SELECT active_pid FROM pg_replication_slots").await, holder);
}

#[tokio::test]
async fn events_flow_past_an_open_transaction() {
    let stack = Stack::with(Postgres::options().set("outbox.segment_size", "64kB").set("outbox.retention", "0")).await;
    let (relay, writers) = (stack.relay().spawn(), writers(&stack).await);
    status(&stack, "reader = 'decoder'").await;
    let open = stack.db.connect().await;
    open.run("BEGIN; SELECT ledger.emit('Order', 'open', 'Began', '1')").await;
    stack.caught_up().await;
    let peaks = peaks_during(&stack, &relay, write_other_tables(&stack.db, scale(320, 2048))).await;
    assert!(peaks.slot_wal < 256, "{peaks:?}");
    stack.caught_up().await;
    stack.postgres.signal_backend("outbox keeper", "TERM").await;
    stack.caught_up().await;

    open.run("SELECT ledger.emit('Order', 'open', 'Ended', '2'); COMMIT").await;
    status(&stack, "reader = 'decoder'").await;
    writers.stop().await;
    assert_exactly_once(&stack).await;
}

/// It skips the ledger, which would take far longer than the outbox.
#[tokio::test]
async fn one_huge_transaction_takes_bounded_memory() {
    const MEMORY_MB: i64 = 160;
    let (events, bytes): (u64, usize) = scale((100_000, 2000), (5_000_000, 250));
    let stack = Stack::start().await;
    let relay = stack.relay().spawn();
    status(&stack, "state = 'ok' AND reader = 'decoder'").await;
    let peaks = peaks_during(&stack, &relay, async {
        let emit = format!("outbox.emit('Order', n % 100, 'Changed', rpad(n::text, {bytes})::bytea, id => n::text)");
        stack.db.run(&format!("SELECT count({emit}) FROM (SELECT generate_series(1, {events}) AS n) AS numbers")).await;
        // The next keeper starts in the middle of the transaction.
        stack.db.wait_for("SELECT count(*) > 0 FROM outbox._batches").await;
        stack.postgres.signal_backend("outbox keeper", "TERM").await;
        stack.drained().await;
    })
    .await;
    assert!(peaks.postgres_process < MEMORY_MB && peaks.relay < MEMORY_MB, "{peaks:?}");

    let mut checker = Checker::default();
    for n in 1..=events {
        let key = (n % 100).to_string();
        checker.committed(n, &key, digest(&[key.as_bytes(), format!("{n:<bytes$}").as_bytes()]));
    }
    let read = |checker: &mut Checker<u64>, record: Record| {
        let content = digest(&[record.key().as_bytes(), record.text().as_bytes()]);
        checker.read(&record.id().parse().unwrap(), record.partition, content);
    };
    let topic = stack.topic("Order");
    let verdict = stack.kafka.fold(|name| name == topic, Isolation::ReadCommitted, checker, read).await.verdict();
    println!("{verdict:?}");
    verdict.assert_exactly_once();
}

#[tokio::test]
async fn toasted_events_at_the_size_limit_take_bounded_memory() {
    let stack = Stack::start().await;
    let relay = stack.relay().spawn();
    emit(&stack.db, "1", 1).await;
    status(&stack, "state = 'ok' AND reader = 'decoder'").await;
    // Nothing compresses these. Alone they pass through the decoder, and together through the table reader.
    let noise = "SELECT to_json(string_agg(md5(random()::text), ''))::text AS noise FROM generate_series(1, 31240)";
    let peaks = peaks_during(&stack, &relay, async {
        for events in [1, 1, 3, scale(20, 500), 1] {
            let emit = "ledger.emit('Scan', '1', 'Added', noise, as_bytes => n % 2 = 0)";
            stack.db.run(&format!("SELECT {emit} FROM ({noise}) AS payload, generate_series(1, {events}) n")).await;
        }
        stack.drained().await;
    })
    .await;
    assert!(peaks.postgres_process < 160 && peaks.relay < 160, "{peaks:?}");
    assert_exactly_once(&stack).await;
}
