//! Gives every option its `OUTBOX_*` variable and its key in the config file. A flag wins over a
//! variable, and a variable over the file.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::{Arg, ArgMatches, Command};
use toml::Value;

pub fn parse(command: Command) -> Result<ArgMatches> {
    let command = map_options(command, &|option, name| {
        option.env(format!("OUTBOX_{}", name.to_uppercase().replace('-', "_"))).hide_env_values(true)
    });
    let early = command.clone().ignore_errors(true).try_get_matches().ok();
    let Some(path) = early.as_ref().and_then(|matches| matches.get_one::<PathBuf>("config")) else {
        return Ok(command.get_matches());
    };
    let values = read(path, &option_names(&command)).with_context(|| format!("cannot use {}", path.display()))?;
    let command = map_options(command, &|option, name| match values.get(name) {
        Some(values) => option.required(false).default_values(values).hide_default_value(true),
        None => option,
    });
    Ok(command.get_matches())
}

fn map_options(command: Command, change: &impl Fn(Arg, &str) -> Arg) -> Command {
    let change_option = |option: Arg| match option.get_long().map(str::to_owned) {
        Some(name) => change(option, &name),
        None => option,
    };
    command.mut_args(change_option).mut_subcommands(|subcommand| map_options(subcommand, change))
}

fn option_names(command: &Command) -> BTreeSet<String> {
    let own = command.get_arguments().filter_map(Arg::get_long).map(str::to_owned);
    own.chain(command.get_subcommands().flat_map(option_names)).collect()
}

fn read(path: &Path, known: &BTreeSet<String>) -> Result<BTreeMap<String, Vec<String>>> {
    let text = std::fs::read_to_string(path)?;
    // The error's own display quotes the line, which may hold a password.
    let table: toml::Table = text.parse().map_err(|error: toml::de::Error| {
        let line =
            1 + text.bytes().take(error.span().map_or(0, |span| span.start)).filter(|&byte| byte == b'\n').count();
        anyhow::anyhow!("line {line}: {}", error.message())
    })?;
    let mut options = BTreeMap::new();
    for (key, value) in table {
        let name = key.to_lowercase().replace('_', "-");
        if !known.contains(&name) {
            let nearest = known.iter().min_by_key(|option| strsim::damerau_levenshtein(option, &name));
            bail!("the key {key:?} is not known; did you mean {:?}?", nearest.map_or("", String::as_str));
        }
        let mut values = Vec::new();
        flatten("", value, &mut values);
        if options.insert(name, values).is_some() {
            bail!("the key {key:?} is set twice");
        }
    }
    Ok(options)
}

/// An array gives its items, and a table its `key=value` pairs, where a key may be dotted.
fn flatten(key: &str, value: Value, values: &mut Vec<String>) {
    let text = match value {
        Value::Array(items) => return items.into_iter().for_each(|item| flatten(key, item, values)),
        Value::Table(table) => {
            let path = |name: String| if key.is_empty() { name } else { format!("{key}.{name}") };
            return table.into_iter().for_each(|(name, value)| flatten(&path(name), value, values));
        }
        Value::String(text) => text,
        other => other.to_string(),
    };
    values.push(if key.is_empty() { text } else { format!("{key}={text}") });
}
