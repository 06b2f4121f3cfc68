//! Which converter turned keys or values into bytes.

use anyhow::Result;

use super::config::Config;
use super::plan::Plan;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Converter {
    String,
    Json,
    JsonWithSchemas,
    Binary,
}

impl Converter {
    /// As the SQL functions take it.
    pub fn name(self) -> String {
        clap::ValueEnum::to_possible_value(&self).expect("none is skipped").get_name().to_owned()
    }

    /// `side` is "key" or "value". Connect takes a converter's options from the config that names the converter.
    pub fn find(
        side: &str,
        connector: &Config,
        given: Option<Self>,
        worker: &Config,
        plan: &mut Plan,
    ) -> Result<Option<Self>> {
        let setting = format!("{side}.converter");
        let option = |name: &str| format!("{setting}.{name}");
        let (config, class) = match (connector.get(&setting)?, worker.get(&setting)?) {
            (Some(class), _) => (connector, class),
            (None, _) if given.is_some() => return Ok(given),
            (None, Some(class)) => (worker, class),
            (None, None) => {
                let remedy = format!("it is inherited from the worker; pass --worker-config or --{side}-converter");
                plan.refuse(&setting, &remedy);
                return Ok(None);
            }
        };
        // Connect also takes a class's simple name, with or without its suffix.
        let short = [
            "org.apache.kafka.connect.storage.",
            "org.apache.kafka.connect.json.",
            "org.apache.kafka.connect.converters.",
            "io.debezium.converters.",
        ]
        .iter()
        .find_map(|package| class.strip_prefix(package));
        Ok(match short.unwrap_or(&class).trim_end_matches("Converter") {
            "String" => {
                let encoding = config.get(&option("converter.encoding"))?;
                if encoding.is_some_and(|name| !name.replace('-', "").eq_ignore_ascii_case("utf8")) {
                    plan.refuse(&option("converter.encoding"), "the relay writes text as UTF-8");
                }
                Some(Self::String)
            }
            "Json" if config.flag(&option("schemas.enable"))?.unwrap_or(true) => Some(Self::JsonWithSchemas),
            "Json" => Some(Self::Json),
            "BinaryData" | "ByteBuffer" | "ByteArray" => Some(Self::Binary),
            _ => {
                plan.refuse(&setting, &format!("{class} is not the String, JSON or binary converter"));
                None
            }
        })
    }
}
