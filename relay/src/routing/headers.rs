//! Adds, renames and leaves out headers.

use std::str::FromStr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, bail, ensure};
use outbox_batch::{BUILT_IN_HEADERS, Event};

use super::template::Template;
use crate::record::{Record, RecordHeader};

/// A default broker refuses a timestamp that is an hour ahead, and fails the record's neighbours with it.
const MAX_LEAD: Duration = Duration::from_secs(55 * 60);

#[derive(Clone, Debug, clap::Args)]
pub struct HeaderRules {
    /// Adds aggregateId, aggregateType, or a header made from a template; may be repeated
    #[arg(long, value_name = "NAME[=TEMPLATE]", value_delimiter = ',')]
    add_header: Vec<Addition>,
    /// Sends a header under another name; may be repeated
    #[arg(long, value_name = "OLD=NEW", value_delimiter = ',')]
    rename_header: Vec<Renaming>,
    /// Leaves a header out; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = name)]
    omit_header: Vec<String>,
    /// Moves this header, in milliseconds since 1970, into the record's timestamp
    #[arg(long, value_name = "NAME", value_parser = name)]
    pub timestamp_header: Option<String>,
}

impl HeaderRules {
    pub fn check(&self) -> Result<()> {
        let old_names = self.rename_header.iter().map(|renaming| &renaming.old);
        let taken: Vec<&str> =
            old_names.chain(&self.omit_header).chain(&self.timestamp_header).map(String::as_str).collect();
        if let Some(name) = repeated(&taken) {
            bail!("the header {name} is renamed or left out twice");
        }
        for name in taken.iter().filter(|name| !BUILT_IN_HEADERS.contains(name)) {
            if let Some(meant) = BUILT_IN_HEADERS.iter().find(|built_in| built_in.eq_ignore_ascii_case(name)) {
                bail!("there is no built-in header {name}; did you mean {meant}?");
            }
        }
        let mut sent = BUILT_IN_HEADERS.to_vec();
        sent.extend(self.add_header.iter().map(|addition| addition.name.as_str()));
        sent.retain(|name| !taken.contains(name));
        sent.extend(self.rename_header.iter().map(|renaming| renaming.new.as_str()));
        repeated(&sent).map_or(Ok(()), |name| bail!("two headers would have the name {name}"))
    }

    /// An event's own header of the same name wins.
    pub fn add<'a>(&self, event: &Event<'a>, headers: &mut Vec<RecordHeader<'a>>) -> Result<()> {
        for Addition { name, value } in &self.add_header {
            if !headers.iter().any(|(present, _)| present == name) {
                headers.push((name.clone().into(), Some(value.bytes(event)?)));
            }
        }
        Ok(())
    }

    pub fn finish(&self, record: &mut Record) -> Result<()> {
        if let Some(wanted) = &self.timestamp_header
            && let Some((_, Some(value))) = record.headers.extract_if(.., |(name, _)| name == wanted).last()
        {
            let timestamp =
                timestamp(&value).with_context(|| format!("the header {wanted} cannot be the timestamp"))?;
            record.timestamp = Some(timestamp);
        }
        if !self.omit_header.is_empty() {
            record.headers.retain(|(name, _)| !self.omit_header.iter().any(|omitted| omitted == name));
        }
        if !self.rename_header.is_empty() {
            for (name, _) in &mut record.headers {
                match self.rename_header.iter().find(|renaming| renaming.old == *name) {
                    Some(renaming) => *name = renaming.new.clone().into(),
                    None => ensure!(
                        self.rename_header.iter().all(|renaming| renaming.new != *name),
                        "the record has its own header {name}, which --rename-header gives to another"
                    ),
                }
            }
        }
        Ok(())
    }
}

fn timestamp(value: &[u8]) -> Result<i64> {
    let milliseconds = str::from_utf8(value).ok().and_then(|text| text.parse::<u64>().ok());
    let milliseconds = milliseconds.context("it is not a number of milliseconds since 1970")?;
    let latest = SystemTime::now().duration_since(UNIX_EPOCH)? + MAX_LEAD;
    ensure!(Duration::from_millis(milliseconds) <= latest, "it is about an hour or more in the future");
    Ok(milliseconds.cast_signed())
}

fn repeated<'a>(names: &[&'a str]) -> Option<&'a str> {
    names.iter().enumerate().find_map(|(index, name)| names[..index].contains(name).then_some(*name))
}

fn name(text: &str) -> Result<String> {
    ensure!(!text.trim().is_empty() && !text.contains('\0'), "a header's name is empty or holds a NUL character");
    Ok(text.trim().to_owned())
}

#[derive(Clone, Debug)]
struct Addition {
    name: String,
    value: Template,
}

impl FromStr for Addition {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (header, template) = match text.trim() {
            header @ "aggregateId" => (header, "{aggregate_id}"),
            header @ "aggregateType" => (header, "{aggregate_type}"),
            _ => text.split_once('=').context("write aggregateId, aggregateType or NAME=TEMPLATE")?,
        };
        ensure!(!BUILT_IN_HEADERS.contains(&header.trim()), "{header} is a built-in header");
        Ok(Self { name: name(header)?, value: template.parse()? })
    }
}

#[derive(Clone, Debug)]
struct Renaming {
    old: String,
    new: String,
}

impl FromStr for Renaming {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (old, new) = text.split_once('=').context("write OLD=NEW, such as id=eventId")?;
        Ok(Self { old: name(old)?, new: name(new)? })
    }
}
