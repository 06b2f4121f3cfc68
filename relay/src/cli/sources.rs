//! Gives every option its `OUTBOX_*` variable and its key in the config file. A flag wins over a
//! variable, and a variable over the file.
//!
//! The relay's options go by their own names, also in the commands that share them. Any other option
//! goes by its command's name as well, so that nothing meant for the relay picks what a command deletes.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::error::{ContextKind, ContextValue};
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command};
use toml::{Table, Value};

use crate::text_file::read_text;

/// By key, such as `database-url` or `dead-letters.retry.all`.
type Options = BTreeMap<String, Arg>;
type Values = BTreeMap<String, Vec<String>>;

pub fn parse(command: Command) -> Result<ArgMatches> {
    let relay = command.find_subcommand("relay").into_iter().flat_map(Command::get_arguments);
    let keys = Keys { shared: relay.cloned().collect() };
    let mut options = Options::new();
    let command = keys.map(command, "", &mut |option, key| {
        options.insert(key.to_owned(), option.clone());
        option.env(variable(key)).hide_env_values(true)
    });
    let early = command.clone().ignore_errors(true).try_get_matches().ok();
    let mut file = Values::new();
    if let Some(path) = early.as_ref().and_then(|matches| matches.get_one::<PathBuf>("config")) {
        read(path, &options, &mut file)?;
    }
    let command = keys.map(command, "", &mut |option, key| match file.get(key) {
        Some(values) => option.required(false).default_values(values).hide_default_value(true),
        None => option,
    });

    let mut arguments: Vec<OsString> = std::env::args_os().collect();
    let end = arguments.iter().position(|argument| argument == "--").unwrap_or(arguments.len());
    // Clap would take all the lines of a variable for one pair.
    let flags_only =
        keys.map(command.clone(), "", &mut |option, _| if takes_pairs(&option) { option.env(None) } else { option });
    if let Ok(matches) = flags_only.try_get_matches_from(&arguments) {
        let inherited = keys.inherited_pairs(&command, "", &matches, &file);
        arguments.splice(end..end, inherited.into_iter().map(OsString::from));
    }
    Ok(matches_or_exit(&command, &arguments))
}

/// A word that clap cannot place may be a URL with its password, or the value of a mistyped `-X`.
fn matches_or_exit(command: &Command, arguments: &[OsString]) -> ArgMatches {
    command.clone().try_get_matches_from(arguments).unwrap_or_else(|mut error| {
        for (kind, hides_words) in [(ContextKind::InvalidArg, true), (ContextKind::InvalidSubcommand, false)] {
            if let Some(ContextValue::String(word)) = error.get(kind)
                && !word.starts_with(['-', '<', '['])
                && (hides_words || word.contains([':', '=']))
                && let Some(place) = arguments.iter().rposition(|argument| argument == word.as_str())
            {
                error.insert(kind, ContextValue::String(format!("<word {place}>")));
            }
        }
        error.exit()
    })
}

fn variable(key: &str) -> String {
    format!("OUTBOX_{}", key.to_uppercase().replace(['-', '.'], "_"))
}

fn is_repeatable(option: &Arg) -> bool {
    matches!(option.get_action(), ArgAction::Append)
}

fn takes_pairs(option: &Arg) -> bool {
    is_repeatable(option) && option.get_value_names().is_some_and(|names| names.iter().any(|name| name.contains('=')))
}

struct Keys {
    shared: Vec<Arg>,
}

impl Keys {
    fn of(&self, option: &Arg, scope: &str) -> Option<String> {
        let name = option.get_long()?;
        let is_same = |shared: &Arg| shared.get_long() == Some(name) && shared.get_help() == option.get_help();
        Some(if self.shared.iter().any(is_same) { name.to_owned() } else { format!("{scope}{name}") })
    }

    fn map(&self, command: Command, scope: &str, change: &mut impl FnMut(Arg, &str) -> Arg) -> Command {
        let command = command.mut_args(|option| match self.of(&option, scope) {
            Some(key) => change(option, &key),
            None => option,
        });
        command.mut_subcommands(|subcommand| {
            let scope = format!("{scope}{}.", subcommand.get_name());
            self.map(subcommand, &scope, change)
        })
    }

