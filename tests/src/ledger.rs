//! The truth about what was committed, kept apart from the outbox's own tables.

use crate::{Checker, Database, Isolation, Kafka, Record, Verdict, digest};

/// The table `ledger.events`, which `ledger.emit(aggregate_type, aggregate_id, event_type, payload)` writes in the
/// transaction of the event. It commits, rolls back, fails over and is restored together with the events.
pub struct Ledger;

impl Ledger {
    /// Creates it if it is missing.
    pub async fn create(db: &Database) {
        if !db.holds("SELECT to_regnamespace('ledger') IS NOT NULL").await {
            db.run(include_str!("ledger.sql")).await;
        }
    }

    /// A checker that knows of every event in the ledger.
    pub async fn checker(db: &Database) -> Checker<String> {
        let mut checker = Checker::default();
        let session = db.connect().await;
        session
            .run(
                "BEGIN; DECLARE entries CURSOR FOR
                 SELECT id, aggregate_type || ' ' || aggregate_id, digest FROM ledger.events ORDER BY entry",
            )
            .await;
        loop {
            let rows = session.rows("FETCH 50000 FROM entries").await;
            if rows.is_empty() {
                return checker;
            }
            for row in rows {
                checker.committed(row.get(0), row.get(1), row.get::<_, i64>(2).cast_unsigned());
            }
        }
    }

    /// Shows a record to such a checker. Its topic, key, event type and value all count as its content.
    pub fn show(checker: &mut Checker<String>, topic_prefix: &str, record: &Record) {
        let content = digest(&[
            record.topic.strip_prefix(topic_prefix).unwrap_or(&record.topic).as_bytes(),
            record.key.as_deref().unwrap_or_default(),
            record.header("eventType").unwrap_or_default().as_bytes(),
            record.value.as_deref().unwrap_or_default(),
        ]);
        checker.read(&record.header("id").unwrap_or_default().to_owned(), record.partition, content);
    }

    /// Compares the ledger with the topics under a prefix, as they are now.
    pub async fn check(db: &Database, kafka: &Kafka, topic_prefix: &str, isolation: Isolation) -> Verdict {
        let prefix = topic_prefix.to_owned();
        let show = move |checker: &mut _, record| Self::show(checker, &prefix, &record);
        kafka.fold(|name| name.starts_with(topic_prefix), isolation, Self::checker(db).await, show).await.verdict()
    }
}
