//! The other peer: a `FOR UPDATE SKIP LOCKED` poller that marks rows sent, tuned as far as that design goes.

use std::time::Duration;

use outbox_tests::Database;
use rdkafka::ClientConfig;
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

/// One round trip locks, marks and reads a batch. Finding the rows again by `ctid` spares an index.
const CLAIM: &str = "
    UPDATE outboxevent SET sent_at = now()
    WHERE ctid = ANY (array(
        SELECT ctid FROM outboxevent WHERE sent_at IS NULL ORDER BY position LIMIT 10000 FOR UPDATE SKIP LOCKED))
    RETURNING position, id::text, 'outbox.event.' || aggregatetype, aggregateid, payload::text";

pub async fn poll(url: &str, brokers: &str) {
    let producer: BaseProducer = ClientConfig::new()
        .set("bootstrap.servers", brokers)
        .set("enable.idempotence", "true")
        .set("compression.type", "lz4")
        .set("linger.ms", "2")
        .set("socket.nagle.disable", "true")
        .create()
        .unwrap();
    let session = Database { url: url.to_owned() }.connect().await;
    session
        .run("SET synchronous_commit = off; SET enable_seqscan = off; SET enable_bitmapscan = off; SET jit = off")
        .await;
    let claim = session.prepare(CLAIM).await.unwrap();
    loop {
        session.run("BEGIN").await;
        let mut rows = session.query(&claim, &[]).await.unwrap();
        rows.sort_by_cached_key(|row| row.get::<_, i64>(0));
        for row in &rows {
            let [id, topic, key, payload] = [1, 2, 3, 4].map(|column| row.get::<_, &str>(column));
            let headers = OwnedHeaders::new().insert(Header { key: "id", value: Some(id) });
            producer.send(BaseRecord::to(topic).key(key).payload(payload).headers(headers)).expect("enqueue");
        }
        // flush() would wait in slices of 100 ms.
        while producer.in_flight_count() > 0 {
            producer.poll(Duration::from_millis(1));
        }
        session.run("COMMIT").await;
        if rows.is_empty() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
}