    /// Flags for the `NAME=VALUE` pairs of the variable and the file that nothing overrides. Left to clap, one `-X`
    /// would replace all of the file's, and `security.protocol` with them.
    fn inherited_pairs(&self, command: &Command, scope: &str, matches: &ArgMatches, file: &Values) -> Vec<String> {
        if let Some((name, matches)) = matches.subcommand() {
            let subcommand = command.find_subcommand(name).expect("clap has matched it");
            return self.inherited_pairs(subcommand, &format!("{scope}{name}."), matches, file);
        }
        let name_of = |pair: &str| pair.split('=').next().unwrap_or_default().trim().to_owned();
        let mut flags = Vec::new();
        for option in command.get_arguments().filter(|option| takes_pairs(option)) {
            let (Some(key), Some(long)) = (self.of(option, scope), option.get_long()) else { continue };
            let id = option.get_id().as_str();
            let given = matches.get_raw(id).filter(|_| matches.value_source(id) == Some(ValueSource::CommandLine));
            let mut taken: BTreeSet<_> =
                given.into_iter().flatten().map(|pair| name_of(&pair.to_string_lossy())).collect();
            let lines = std::env::var(variable(&key)).unwrap_or_default();
            let pairs = lines.lines().chain(file.get(&key).into_iter().flatten().map(String::as_str));
            let pairs = pairs.flat_map(|line| line.split(|character| Some(character) == option.get_value_delimiter()));
            let inherited = pairs.filter(|pair| !pair.trim().is_empty() && taken.insert(name_of(pair)));
            flags.extend(inherited.map(|pair| format!("--{long}={pair}")));
        }
        flags
    }
}

fn read(path: &Path, options: &Options, file: &mut Values) -> Result<()> {
    let text = read_text(path)?;
    // The error's own display quotes the line, which may hold a password.
    let table = text.parse().map_err(|error: toml::de::Error| {
        let before = text.bytes().take(error.span().map_or(0, |span| span.start));
        anyhow!("line {}: {}", 1 + before.filter(|&byte| byte == b'\n').count(), error.message())
    });
    table.and_then(|table| collect(table, "", options, file)).with_context(|| format!("cannot use {}", path.display()))
}

fn collect(table: Table, scope: &str, options: &Options, file: &mut Values) -> Result<()> {
    for (name, value) in table {
        let key = format!("{scope}{}", name.to_lowercase().replace('_', "-"));
        let inner_scope = format!("{key}.");
        match (options.get(&key), value) {
            _ if key == "config" => bail!("a config file cannot name another"),
            (Some(option), value) => {
                let mut values = Vec::new();
                ensure!(!value.is_table() || takes_pairs(option), "the key {key:?} takes no table");
                flatten("", value, &mut values);
                let is_list =
                    is_repeatable(option) || option.get_num_args().is_some_and(|count| count.max_values() > 1);
                ensure!(values.len() <= 1 || is_list, "the key {key:?} takes one value");
                ensure!(
                    values.is_empty() || file.insert(key.clone(), values).is_none(),
                    "the key {key:?} is set twice"
                );
            }
            (None, Value::Table(table)) if options.keys().any(|known| known.starts_with(&inner_scope)) => {
                collect(table, &inner_scope, options, file)?;
            }
            (None, _) => bail!("the key {key:?} is not known; did you mean {:?}?", nearest(&key, options)),
        }
    }
    Ok(())
}

/// The right name in the wrong place is nearer than any other.
fn nearest<'a>(key: &str, options: &'a Options) -> &'a str {
    let last_part = |key: &str| key.rsplit('.').next().unwrap_or_default().to_owned();
    let likeness = |known: &str| strsim::jaro_winkler(known, key) + f64::from(last_part(known) == last_part(key));
    options.keys().map(String::as_str).max_by(|a, b| likeness(a).total_cmp(&likeness(b))).unwrap_or_default()
}

/// An array gives its items, and a table its `key=value` pairs, where a key may be dotted.
fn flatten(key: &str, value: Value, values: &mut Vec<String>) {
    let text = match value {
        Value::Array(items) if key.is_empty() => return items.into_iter().for_each(|item| flatten("", item, values)),
        Value::Array(items) => {
            let mut parts = Vec::new();
            items.into_iter().for_each(|item| flatten("", item, &mut parts));
            parts.join(",")
        }
        Value::Table(table) => {
            let path = |name: String| if key.is_empty() { name } else { format!("{key}.{name}") };
            return table.into_iter().for_each(|(name, value)| flatten(&path(name), value, values));
        }
        Value::String(text) => text,
        other => other.to_string(),
    };
    values.push(if key.is_empty() { text } else { format!("{key}={text}") });
}
