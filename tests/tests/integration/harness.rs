//! The harness's faults are real and its readings true, since every other test relies on them.

use std::time::Duration;

use outbox_tests::{Database, Isolation, Kafka, Link, PATIENCE, Postgres, Proxy};
use rdkafka::producer::{FutureProducer, FutureRecord, Producer};

async fn send(producer: &FutureProducer, topic: &str, value: &str) {
    producer.send(FutureRecord::to(topic).key("key").payload(value), PATIENCE).await.unwrap();
}

#[tokio::test]
async fn a_crash_keeps_commits_and_empties_unlogged_tables() {
    let mut postgres = Postgres::options().without_preload().start().await;
    let db = postgres.db();
    db.run("CREATE TABLE kept (n int); CREATE UNLOGGED TABLE wiped (n int)").await;
    let fill = "INSERT INTO kept VALUES (1); INSERT INTO wiped VALUES (1)";
    let counts = "SELECT (SELECT count(*) FROM kept), (SELECT count(*) FROM wiped)";

    db.run(fill).await;
    postgres.restart().await;
    assert_eq!(db.text(counts).await, "1|1");
    postgres.crash().await;
    assert_eq!(db.text(counts).await, "1|0");
    db.run(fill).await;
    postgres.crash_backend("checkpointer").await;
    assert_eq!(postgres.psql(counts).await, "2|0");
}

#[tokio::test]
async fn a_synchronous_standby_takes_over_with_every_commit() {
    let mut primary = Postgres::options().without_preload().start().await;
    let standby = primary.synchronous_standby("second").await;
    primary.db().run("CREATE TABLE t AS SELECT 1 AS n").await;
    primary.kill().await;
    standby.promote().await;
    assert_eq!(standby.db().text("INSERT INTO t VALUES (2); TABLE t").await, "1\n2");
}

#[tokio::test]
async fn a_proxy_holds_back_and_cuts() {
    let postgres = Postgres::options().without_preload().start().await;
    let proxy = Proxy::to(&postgres.port).await;
    let session = Database { url: format!("postgres://postgres@{}", proxy.port) }.connect().await;

    proxy.set(Link::BlackHole);
    let mut query = std::pin::pin!(session.text("SELECT 1"));
    assert!(tokio::time::timeout(Duration::from_millis(300), &mut query).await.is_err());
    proxy.set(Link::Up);
    assert_eq!(query.await, "1");
    proxy.set(Link::Cut);
    assert!(session.batch_execute("SELECT 1").await.is_err());
}

#[tokio::test]
async fn only_read_uncommitted_sees_an_aborted_record() {
    let kafka = Kafka::shared().await;
    let topic = "harness.aborted";
    kafka.create_topic(topic, 6, &[]).await;
    let producer: FutureProducer = kafka.client_config().set("transactional.id", topic).create().unwrap();
    producer.init_transactions(PATIENCE).unwrap();
    producer.begin_transaction().unwrap();
    send(&producer, topic, "aborted").await;
    producer.abort_transaction(PATIENCE).unwrap();
    producer.begin_transaction().unwrap();
    send(&producer, topic, "committed").await;
    producer.commit_transaction(PATIENCE).unwrap();

    let values = async |isolation| -> Vec<String> {
        kafka.read_matching(|name| name == topic, isolation).await.iter().map(|record| record.text().into()).collect()
    };
    assert_eq!(values(Isolation::ReadCommitted).await, ["committed"]);
    assert_eq!(values(Isolation::ReadUncommitted).await, ["aborted", "committed"]);
    assert_eq!(kafka.read("harness.missing").await, []);
}
