//! A connector's or a worker's settings, in each form that Kafka Connect takes.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use java_properties::PropertiesIter;
use serde_json::Value;

use crate::text_file::read_text;

#[derive(Default)]
pub struct Config(BTreeMap<String, String>);

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        let text = read_text(path)?;
        ensure!(!text.trim().is_empty(), "{} is empty", path.display());
        // Almost any text passes for properties, so JSON with a stray first line must not get there.
        let is_json = text.trim_start().starts_with(['{', '['])
            || path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
        let settings = if is_json { from_json(&text) } else { from_properties(&text) };
        settings.map(Self).with_context(|| format!("cannot read {}", path.display()))
    }

    /// As written, with any `${file:…}` in it. Like Connect, it trims, and takes an empty value for none.
    pub fn raw(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|value| value.trim()).filter(|value| !value.is_empty())
    }

    /// With `${file:PATH:KEY}` and `${env:NAME}` looked up. Never call it for a secret.
    pub fn get(&self, name: &str) -> Result<Option<String>> {
        self.raw(name).map(resolve).transpose().with_context(|| format!("cannot resolve {name}"))
    }

    pub fn flag(&self, name: &str) -> Result<Option<bool>> {
        let parse =
            |value: String| value.to_lowercase().parse().map_err(|_| anyhow!("{name} is neither true nor false"));
        self.get(name)?.map(parse).transpose()
    }

    pub fn list(&self, name: &str) -> Result<Vec<String>> {
        let items = self.get(name)?.unwrap_or_default();
        Ok(items.split(',').map(str::trim).filter(|item| !item.is_empty()).map(str::to_owned).collect())
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str).filter(|name| self.raw(name).is_some())
    }
}

fn from_json(text: &str) -> Result<BTreeMap<String, String>> {
    let mut document: Value = serde_json::from_str(text).context("it is not valid JSON")?;
    let settings =
        if document.get("config").is_some_and(Value::is_object) { document["config"].take() } else { document };
    let Value::Object(settings) = settings else { bail!("it holds a list; give one connector's config") };
    let mut texts = BTreeMap::new();
    for (name, value) in settings {
        match value {
            Value::Null => {}
            Value::String(text) => _ = texts.insert(name, text),
            Value::Bool(_) | Value::Number(_) => _ = texts.insert(name, value.to_string()),
            Value::Array(_) | Value::Object(_) => bail!("{name} is an array or an object, which Connect does not take"),
        }
    }
    Ok(texts)
}

fn from_properties(text: &str) -> Result<BTreeMap<String, String>> {
    let mut settings = BTreeMap::new();
    let mut lines = PropertiesIter::new_with_encoding(text.as_bytes(), encoding_rs::UTF_8);
    lines.read_into(|name, value| _ = settings.insert(name, value))?;
    Ok(settings)
}

/// A placeholder with no provider, such as `${routedByValue}`, is not Connect's and stays.
fn resolve(mut rest: &str) -> Result<String> {
    let mut value = String::new();
    while let Some((before, (inner, after))) =
        rest.split_once("${").and_then(|(before, tail)| Some((before, tail.split_once('}')?)))
    {
        value.push_str(before);
        value.push_str(&match inner.split_once(':') {
            None => format!("${{{inner}}}"),
            Some(("env", name)) => std::env::var(name).with_context(|| format!("set the variable {name}"))?,
            Some(("file", place)) => {
                let (path, key) = place.split_once(':').context("${file:…} needs a path and a key")?;
                Config::read(path.as_ref())?.raw(key).with_context(|| format!("{path} has no {key}"))?.to_owned()
            }
            Some((provider, _)) => bail!("only Connect can ask the provider {provider}; write the value in its place"),
        });
        rest = after;
    }
    Ok(value + rest)
}
