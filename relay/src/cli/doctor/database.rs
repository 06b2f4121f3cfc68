//! The doctor's checks of PostgreSQL, the extension and the modules.

use std::sync::Arc;

use anyhow::Result;
use outbox_batch::PROTOCOL_VERSION;
use tokio_postgres::Client;
use uuid::Uuid;

use super::Report;
use crate::delivery::{Options, refuse_transaction_pooling};
use crate::modules::trial::{LookupsOnDemand, Trial};

/// What the checks of Kafka need to know.
pub struct Stream {
    pub id: Uuid,
    pub topics: Vec<String>,
    pub max_event_bytes: usize,
}

/// `None` if the extension is out of this user's reach.
pub async fn check(options: &Options, report: &mut Report) -> Result<Option<Stream>> {
    let client = match options.database.connect().await {
        Ok(client) => client,
        Err(error) => {
            report.fail("database", &format!("{error:#}"), "check that psql can connect with the same --database-url");
            return Ok(None);
        }
    };
    if let Err(error) = refuse_transaction_pooling(&options.database).await {
        report.fail("database", &format!("{error:#}"), "give --database-url PostgreSQL's own host and port");
        return Ok(None);
    }
    client.batch_execute("SET statement_timeout = '30s'; SET search_path = pg_catalog, pg_temp").await?;
    for row in client.query(include_str!("server.sql"), &[]).await? {
        let (subject, finding) = (row.get("subject"), row.get("finding"));
        match row.get("remedy") {
            None => report.ok(subject, finding),
            Some(remedy) if row.get("is_fatal") => report.fail(subject, finding, remedy),
            Some(remedy) => report.warn(subject, finding, remedy),
        }
    }
    let roles = "SELECT rolname::text FROM pg_roles, pg_extension
                 WHERE extname = 'outbox' AND rolname IN ('outbox_relay', 'outbox_admin')
                     AND pg_has_role(pg_roles.oid, 'USAGE') ORDER BY 1 DESC LIMIT 1";
    let Some(role) = client.query_opt(roles, &[]).await? else { return Ok(None) };
    let is_relay = role.get::<_, &str>(0) == "outbox_relay";
    if is_relay && !check_protocol(&client, report).await? {
        return Ok(None);
    }
    let stream = check_workers(&client, report).await?;
    check_delivery(&client, report).await?;
    check_modules(&client, is_relay, options, report).await?;
    Ok(Some(stream))
}

async fn check_protocol(client: &Client, report: &mut Report) -> Result<bool> {
    let protocol: i32 = client.query_one("SELECT outbox._protocol()", &[]).await?.get(0);
    let own = format!("this relay, {}, has protocol {PROTOCOL_VERSION}", env!("CARGO_PKG_VERSION"));
    if protocol == PROTOCOL_VERSION {
        report.ok("versions", &format!("{own}, like the extension"));
    } else {
        report.fail("versions", &format!("{own}, and the extension has {protocol}"), "install both from one release");
    }
    Ok(protocol == PROTOCOL_VERSION)
}

async fn check_workers(client: &Client, report: &mut Report) -> Result<Stream> {
    // Reading the status loads the library, which defines its settings.
    let decoding = client.query_one("SELECT reader = 'decoder' IS TRUE FROM outbox.status", &[]).await?;
    let sql = "SELECT *, current_setting('max_worker_processes')::integer AS max_workers,
                   (SELECT setting::bigint FROM pg_settings WHERE name = 'outbox.max_event_bytes') AS max_event_bytes
               FROM outbox._doctor_facts()";
    let facts = client.query_one(sql, &[]).await?;
    let (busy, max): (i32, i32) = (facts.get("busy_workers"), facts.get("max_workers"));
    let finding = format!("{busy} of {max} background workers are in use");
    if busy < max || decoding.get(0) {
        report.ok("workers", &finding);
    } else {
        let remedy = format!("ALTER SYSTEM SET max_worker_processes = {}; then restart PostgreSQL", max + 4);
        report.warn("workers", &format!("{finding}, and the outbox lacks one"), &remedy);
    }
    let max_event_bytes = facts.get::<_, i64>("max_event_bytes").try_into()?;
    Ok(Stream { id: facts.get("stream_id"), topics: facts.get("topics"), max_event_bytes })
}

async fn check_delivery(client: &Client, report: &mut Report) -> Result<()> {
    let sql =
        "SELECT state, coalesce(problem, format('the relay %s delivers', relay)) AS finding, dead_letters, stuck_sagas,
                   current_setting('outbox.workers')::boolean AS workers_are_on
               FROM outbox.status";
    let status = client.query_one(sql, &[]).await?;
    let finding = status.get("finding");
    match status.get("state") {
        "ok" => report.ok("delivery", finding),
        "no_relay" => report.warn("delivery", finding, "run \"outbox relay\" with these options"),
        "paused" => report.warn("delivery", finding, "SELECT outbox.resume();"),
        _ if !status.get::<_, bool>("workers_are_on") => {
            report.fail("delivery", finding, "ALTER SYSTEM SET outbox.workers = on; SELECT pg_reload_conf();");
        }
        _ => report.fail("delivery", finding, "mend this cause and the other findings; delivery resumes by itself"),
    }
    if let count @ 1.. = status.get::<_, i64>("dead_letters") {
        let remedy = "\"outbox dead-letters\" shows why; then retry or discard them";
        report.warn("dead letters", &format!("there are {count}, and each holds up its aggregate"), remedy);
    }
    if let count @ 1.. = status.get::<_, i64>("stuck_sagas") {
        let remedy = "SELECT * FROM outbox.sagas WHERE state = 'stuck' OR error IS NOT NULL; then outbox.retry_saga()";
        report.warn("sagas", &format!("{count} cannot go on without an operator"), remedy);
    }
    Ok(())
}

async fn check_modules(client: &Client, is_relay: bool, options: &Options, report: &mut Report) -> Result<()> {
    let chain = if is_relay { "outbox._chain" } else { "outbox.modules" };
    let sql = format!(
        "SELECT name, version, wasm, config::text FROM {chain} JOIN outbox._module_versions USING (name, version)
         WHERE enabled ORDER BY step"
    );
    let modules = client.query(&sql, &[]).await?;
    if modules.is_empty() {
        report.ok("modules", "none is enabled");
    }
    for module in modules {
        let (name, version): (String, i32) = (module.get("name"), module.get("version"));
        let (lookups, limits) = (LookupsOnDemand::new(&options.database, &options.limits), options.limits.clone());
        let start = move || {
            Trial::start(module.get("name"), module.get("wasm"), module.get("config"), &limits, Arc::new(lookups))
                .map(drop)
        };
        match tokio::task::spawn_blocking(start).await? {
            Ok(()) => report.ok("modules", &format!("{name} version {version} starts")),
            Err(error) => {
                let remedy = format!("enable a version and a config that start, or: outbox module disable {name}");
                report.fail("modules", &format!("{error:#}"), &remedy);
            }
        }
    }
    Ok(())
}
