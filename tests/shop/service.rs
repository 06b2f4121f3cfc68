//! The consumer that every service runs: claim, handle and commit, and only then move on in Kafka.

use anyhow::Result;
use rdkafka::consumer::{Consumer, StreamConsumer};
use rdkafka::message::{BorrowedMessage, Header, Headers, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord};
use rdkafka::util::Timeout;
use rdkafka::{ClientConfig, Message};
use tokio_postgres::{Client, NoTls};

pub const DEAD_LETTERS: &str = "shop.dead-letters";
pub const DUPLICATE: &str = "skipped a duplicate";

struct Event<'a> {
    id: &'a str,
    event_type: &'a str,
    payload: &'a str,
}

enum Outcome {
    Handled,
    Duplicate,
    Unreadable(String),
}

/// Ends at the first outage. Whoever starts it again loses nothing.
pub async fn serve(name: &str, database_url: &str, brokers: &str, topics: &[&str]) -> Result<()> {
    let (mut database, connection) = tokio_postgres::connect(database_url, NoTls).await?;
    tokio::spawn(connection);
    let producer: FutureProducer = ClientConfig::new().set("bootstrap.servers", brokers).create()?;
    let consumer: StreamConsumer = ClientConfig::new()
        .set("bootstrap.servers", brokers)
        .set("group.id", name)
        // A successor takes over at once, and need not wait for its predecessor's session to time out.
        .set("group.instance.id", name)
        .set("isolation.level", "read_committed")
        .set("auto.offset.reset", "earliest")
        .set("enable.auto.offset.store", "false")
        .set("auto.commit.interval.ms", "1000")
        .create()?;
    consumer.subscribe(topics)?;

    loop {
        let message = consumer.recv().await?;
        match consume(&mut database, name, &message).await? {
            Outcome::Handled => {}
            Outcome::Duplicate => println!("{DUPLICATE}"),
            Outcome::Unreadable(reason) => send_dead_letter(&producer, &message, &reason).await?,
        }
        consumer.store_offset_from_message(&message)?;
    }
}

async fn consume(database: &mut Client, name: &str, message: &BorrowedMessage<'_>) -> Result<Outcome> {
    let event = match read(message) {
        Ok(event) => event,
        Err(reason) => return Ok(Outcome::Unreadable(reason)),
    };
    match handle_once(database, name, &event).await {
        Ok(outcome) => Ok(outcome),
        // Bad data, an unknown event type, a missing field, or an unknown saga. The rollback has freed the claim.
        Err(error) => match error.as_db_error() {
            Some(error) if ["22", "20", "23", "P0", "54"].contains(&&error.code().code()[..2]) => {
                Ok(Outcome::Unreadable(error.message().to_owned()))
            }
            _ => Err(error.into()),
        },
    }
}

async fn handle_once(database: &mut Client, name: &str, event: &Event<'_>) -> Result<Outcome, tokio_postgres::Error> {
    let transaction = database.transaction().await?;
    if !transaction.query_one("SELECT outbox.claim($1, $2::text)", &[&name, &event.id]).await?.get::<_, bool>(0) {
        return Ok(Outcome::Duplicate);
    }
    transaction
        .execute("CALL handle($1, $2, $3::text::jsonb)", &[&event.id, &event.event_type, &event.payload])
        .await?;
    transaction.commit().await?;
    Ok(Outcome::Handled)
}

fn read<'a>(message: &'a BorrowedMessage) -> Result<Event<'a>, String> {
    let text = |what: &str, bytes: Option<&'a [u8]>| {
        bytes.and_then(|bytes| str::from_utf8(bytes).ok()).ok_or(format!("{what} is missing or is not text"))
    };
    let header = |name: &str| {
        let mut headers = message.headers().into_iter().flat_map(Headers::iter);
        text(name, headers.find(|header| header.key == name).and_then(|header| header.value))
    };
    match header("schemaVersion")? {
        "1" => Ok(Event {
            id: header("id")?,
            event_type: header("eventType")?,
            payload: text("the value", message.payload())?,
        }),
        unknown => Err(format!("the schema version {unknown:.20} is unknown")),
    }
}

/// The record as it came, so that it can be sent to its topic again once a newer service can read it.
async fn send_dead_letter(producer: &FutureProducer, message: &BorrowedMessage<'_>, reason: &str) -> Result<()> {
    let headers = message.headers().map_or_else(OwnedHeaders::new, |headers| headers.detach());
    let headers = headers
        .insert(Header { key: "error", value: Some(reason) })
        .insert(Header { key: "originalTopic", value: Some(message.topic()) });
    let record = FutureRecord::to(DEAD_LETTERS).headers(headers);
    let record = FutureRecord { key: message.key(), payload: message.payload(), ..record };
    producer.send(record, Timeout::Never).await.map_err(|(error, _)| error)?;
    Ok(())
}
