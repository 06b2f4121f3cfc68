//! PostgreSQL with the extension, and somewhere in Kafka to deliver to.

use tokio::time::Instant;

use crate::{
    Database, Isolation, Kafka, Ledger, Load, PATIENCE, Postgres, PostgresOptions, Record, RelayOptions, Verdict,
    environment, eventually_within, scale,
};

pub struct Stack {
    pub postgres: Postgres,
    /// The database with the extension, as the superuser.
    pub db: Database,
    pub kafka: Kafka,
    /// What precedes the aggregate type in a topic's name: the default on a private cluster, unique on the shared one.
    pub topic_prefix: String,
}

impl Stack {
    /// No relay runs yet.
    pub async fn start() -> Self {
        Self::with(Postgres::options()).await
    }

    pub async fn with(options: PostgresOptions) -> Self {
        let (postgres, kafka) = tokio::join!(options.start(), Kafka::shared());
        Self::on(postgres, kafka).await
    }

    /// Creates the extension if it is missing, and the user `relay`, who has `outbox_relay` and nothing more.
    pub async fn on(postgres: Postgres, kafka: Kafka) -> Self {
        let db = postgres.db();
        db.run("CREATE EXTENSION IF NOT EXISTS outbox").await;
        if !db.holds("SELECT to_regrole('relay') IS NOT NULL").await {
            db.run("CREATE ROLE relay LOGIN IN ROLE outbox_relay").await;
        }
        let topic_prefix =
            if kafka.is_shared() { format!("t{:016x}.", fastrand::u64(..)) } else { "outbox.event.".to_owned() };
        Self { postgres, db, kafka, topic_prefix }
    }

    /// Carries on with another server, such as a promoted standby, and returns the old one.
    pub fn switch_to(&mut self, postgres: Postgres) -> Postgres {
        self.db = postgres.db();
        std::mem::replace(&mut self.postgres, postgres)
    }

    /// `stack.relay().spawn()` starts a relay from this database to this stack's topics.
    pub fn relay(&self) -> RelayOptions {
        let options = RelayOptions::new(&self.postgres.database("postgres", "relay").url, &self.kafka.address());
        if self.kafka.is_shared() { options.topic(&self.topic("{aggregate_type}")) } else { options }
    }

    pub fn topic(&self, aggregate_type: &str) -> String {
        format!("{}{aggregate_type}", self.topic_prefix)
    }

    /// Uploads an example module under a name.
    pub async fn upload_module(&self, name: &str, example: &str) {
        let wasm = std::fs::read(environment::module(example)).unwrap();
        let session = self.db.connect().await;
        session.execute("SELECT outbox.upload_module($1, $2)", &[&name, &wasm]).await.expect("upload the module");
    }

    /// Waits until every committed event is acknowledged. A long backlog may take long, as long as it shrinks.
    pub async fn drained(&self) {
        let (mut least, mut progress) = (i64::MAX, Instant::now());
        eventually_within(scale(5, 30) * PATIENCE, "no event is pending", async || {
            if let Ok(session) = self.db.try_connect().await
                && let Ok(row) = session.query_one("SELECT pending_events::bigint FROM outbox.status", &[]).await
                && let Some(pending) = row.get::<_, Option<i64>>(0).filter(|&pending| pending < least)
            {
                (least, progress) = (pending, Instant::now());
            }
            assert!(progress.elapsed() < PATIENCE, "the pending events have not fallen for {PATIENCE:?}");
            least == 0
        })
        .await;
    }

    /// Waits until delivery has passed all that is committed now. Writers must be running.
    pub async fn caught_up(&self) {
        self.db.wait_for(&self.caught_up_query().await).await;
    }

    pub(crate) async fn caught_up_query(&self) -> String {
        let committed = self.db.text("SELECT delivered_events + pending_events FROM outbox.status").await;
        format!("SELECT delivered_events > {committed} FROM outbox.status")
    }

    /// What is in this stack's topics now, by topic, partition and offset.
    pub async fn records(&self, isolation: Isolation) -> Vec<Record> {
        self.kafka.read_matching(|name| name.starts_with(&self.topic_prefix), isolation).await
    }

    /// The committed [records](Self::records), once all is [drained](Self::drained).
    pub async fn delivered(&self) -> Vec<Record> {
        self.drained().await;
        self.records(Isolation::ReadCommitted).await
    }

    /// `stack.load().start().await` starts writers on this database.
    pub fn load(&self) -> Load {
        Load::on(self.db.clone())
    }

    /// Waits until all is [drained](Self::drained), then compares this stack's topics with the [`Ledger`].
    pub async fn check(&self, isolation: Isolation) -> Verdict {
        self.drained().await;
        Ledger::check(&self.db, &self.kafka, &self.topic_prefix, isolation).await
    }
}
