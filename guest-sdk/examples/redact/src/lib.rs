//! Masks the named fields at any depth of the payload, and headers of the same names, in any letter case.
//! A payload that is not JSON is rejected, since it cannot be shown to be clean.
//!
//! Config: `{"fields": ["email", "ssn"], "mask": "[redacted]"}`, where the mask may be left out.

use outbox_sdk::{Event, Result, Value};

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
    fields: Vec<String>,
    mask: Option<String>,
}

impl Config {
    fn hides(&self, name: &str) -> bool {
        self.fields.iter().any(|field| field.eq_ignore_ascii_case(name))
    }

    fn mask(&self) -> &str {
        self.mask.as_deref().unwrap_or("[redacted]")
    }
}

#[outbox_sdk::module]
fn redact(mut event: Event, config: &Config) -> Result<Event> {
    let hidden: Vec<String> =
        event.headers().filter(|(name, _)| config.hides(name)).map(|(name, _)| name.into()).collect();
    for name in hidden {
        event.set_header(&name, config.mask());
    }
    if !event.is_tombstone() {
        let mut payload = event.json()?;
        mask(&mut payload, config);
        event.set_json(&payload)?;
    }
    Ok(event)
}

fn mask(value: &mut Value, config: &Config) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| mask(item, config)),
        Value::Object(members) => {
            for (name, value) in members {
                if config.hides(name) {
                    *value = config.mask().into();
                } else {
                    mask(value, config);
                }
            }
        }
        _ => {}
    }
}

#[test]
fn fields_and_headers_are_masked_wherever_they_are() {
    let config = Config { fields: vec!["email".into()], mask: Some("*".into()) };
    let mut event = Event::new("User", "1", "Joined", r#"{"n": 1.10, "to": [{"Email": "a@example.com"}]}"#);
    event.set_header("email", "a@example.com");
    let event = redact(event, &config).unwrap();
    assert_eq!(event.value().unwrap(), br#"{"n":1.10,"to":[{"Email":"*"}]}"#);
    assert_eq!(event.header("email"), Some("*"));
    assert!(redact(Event::new("User", "1", "Joined", "email=a@example.com"), &config).is_err());
}
