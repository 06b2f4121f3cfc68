//! The settings of Debezium's EventRouter.

use anyhow::{Context, Result, bail, ensure};
use outbox_batch::{BUILT_IN_HEADERS, is_topic_char};
use serde_json::{Map, Value};

use super::config::Config;
use super::converter::Converter;
use super::plan::{Plan, literal};
use super::{Command, tables};

const CLASSES: [&str; 2] = ["io.debezium.transforms.outbox.EventRouter", "EventRouter"];

const READ: [&str; 14] = [
    "type",
    "predicate",
    "negate",
    "table.field.event.id",
    "table.field.event.key",
    "table.field.event.type",
    "table.field.event.payload",
    "table.field.event.timestamp",
    "table.fields.additional.placement",
    "table.expand.json.payload",
    "route.by.field",
    "route.topic.regex",
    "route.topic.replacement",
    "route.tombstone.on.empty.payload",
];

/// They concern updates, missing columns, the losses of expansion, or schemas that are refused anyway.
const WITHOUT_EFFECT: [&str; 8] = [
    "table.op.invalid.behavior",
    "debezium.op.invalid.behavior",
    "table.field.additional.missing",
    "table.fields.additional.error.on.missing",
    "table.json.payload.null.behavior",
    "table.json.payload.empty.array.behavior",
    "table.field.event.schema.version",
    "table.field.schema.version",
];

/// Each with the name that replaced it.
const OBSOLETE: [(&str, &str); 4] = [
    ("table.field.event.payload.id", "table.field.event.key"),
    ("table.field.payload.id", "table.field.event.key"),
    ("table.field.payload", "table.field.event.payload"),
    ("debezium.expand.json.payload", "table.expand.json.payload"),
];

const TIMESTAMP_HEADER: &str = "record.timestamp";

struct Router<'a> {
    connector: &'a Config,
    prefix: String,
    plan: &'a mut Plan,
    /// Each header's name and the SQL that gives its expression.
    headers: Vec<(String, String)>,
    envelope: Map<String, Value>,
}

pub fn import(command: &Command, connector: &Config, worker: &Config, plan: &mut Plan) -> Result<()> {
    let prefix = find_router(connector, plan)?;
    let key = Converter::find("key", connector, command.key_converter, worker, plan)?;
    let value = Converter::find("value", connector, command.value_converter, worker, plan)?;
    let mut router = Router { connector, prefix, plan, headers: Vec::new(), envelope: Map::new() };
    router.unknown_settings();
    tables::import(command.outbox_table.as_deref(), connector, &router.name("predicate"), router.plan)?;
    router.topic()?;

    let id = router.get("table.field.event.id")?.unwrap_or("id".into());
    let route_by = router.get("route.by.field")?.unwrap_or("aggregatetype".into());
    router.plan.arguments.extend([("id", literal(&id)), ("aggregate_type", literal(&route_by))]);
    router.key(key.unwrap_or(Converter::String), &command.key_schema)?;
    router.placements(&id)?;
    router.timestamp()?;
    router.value(value.unwrap_or(Converter::Json))?;
    if !router.headers.is_empty() {
        let pairs: Vec<_> =
            router.headers.iter().map(|(name, sql)| format!("\n        {}, {sql}", literal(name))).collect();
        router.plan.arguments.push(("headers", format!("jsonb_build_object({})", pairs.join(","))));
    }
    plan.notes.push("records lose the __debezium.context headers, and gain eventType and createdAt".into());
    Ok(())
}

/// Returns the prefix of the router's settings.
fn find_router(connector: &Config, plan: &mut Plan) -> Result<String> {
    let mut found = None;
    for name in connector.list("transforms")? {
        ensure!(!name.contains(['"', '\'']), "transforms holds quotes, which Connect takes as part of a value");
        let class = connector.get(&format!("transforms.{name}.type"))?.unwrap_or_default();
        if found.is_none() && CLASSES.contains(&class.as_str()) {
            found = Some(format!("transforms.{name}."));
        } else {
            plan.refuse(&format!("transforms.{name}"), &format!("{class} is not reproduced; a module can do its work"));
        }
    }
    found.with_context(|| format!("transforms lists no {}, so this is not an outbox connector", CLASSES[0]))
}

