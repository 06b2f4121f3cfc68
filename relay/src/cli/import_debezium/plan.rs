//! What the import has found so far.

#[derive(Default)]
pub struct Plan {
    /// The SQL of the table, and the FROM clause that it may need.
    pub table: String,
    pub from: Option<String>,
    /// The arguments of `adopt()`, as SQL.
    pub arguments: Vec<(&'static str, String)>,
    pub relay: toml::Table,
    pub notes: Vec<String>,
    pub refusals: Vec<String>,
}

impl Plan {
    pub fn refuse(&mut self, setting: &str, reason: &str) {
        self.refusals.push(format!("{setting}: {reason}"));
    }

    pub fn set(&mut self, option: &str, value: impl Into<toml::Value>) {
        self.relay.insert(option.to_owned(), value.into());
    }

    /// Adds to an option that may be repeated.
    pub fn push(&mut self, option: &str, value: &str) {
        if let toml::Value::Array(values) = self.relay.entry(option).or_insert(toml::Value::Array(Vec::new())) {
            values.push(value.into());
        }
    }

    pub fn sql(&self) -> String {
        let arguments: String =
            self.arguments.iter().map(|(name, value)| format!(",\n    {name} => {value}")).collect();
        let from = self.from.as_ref().map_or(String::new(), |from| format!(" FROM {from}"));
        format!("SELECT outbox.adopt(\n    {}{arguments}\n){from};\n", self.table)
    }
}

/// Safe whatever `standard_conforming_strings` is, and on a terminal.
pub fn literal(text: &str) -> String {
    let escaped: String = text
        .chars()
        .map(|character| match character {
            '\'' => "''".to_owned(),
            '\\' => "\\\\".to_owned(),
            _ if character.is_control() => format!("\\u{:04x}", u32::from(character)),
            _ => character.to_string(),
        })
        .collect();
    format!("{}'{escaped}'", if escaped.contains('\\') { "E" } else { "" })
}
