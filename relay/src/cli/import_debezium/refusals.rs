//! Settings outside the router that change records in ways that the relay does not.

use super::config::Config;
use super::plan::Plan;

/// Each with the values that change nothing.
const FIXED: [(&str, &[&str]); 5] = [
    ("connector.class", &["io.debezium.connector.postgresql.PostgresConnector", "PostgresConnector", "Postgres"]),
    ("binary.handling.mode", &["bytes"]),
    ("time.precision.mode", &["adaptive", "adaptive_time_microseconds"]),
    ("field.name.adjustment.mode", &["none"]),
    ("producer.override.partitioner.ignore.keys", &["false"]),
];

const PREFIXES: [(&str, &str); 9] = [
    ("column.mask.", "adopt() would publish what it hides; mask the column in an expression instead"),
    ("column.truncate.", "adopt() would publish what it cuts off; shorten the column in an expression instead"),
    ("converters", "a custom converter is Java code"),
    ("post.processors", "a post processor is Java code"),
    ("producer.override.partitioner.class", "the relay partitions as Java's default producer does"),
    ("producer.partitioner.class", "the relay partitions as Java's default producer does"),
    ("producer.partitioner.ignore.keys", "the relay partitions by key"),
    ("producer.override.interceptor.", "an interceptor is Java code"),
    ("producer.interceptor.", "an interceptor is Java code"),
];

pub fn check(connector: &Config, worker: &Config, plan: &mut Plan) {
    for (name, harmless) in FIXED {
        if connector.raw(name).is_some_and(|value| !harmless.iter().any(|other| other.eq_ignore_ascii_case(value))) {
            plan.refuse(name, &format!("only {} is reproduced", harmless[0]));
        }
    }
    for name in connector.names().chain(worker.names()) {
        if let Some((_, reason)) = PREFIXES.iter().find(|(prefix, _)| name.starts_with(prefix)) {
            plan.refuse(name, reason);
        }
    }
    if connector.raw("skipped.operations").is_some_and(|skipped| skipped.split(',').any(|name| name.trim() == "c")) {
        plan.refuse("skipped.operations", "it skips inserts, which are what adopt() takes");
    }
    let header_converter = connector.raw("header.converter").or(worker.raw("header.converter"));
    if header_converter
        .is_some_and(|class| !class.ends_with("SimpleHeaderConverter") && !class.ends_with("StringConverter"))
    {
        plan.refuse("header.converter", "the relay writes headers as plain text");
    }
}
