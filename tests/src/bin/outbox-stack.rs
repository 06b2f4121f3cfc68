//! `make demo` and `make dev`: a private PostgreSQL, Kafka and relay, with a few orders sent through them.

use std::process::ExitCode;

use outbox_tests::{Kafka, Postgres, Record, Relay, Stack, environment};
use tokio::signal::unix::{SignalKind, signal};

const SHOP: &str = "
CREATE TABLE orders (id bigint PRIMARY KEY, customer text NOT NULL, total bigint NOT NULL);

CREATE FUNCTION place_order(id bigint, customer text, total bigint) RETURNS text LANGUAGE sql AS $$
    INSERT INTO orders VALUES (id, customer, total);
    SELECT outbox.emit('Order', id, 'OrderPlaced', jsonb_build_object('customer', customer, 'total', total));
$$;";

#[tokio::main]
async fn main() -> ExitCode {
    let stays_up = match std::env::args().nth(1).as_deref() {
        Some("demo") => false,
        Some("dev") => true,
        _ => {
            eprintln!("run `make demo` or `make dev`");
            return ExitCode::FAILURE;
        }
    };

    step("Starting PostgreSQL and Kafka");
    let (postgres, kafka) = tokio::join!(Postgres::start(), Kafka::private().newest().start());
    let stack = Stack::on(postgres, kafka).await;
    println!("PostgreSQL {} is at {}, Kafka at {}", stack.postgres.major, stack.postgres.port, stack.kafka.address());

    step("Starting the relay");
    let relay = stack.relay().spawn();
    stack.db.wait_for("SELECT state = 'ok' FROM outbox.status").await;

    place_orders(&stack).await;
    if stays_up {
        stay_up(&stack, &relay).await;
    }
    step("Stopping everything");
    if relay.terminate().await.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn step(title: &str) {
    println!("\n==> {title}");
}

async fn place_orders(stack: &Stack) {
    let show_and_run = async |sql: &str| {
        println!("{}", sql.trim_start());
        stack.db.run(sql).await;
    };
    step("Creating a shop whose orders emit events");
    show_and_run(SHOP).await;

    step("Placing two orders, and rolling one back");
    show_and_run("BEGIN; SELECT place_order(1, 'c-17', 1200); COMMIT;").await;
    show_and_run("BEGIN; SELECT place_order(2, 'c-23', 800); ROLLBACK;").await;
    stack.drained().await;

    step("Uploading a WebAssembly module that enriches orders and routes the large ones");
    stack.upload_module("route_and_enrich", "route_and_enrich").await;
    show_and_run("SELECT outbox.enable_module('route_and_enrich');").await;
    show_and_run("BEGIN; SELECT place_order(3, 'c-17', 4500); COMMIT;").await;
    show_and_run("BEGIN; SELECT place_order(4, 'c-42', 60000); COMMIT;").await;

    step("Reading Kafka back");
    let mut records = stack.delivered().await;
    records.sort_by(|a, b| a.key.cmp(&b.key));
    records.iter().for_each(print);
    assert_eq!(records.iter().map(Record::key).collect::<Vec<_>>(), ["1", "3", "4"]);
    println!("Order 2 was rolled back, so it is not there.");
}

fn print(record: &Record) {
    let header = |(name, _): &(String, _)| format!("{name}={}", record.header(name).unwrap_or("null"));
    println!("{}, partition {}", record.topic, record.partition);
    println!("  key      {}", record.key());
    println!("  value    {}", record.text());
    println!("  headers  {}\n", record.headers.iter().map(header).collect::<Vec<_>>().join(" "));
}

async fn stay_up(stack: &Stack, relay: &Relay) {
    let (url, brokers) = (&stack.db.url, stack.kafka.address());
    let psql = environment::postgres_bin(stack.postgres.major).join("psql");
    step("The stack is up. Ctrl-C stops it and deletes its data. In another terminal:");
    println!("export OUTBOX_DATABASE_URL={url} OUTBOX_BROKERS={brokers}");
    println!("{} {url}", psql.display());
    println!("{} --help", environment::relay_binary().display());
    println!(
        "java -cp '{}/*' org.apache.kafka.tools.consumer.ConsoleConsumer --bootstrap-server {brokers} \\\n    \
         --include 'outbox.event.*' --from-beginning --isolation-level read_committed",
        environment::jars("kafka").display()
    );
    println!("tail -f {} {}", relay.log_path().display(), stack.postgres.postmaster().log_path().display());

    let [mut interrupt, mut terminate] =
        [SignalKind::interrupt(), SignalKind::terminate()].map(|kind| signal(kind).unwrap());
    tokio::select! {
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
    }
}
