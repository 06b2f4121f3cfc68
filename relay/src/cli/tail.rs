//! `outbox tail`: follows what is committed, from the table, so it needs neither Kafka nor a relay.

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use outbox_batch::{Payload, Replay};
use serde_json::json;
use tokio_postgres::{Client, Row};

use super::selection::Filter;
use crate::database::Database;
use crate::event_row::{EVENT_COLUMNS, event_of};
use crate::terminal::printable;

const POLL: Duration = Duration::from_millis(200);
const MAX_PAYLOAD_CHARS: usize = 500;

#[derive(clap::Args)]
pub struct Command {
    #[command(flatten)]
    database: Database,
    #[command(flatten)]
    filter: Filter,
    /// Begin with this many earlier transactions
    #[arg(long, value_name = "N", default_value_t = 10)]
    last: u32,
    /// One line of JSON for each event, with its headers and all of its payload
    #[arg(long)]
    json: bool,
}

impl Command {
    pub async fn run(self) -> Result<()> {
        let client = self.database.connect().await?;
        let start = client.query_one("SELECT outbox._stamps_but_last($1)::text", &[&i64::from(self.last)]).await;
        let mut seen: String = start.context("cannot follow events, which takes the role outbox_admin")?.get(0);
        let next = "SELECT next::text, (seen + next)::text
                    FROM CAST($1::text AS int8multirange) AS seen, outbox._next_stamps(seen) AS next";
        let next = client.prepare(next).await?;
        loop {
            let row = client.query_one(&next, &[&seen]).await?;
            match row.get(0) {
                Some(stamps) => {
                    self.print(&client, stamps).await?;
                    seen = row.get(1);
                }
                None => tokio::time::sleep(POLL).await,
            }
        }
    }

    /// The cursor outlives its transaction, so a pager that stops reading holds no lock.
    async fn print(&self, client: &Client, stamps: &str) -> Result<()> {
        let sql = format!(
            "DECLARE events CURSOR WITH HOLD FOR SELECT {EVENT_COLUMNS} FROM outbox._events_of($1::text::int8multirange)
             WHERE (aggregate_type, aggregate_id, event_type)
                 = (coalesce($2, aggregate_type), coalesce($3, aggregate_id), coalesce($4, event_type))"
        );
        let Filter { aggregate_type, aggregate_id, event_type } = &self.filter;
        client.execute(&sql, &[&stamps, aggregate_type, aggregate_id, event_type]).await?;
        while let rows @ [_, ..] = &*client.query("FETCH 100 FROM events", &[]).await? {
            for row in rows {
                writeln!(std::io::stdout(), "{}", if self.json { as_json(row) } else { as_line(row) })?;
            }
        }
        Ok(client.batch_execute("CLOSE events").await?)
    }
}

fn as_line(row: &Row) -> String {
    let event = event_of(row);
    let payload = match event.payload {
        Payload::Json(json) => {
            let mut json = on_one_line(&String::from_utf8_lossy(json));
            if let Some((end, _)) = json.char_indices().nth(MAX_PAYLOAD_CHARS) {
                json.replace_range(end.., "…");
            }
            json
        }
        Payload::Bytes(bytes) => format!("({} bytes)", bytes.len()),
        Payload::Tombstone => "(tombstone)".into(),
    };
    let time = humantime::format_rfc3339_millis(row.get("created_at"));
    let replay = if event.headers.and_then(Replay::of).is_some() { " (replay)" } else { "" };
    let (aggregate_type, aggregate_id) = (event.aggregate_type, event.aggregate_id);
    printable(&format!(
        "{time}  {aggregate_type} {aggregate_id}  {}{replay}  {}  {payload}",
        event.event_type, event.id
    ))
}

/// In the form that `outbox module test` reads. JSON is copied and not parsed, so its numbers keep their digits.
fn as_json(row: &Row) -> String {
    let event = event_of(row);
    let fields = json!({
        "id": event.id,
        "aggregate_type": event.aggregate_type,
        "aggregate_id": event.aggregate_id,
        "event_type": event.event_type,
        "created_at": humantime::format_rfc3339_micros(row.get("created_at")).to_string(),
        "schema_version": event.schema_version,
    });
    let payload = match event.payload {
        Payload::Json(json) => format!(r#""payload":{}"#, String::from_utf8_lossy(json)),
        Payload::Bytes(bytes) => format!(r#""payload_base64":"{}""#, BASE64_STANDARD.encode(bytes)),
        Payload::Tombstone => r#""payload":null"#.into(),
    };
    let headers = event.headers.unwrap_or("null");
    on_one_line(&format!(r#"{},"headers":{headers},{payload}}}"#, fields.to_string().trim_end_matches('}')))
}

/// In JSON these characters can only stand between tokens.
fn on_one_line(json: &str) -> String {
    json.replace(['\n', '\r', '\t'], " ")
}