impl Router<'_> {
    /// The name under which the config has a setting. Debezium 2, which requires topic.prefix, ignores obsolete ones.
    fn name(&self, setting: &str) -> String {
        let is_old = self.connector.raw("topic.prefix").is_none();
        let obsolete = OBSOLETE.iter().filter(|(_, new)| is_old && *new == setting).map(|(old, _)| *old);
        let mut names = [setting].into_iter().chain(obsolete).map(|name| format!("{}{name}", self.prefix));
        names.find(|name| self.connector.raw(name).is_some()).unwrap_or(format!("{}{setting}", self.prefix))
    }

    fn get(&self, setting: &str) -> Result<Option<String>> {
        self.connector.get(&self.name(setting))
    }

    fn flag(&self, setting: &str) -> Result<bool> {
        Ok(self.connector.flag(&self.name(setting))?.unwrap_or(false))
    }

    fn refuse(&mut self, setting: &str, reason: &str) {
        self.plan.refuse(&self.name(setting), reason);
    }

    fn unknown_settings(&mut self) {
        for name in self.connector.names() {
            let Some(setting) = name.strip_prefix(&self.prefix) else { continue };
            if let Some((_, new)) = OBSOLETE.iter().find(|(old, _)| *old == setting) {
                let fate =
                    if self.name(new) == name { "is read as" } else { "is ignored, as by Debezium, in favour of" };
                self.plan.notes.push(format!("{name} is obsolete, and {fate} {new}"));
            } else if setting.starts_with("tracing.") {
                self.plan
                    .notes
                    .push(format!("{name} is left out: the relay starts no spans, but passes traceparent on"));
            } else if !READ.contains(&setting) && !WITHOUT_EFFECT.contains(&setting) {
                self.plan.refuse(name, "it is not a known setting of the router; remove it if Debezium ignores it");
            }
        }
    }

    fn topic(&mut self) -> Result<()> {
        let regex = self.get("route.topic.regex")?.unwrap_or("(?<routedByValue>.*)".into());
        let whole = regex.trim_start_matches('^').trim_end_matches('$');
        let group = whole.strip_prefix('(').and_then(|group| group.strip_suffix(".*)").or(group.strip_suffix(".+)")));
        let group_name = group.and_then(|group| group.strip_prefix("?<")?.strip_suffix('>'));
        if group != Some("") && !group_name.is_some_and(|name| name.chars().all(char::is_alphanumeric)) {
            self.refuse(
                "route.topic.regex",
                "only a group around the whole value is reproduced; use --topic-for instead",
            );
            return Ok(());
        }
        let mut topic = self.get("route.topic.replacement")?.unwrap_or("outbox.event.${routedByValue}".into());
        for reference in [&format!("${{{}}}", group_name.unwrap_or("0")), "$1", "$0"] {
            topic = topic.replace(reference, "{aggregate_type}");
        }
        if !topic.replace("{aggregate_type}", "").chars().all(is_topic_char) {
            self.refuse("route.topic.replacement", "it holds more than a topic's characters and the routed value");
        }
        self.plan.set("topic", topic);
        Ok(())
    }

    fn key(&mut self, converter: Converter, schema: &str) -> Result<()> {
        let column = literal(&self.get("table.field.event.key")?.unwrap_or("aggregateid".into()));
        let parsed: Value = serde_json::from_str(schema).context("--key-schema is not JSON")?;
        let json = match parsed["type"].as_str() {
            Some("string" | "bytes") => "{aggregate_id:json}",
            Some(_) => "{aggregate_id}",
            None => bail!("--key-schema has no \"type\""),
        };
        let mut arguments = format!("{}, {column}, '{}'", self.plan.table, converter.name());
        match converter {
            Converter::String => {}
            Converter::Binary => self.plan.set("key", "{aggregate_id:unhex}"),
            Converter::Json => self.plan.set("key", json),
            Converter::JsonWithSchemas => self.plan.set("key", format!(r#"{{"schema":{parsed},"payload":{json}}}"#)),
        }
        if matches!(converter, Converter::Json | Converter::JsonWithSchemas) {
            arguments += &format!(", {}", literal(&parsed.to_string()));
        }
        self.plan.arguments.push(("aggregate_id", format!("outbox.debezium_key({arguments})")));
        Ok(())
    }

    fn placements(&mut self, id: &str) -> Result<()> {
        const SETTING: &str = "table.fields.additional.placement";
        if self.connector.flag(&self.name("table.fields.additional.error.on.missing"))? == Some(false) {
            let filters = ["column.exclude.list", "column.include.list", "column.blacklist", "column.whitelist"];
            for name in filters.into_iter().filter(|name| self.connector.raw(name).is_some()) {
                self.plan.refuse(name, &format!("adopt() would publish what it hides; take that out of {SETTING}"));
            }
        }
        let mut event_type = self.get("table.field.event.type")?;
        for entry in self.connector.list(&self.name(SETTING))? {
            let parts: Vec<&str> = entry.split(':').map(str::trim).collect();
            let (column, place, alias) = match parts[..] {
                [column, place] => (column, place.to_lowercase(), column),
                [column, place, alias] => (column, place.to_lowercase(), alias),
                _ => bail!("{}: {entry} is not column:placement or column:placement:alias", self.name(SETTING)),
            };
            if alias == "eventType" {
                event_type = Some(column.to_owned());
            }
            match (place.as_str(), alias) {
                ("envelope", _) => _ = self.envelope.insert(alias.to_owned(), column.into()),
                ("header", "eventType") => {}
                ("header", "id") if column == id => {}
                ("header", "id" | "replay") => self.refuse(SETTING, &format!("{entry}: the relay sets {alias} itself")),
                ("header", _) => self.header(column, alias),
                _ => self.refuse(
                    SETTING,
                    &format!("{entry}: only header and envelope are reproduced; a module can do more"),
                ),
            }
        }
        self.plan.arguments.extend(event_type.map(|column| ("event_type", literal(&column))));
        Ok(())
    }

    /// An event may not bring a built-in header, so such a one travels under another name.
    fn header(&mut self, column: &str, alias: &str) {
        let mut name = alias.to_owned();
        if BUILT_IN_HEADERS.contains(&alias) {
            name = format!("column.{alias}");
            self.plan.push("omit-header", alias);
            self.plan.push("rename-header", &format!("{name}={alias}"));
        }
        self.headers.push((name, format!("outbox.debezium_header({}, {})", self.plan.table, literal(column))));
    }

    fn timestamp(&mut self) -> Result<()> {
        if let Some(column) = self.get("table.field.event.timestamp")? {
            let milliseconds = format!("floor(extract(epoch FROM \"{}\") * 1000)", column.replace('"', "\"\""));
            self.headers.push((TIMESTAMP_HEADER.into(), literal(&milliseconds)));
            self.plan.set("timestamp-header", TIMESTAMP_HEADER);
        }
        Ok(())
    }

    fn value(&mut self, converter: Converter) -> Result<()> {
        let column = self.get("table.field.event.payload")?.unwrap_or("payload".into());
        let mut arguments = format!("{}, {}, '{}'", self.plan.table, literal(&column), converter.name());
        let structured = format!(
            "it is reproduced only with the JSON converter and schemas.enable=false, and value.converter is {}",
            converter.name()
        );
        if self.flag("table.expand.json.payload")? && converter != Converter::Binary {
            if converter != Converter::Json {
                self.refuse("table.expand.json.payload", &structured);
            }
            arguments += ", expand => true";
            self.plan.notes.push(
                "payloads arrive whole: consumers will now see the null and [] members that Debezium's expansion \
                 dropped, and JSON where it gave up and sent a string, as for a number beyond 64 bits"
                    .into(),
            );
        }
        if !self.envelope.is_empty() {
            if converter != Converter::Json {
                self.refuse("table.fields.additional.placement", &format!("it makes an envelope; {structured}"));
            }
            arguments += &format!(", envelope => {}", literal(&serde_json::to_string(&self.envelope)?));
        }
        if self.flag("route.tombstone.on.empty.payload")? {
            arguments += ", tombstone_on_empty => true";
        }
        self.plan.arguments.push(("payload", format!("outbox.debezium_value({arguments})")));
        Ok(())
    }
}
