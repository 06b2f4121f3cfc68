//! Where the relay connects to. No secret is read or printed.

use super::config::Config;
use super::plan::Plan;

const KEYWORDS: [(&str, &str); 8] = [
    ("database.hostname", "host"),
    ("database.port", "port"),
    ("database.dbname", "dbname"),
    ("database.user", "user"),
    ("database.sslmode", "sslmode"),
    ("database.sslrootcert", "sslrootcert"),
    ("database.sslcert", "sslcert"),
    ("database.sslkey", "sslkey"),
];

pub fn import(connector: &Config, worker: &Config, plan: &mut Plan) {
    // A file that only Connect's hosts have changes no record, so it is no reason to refuse.
    let mut value = |config: &Config, name: &str| {
        config.get(name).unwrap_or_else(|error| {
            plan.notes.push(format!("{error:#}; add it to the relay's config"));
            None
        })
    };
    let pairs =
        KEYWORDS.iter().filter_map(|(name, keyword)| Some(format!("{keyword}={}", quoted(&value(connector, name)?))));
    let url = pairs.collect::<Vec<_>>().join(" ");
    let brokers =
        value(connector, "producer.override.bootstrap.servers").or_else(|| value(worker, "bootstrap.servers"));

    plan.set("database-url", url);
    match brokers {
        Some(brokers) => plan.set("brokers", brokers.split(',').map(str::trim).collect::<Vec<_>>()),
        None => plan.notes.push("the brokers are in the worker's config; pass --brokers to the relay".into()),
    }
    if let Some(password) = connector.raw("database.password") {
        let is_reference = password.starts_with("${") && password.find('}') == Some(password.len() - 1);
        let place = if is_reference { format!(", which is in {password},") } else { String::new() };
        plan.notes.push(format!("database.password{place} is left out; give it to the relay as PGPASSWORD"));
    }
    plan.notes.push("the relay's database user needs the role outbox_relay".into());
    for name in connector.names().chain(worker.names()) {
        if name.ends_with("security.protocol") {
            plan.notes.push(format!("{name} and its credentials are left out; give them to the relay with -X"));
        } else if name.starts_with("topic.creation.") && name != "topic.creation.enable" {
            plan.notes.push(format!("{name} is left out; it matters only for topics that do not exist yet"));
        }
    }
}

fn quoted(value: &str) -> String {
    if value.contains(|character: char| character.is_whitespace() || "'\\".contains(character)) {
        format!("'{}'", value.replace('\\', "\\\\").replace('\'', "\\'"))
    } else {
        value.to_owned()
    }
}
