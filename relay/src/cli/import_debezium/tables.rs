//! Which tables the connector reads.

use anyhow::Result;

use super::config::Config;
use super::plan::{Plan, literal};

const REMEDY: &str = "name the outbox table with --outbox-table";

/// `predicate` is the name of the router's setting.
pub fn import(given: Option<&str>, connector: &Config, predicate: &str, plan: &mut Plan) -> Result<()> {
    if let Some(table) = given {
        plan.table = literal(table);
        return Ok(());
    }
    if connector.get(predicate)?.is_some() {
        plan.refuse(
            predicate,
            &format!("the connector may also stream other tables, which it must go on with; {REMEDY}"),
        );
    }
    for name in ["table.exclude.list", "table.blacklist", "schema.exclude.list", "schema.blacklist"] {
        if connector.raw(name).is_some() {
            plan.refuse(name, REMEDY);
        }
    }
    let patterns = [connector.list("table.include.list")?, connector.list("table.whitelist")?].concat();
    let is_name =
        |pattern: &str| pattern.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || "._".contains(c));
    match &patterns[..] {
        [] => plan.refuse("table.include.list", &format!("it is not set; {REMEDY}")),
        [pattern] if is_name(pattern) => plan.table = literal(pattern),
        _ => {
            check_schemas(&patterns, connector, plan)?;
            let patterns: Vec<String> = patterns.iter().map(|pattern| literal(pattern)).collect();
            plan.table = "t".into();
            plan.from = Some(format!("outbox.debezium_tables({}) AS t", patterns.join(", ")));
        }
    }
    Ok(())
}

/// Debezium takes only the tables that are also in a listed schema.
fn check_schemas(patterns: &[String], connector: &Config, plan: &mut Plan) -> Result<()> {
    for name in ["schema.include.list", "schema.whitelist"] {
        let schemas = connector.list(name)?;
        let is_within = |pattern: &String| {
            let schema = pattern.split_once('.').filter(|_| !pattern.contains('|'));
            schema.is_some_and(|(schema, _)| schemas.iter().any(|listed| listed == schema.trim_end_matches('\\')))
        };
        if !schemas.is_empty() && !patterns.iter().all(is_within) {
            plan.refuse(name, &format!("it may leave out tables of table.include.list; {REMEDY}"));
        }
    }
    Ok(())
}
