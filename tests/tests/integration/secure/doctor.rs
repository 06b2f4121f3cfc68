//! `outbox doctor`. The ACLs are checked in [`super::kafka`].

use outbox_tests::{Finished, Isolation, Kafka, Port, Postgres, RelayOptions, Stack, outbox, run};

/// Runs the doctor with a relay's options.
pub async fn examine(relay: &RelayOptions) -> Finished {
    let mut doctor = outbox(&["doctor"]);
    doctor.args(relay.command().get_args().skip(1));
    run(doctor).await
}

/// Each finding that begins so, with its remedy.
fn findings(report: &str, beginning: &str) -> Vec<String> {
    let lines: Vec<&str> = report.lines().collect();
    lines.windows(2).filter(|pair| pair[0].starts_with(beginning)).map(|pair| pair.join("\n")).collect()
}

#[track_caller]
pub fn assert_finding(report: &str, beginning: &str, words: &str) {
    let found = findings(report, beginning).iter().any(|finding| finding.contains(words));
    assert!(found, "no {beginning:?} says {words:?} in:\n{report}");
}

/// Runs the SQL that the doctor prescribes.
async fn follow(postgres: &Postgres, report: &str, beginning: &str) {
    let finding = findings(report, beginning).pop().unwrap_or_else(|| panic!("no {beginning:?} in:\n{report}"));
    let start = ["SELECT", "ALTER", "CREATE", "GRANT"].iter().filter_map(|verb| finding.find(verb)).min().unwrap();
    postgres.db().run(&finding[start..=finding.rfind(';').unwrap()]).await;
}

#[tokio::test]
async fn its_remedies_lead_from_a_bare_server_to_delivery() {
    let options = Postgres::options().without_preload().set("wal_level", "replica").set("max_replication_slots", "1");
    let (mut postgres, kafka) = tokio::join!(options.set("max_worker_processes", "1").start(), Kafka::shared());
    postgres.db().run("CREATE ROLE relay LOGIN; SELECT pg_create_physical_replication_slot('forgotten', true)").await;
    let topic = format!("doctor{}.{{aggregate_type}}", fastrand::u64(..));
    let relay = RelayOptions::new(&postgres.database("postgres", "relay").url, &kafka.address()).topic(&topic);

    let first = examine(&relay).await;
    assert_eq!(first.status.code(), Some(1));
    assert_finding(&first.stdout, "FAIL  preload", "shared_preload_libraries");
    for finding in ["warn  wal_level", "warn  slots", "warn  other slots", "FAIL  extension", "FAIL  grants"] {
        follow(&postgres, &first.stdout, finding).await;
    }
    postgres.configure("shared_preload_libraries", "outbox");
    postgres.restart().await;
    postgres.db().run("REVOKE EXECUTE ON FUNCTION outbox._fetch FROM outbox_relay").await;

    let second = examine(&relay).await.stdout;
    follow(&postgres, &second, "warn  workers").await;
    follow(&postgres, &second, "FAIL  grants").await;
    postgres.restart().await;

    let _relay = relay.spawn();
    postgres.db().wait_for("SELECT state = 'ok' AND reader = 'decoder' FROM outbox.status").await;
    postgres.db().run("SELECT outbox.emit('Order', 1, 'Placed', '1')").await;
    postgres.db().wait_for("SELECT delivered_events = 1 AND state = 'ok' FROM outbox.status").await;
    let last = examine(&relay).await.success();
    println!("{last}");
    assert_eq!(findings(&last, "warn"), findings(&last, "warn  replication"));
    assert_finding(&last, "warn  replication", "Order has one replica");
}

#[tokio::test]
async fn it_stores_nothing_and_leaves_a_running_relay_alone() {
    let stack = Stack::start().await;
    stack.kafka.create_topic(&stack.topic("Small"), 1, &[("max.message.bytes", "5000")]).await;
    let relay = stack.relay().spawn();
    stack.db.run("SELECT outbox.emit('Order', 1, 'Placed', '1')").await;
    stack.drained().await;

    let report = examine(&stack.relay()).await.success();
    assert_finding(&report, "ok    event topics", "all 2 can be written");
    assert_finding(&report, "warn  size limits", "Small --add-config max.message.bytes=1000000");

    stack.db.run("SELECT outbox.emit('Order', 1, 'Paid', '2')").await;
    stack.drained().await;
    assert_eq!(stack.records(Isolation::ReadUncommitted).await.len(), 2);
    assert_eq!(stack.kafka.topics().await.iter().filter(|name| name.starts_with(&stack.topic_prefix)).count(), 2);
    assert_eq!(relay.log().matches("delivering the stream").count(), 1, "{}", relay.log());
}

#[tokio::test]
async fn it_names_bad_modules_topic_options_and_addresses() {
    let stack = Stack::start().await;
    stack.upload_module("masks", "redact").await;
    stack.db.run("SELECT outbox.enable_module('masks', config => '5')").await;
    let report = examine(&stack.relay().args(&["--topic-replication-factor", "3"])).await.stdout;
    assert_finding(&report, "FAIL  modules", "outbox module disable masks");
    assert_finding(&report, "FAIL  state topic", "lower --topic-replication-factor");

    let report = examine(&stack.relay().args(&["--topic-config", "retention.msec=1"])).await.stdout;
    assert_finding(&report, "FAIL  new topics", "values of --topic-config");

    let closed = Port::reserve();
    let report = examine(&RelayOptions::new(&format!("postgres://relay@{closed}/x"), &closed.to_string())).await.stdout;
    assert_finding(&report, "FAIL  database", "Connection refused");
    assert_finding(&report, "FAIL  brokers", "Connection refused");
}

#[tokio::test]
async fn it_checks_the_routing_and_the_triggers() {
    let stack = Stack::start().await;
    stack.db.run("CREATE TABLE orders (id int PRIMARY KEY); SELECT outbox.capture('orders')").await;
    stack.db.run("ALTER TABLE orders DISABLE TRIGGER ALL").await;
    let exception = format!("Bill={}", stack.topic("bills"));
    let options = ["--topic-for", &exception, "--no-create-topics", "--rename-header", "id=eventType"];
    let report = examine(&stack.relay().args(&options)).await.stdout;
    assert_finding(&report, "FAIL  routing", "two headers would have the name eventType");
    assert_finding(&report, "FAIL  new topics", &format!("--create --topic {}", stack.topic("bills")));

    follow(&stack.postgres, &report, "warn  triggers").await;
    stack.db.run("INSERT INTO orders VALUES (1)").await;
    assert!(stack.db.holds("SELECT count(*) = 1 FROM outbox.events").await);
}
