//! SQL in few words.

use std::ops::{Deref, DerefMut};

use tokio_postgres::error::DbError;
use tokio_postgres::types::FromSqlOwned;
use tokio_postgres::{Client, Error, NoTls, Row, SimpleQueryMessage};

use crate::eventually;

/// A database's address. Each call makes a new connection, so it outlasts restarts and holds nothing open.
#[derive(Clone, Debug)]
pub struct Database {
    pub url: String,
}

impl Database {
    pub async fn try_connect(&self) -> Result<Session, Error> {
        let (client, connection) = tokio_postgres::connect(&self.url, NoTls).await?;
        tokio::spawn(connection);
        Ok(Session(client))
    }

    pub async fn connect(&self) -> Session {
        expect(self.try_connect().await, &self.url)
    }

    /// See [`Session::run`].
    pub async fn run(&self, sql: &str) {
        self.connect().await.run(sql).await;
    }

    /// See [`Session::one`].
    pub async fn one<T: FromSqlOwned>(&self, sql: &str) -> T {
        self.connect().await.one(sql).await
    }

    /// See [`Session::column`].
    pub async fn column<T: FromSqlOwned>(&self, sql: &str) -> Vec<T> {
        self.connect().await.column(sql).await
    }

    pub async fn rows(&self, sql: &str) -> Vec<Row> {
        self.connect().await.rows(sql).await
    }

    /// See [`Session::text`].
    pub async fn text(&self, sql: &str) -> String {
        self.connect().await.text(sql).await
    }

    /// See [`Session::error`].
    pub async fn error(&self, sql: &str) -> DbError {
        self.connect().await.error(sql).await
    }

    /// Whether a query's first value is true. No row, NULL and a server that is away all count as false.
    pub async fn holds(&self, sql: &str) -> bool {
        let Ok(session) = self.try_connect().await else { return false };
        match session.query(sql, &[]).await {
            Err(error) if is_outage(&error) => false,
            result => expect(result, sql).first().and_then(|row| row.get(0)).unwrap_or(false),
        }
    }

    /// Waits until a query [holds](Self::holds): `db.wait_for("SELECT state = 'ok' FROM outbox.status").await`.
    pub async fn wait_for(&self, sql: &str) {
        eventually(sql, async || self.holds(sql).await).await;
    }
}

/// One connection, and through `Deref` all of its client.
pub struct Session(Client);

impl Session {
    /// Runs statements. Several in one call are one transaction, unless they say otherwise.
    pub async fn run(&self, sql: &str) {
        expect(self.batch_execute(sql).await, sql);
    }

    /// The first value of the only row.
    pub async fn one<T: FromSqlOwned>(&self, sql: &str) -> T {
        expect(self.query_one(sql, &[]).await, sql).get(0)
    }

    /// The first value of each row.
    pub async fn column<T: FromSqlOwned>(&self, sql: &str) -> Vec<T> {
        self.rows(sql).await.iter().map(|row| row.get(0)).collect()
    }

    pub async fn rows(&self, sql: &str) -> Vec<Row> {
        expect(self.query(sql, &[]).await, sql)
    }

    /// The result as `psql -At` prints it: a line a row, `|` between values, nothing for NULL.
    pub async fn text(&self, sql: &str) -> String {
        let line = |message: &SimpleQueryMessage| {
            let SimpleQueryMessage::Row(row) = message else { return None };
            Some((0..row.len()).map(|index| row.get(index).unwrap_or("")).collect::<Vec<_>>().join("|"))
        };
        expect(self.simple_query(sql).await, sql).iter().filter_map(line).collect::<Vec<_>>().join("\n")
    }

    /// The error of statements that must fail.
    pub async fn error(&self, sql: &str) -> DbError {
        let Err(error) = self.batch_execute(sql).await else { panic!("this should have failed: {sql:.500}") };
        error.as_db_error().unwrap_or_else(|| panic!("{sql:.500}\nlost its connection: {error:?}")).clone()
    }
}

impl Deref for Session {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.0
    }
}

impl DerefMut for Session {
    fn deref_mut(&mut self) -> &mut Client {
        &mut self.0
    }
}

fn expect<T>(result: Result<T, Error>, what: &str) -> T {
    result.unwrap_or_else(|error| panic!("{what:.500}\nfailed: {:#}", anyhow::Error::from(error)))
}

/// Whether the server is away, going away, out of resources or not the primary, as opposed to refusing the statement.
pub(crate) fn is_outage(error: &Error) -> bool {
    error.code().is_none_or(|state| ["08", "53", "57", "25006"].iter().any(|class| state.code().starts_with(class)))
}
