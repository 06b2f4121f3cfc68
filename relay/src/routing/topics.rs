//! Chooses an event's topic, and notices when two types get the same one by accident.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};
use std::str::FromStr;
use std::sync::{Arc, RwLock};

use anyhow::{Context, Result, bail, ensure};
use outbox_batch::{Event, is_topic_char};

use super::template::{Field, Form, Part, Template};

/// Event types are the application's to choose, so there may be no end of topics.
const MAX_WATCHED_TOPICS: usize = 10_000;

#[derive(Clone, Debug, clap::Args)]
pub struct TopicRules {
    /// The topic of an event; may hold {aggregate_type} and {event_type}, also with :lower
    #[arg(long, value_name = "TEMPLATE", default_value = "outbox.event.{aggregate_type}")]
    topic: TopicTemplate,
    /// An exception to --topic, for Order, Order/Placed or */Placed; may be repeated
    #[arg(long, value_name = "TYPE=TEMPLATE", value_delimiter = ',')]
    topic_for: Vec<Exception>,
    /// Who first used each topic. `None` once a collision there has been reported.
    #[arg(skip)]
    users: Arc<RwLock<HashMap<String, Option<User>>>>,
}

#[derive(Debug)]
struct User {
    template: TopicTemplate,
    aggregate_type: String,
    event_type: String,
}

impl TopicRules {
    pub fn check(&self) -> Result<()> {
        for (index, one) in self.topic_for.iter().enumerate() {
            for other in &self.topic_for[..index] {
                ensure!(one.types != other.types, "--topic-for names {} twice", one.written);
                if let ([Part::Literal(a)], [Part::Literal(b)]) = (&other.topic.0.0[..], &one.topic.0.0[..]) {
                    ensure!(
                        a == b || a.replace('.', "_") != b.replace('.', "_"),
                        "--topic-for names {a} and {b}, which Kafka takes for one topic"
                    );
                }
            }
        }
        Ok(())
    }

    /// The topic of each template if both types were this text.
    pub fn examples(&self, text: &str) -> BTreeSet<String> {
        let templates = self.topic_for.iter().map(|exception| &exception.topic).chain([&self.topic]);
        let fill = |part: &Part| if let Part::Literal(literal) = part { literal.clone() } else { text.to_owned() };
        templates.map(|template| template.0.0.iter().map(fill).collect()).collect()
    }

    pub fn of<'a>(&self, event: &Event) -> Cow<'a, str> {
        let matching = self.topic_for.iter().filter(|exception| exception.matches(event));
        let exception = matching.max_by_key(|exception| exception.types.each_ref().map(Option::is_some));
        let template = exception.map_or(&self.topic, |exception| &exception.topic);
        let topic = template.0.text(event);
        if !self.topic_for.is_empty() || self.topic.can_collide() {
            self.watch(&topic, template, event);
        }
        topic.into()
    }

    /// Sharing a topic is meant when one template leaves out what tells the types apart.
    fn watch(&self, topic: &str, template: &TopicTemplate, event: &Event) {
        let agrees = |user: &User| {
            let first = Event { aggregate_type: &user.aggregate_type, event_type: &user.event_type, ..*event };
            user.template == *template && template.0.fields().all(|(field, _)| field.of(&first) == field.of(event))
        };
        let users = self.users.read().expect("no holder of the lock panics");
        if users.get(topic).map_or(users.len() >= MAX_WATCHED_TOPICS, |user| user.as_ref().is_none_or(agrees)) {
            return;
        }
        drop(users);
        let mut users = self.users.write().expect("no holder of the lock panics");
        let user = users.entry(topic.to_owned()).or_insert_with(|| {
            let (aggregate_type, event_type) = (event.aggregate_type.into(), event.event_type.into());
            Some(User { template: template.clone(), aggregate_type, event_type })
        });
        if let Some(User { aggregate_type, event_type, .. }) = user.take_if(|user| !agrees(user)) {
            tracing::warn!(
                "two types share the topic {topic:.300?}: {aggregate_type:?}/{event_type:.300?} and {:?}/{:.300?}; \
                 give one its own with --topic-for, or name that topic there for both",
                event.aggregate_type,
                event.event_type
            );
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct TopicTemplate(Template);

impl TopicTemplate {
    /// Letter case is lost, or the text between two fields also occurs in one of them.
    fn can_collide(&self) -> bool {
        self.0.fields().enumerate().any(|(index, (_, form))| index > 0 || form == Form::Lower)
    }
}

impl FromStr for TopicTemplate {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let template: Template = text.parse()?;
        for part in &template.0 {
            match part {
                Part::Literal(literal) => {
                    if let Some(character) = literal.chars().find(|&character| !is_topic_char(character)) {
                        bail!("it holds {character:?}; a topic has only ASCII letters, digits, '.', '_' and '-'");
                    }
                }
                Part::Placeholder(Field::AggregateType | Field::EventType, Form::Plain | Form::Lower) => {}
                Part::Placeholder(..) => {
                    bail!("a topic takes only {{aggregate_type}} and {{event_type}}, also with :lower")
                }
            }
        }
        ensure!(
            !template.0.windows(2).any(|pair| matches!(pair, [Part::Placeholder(..), Part::Placeholder(..)])),
            "Order/ItemAdded and OrderItem/Added would get one topic; put a '.' between the placeholders"
        );
        Ok(Self(template))
    }
}

#[derive(Clone, Debug)]
struct Exception {
    written: String,
    /// The aggregate type and the event type. `None` is any.
    types: [Option<String>; 2],
    topic: TopicTemplate,
}

impl Exception {
    fn matches(&self, event: &Event) -> bool {
        let mut pairs = self.types.iter().zip([event.aggregate_type, event.event_type]);
        pairs.all(|(wanted, actual)| wanted.as_deref().is_none_or(|wanted| wanted == actual))
    }
}

impl FromStr for Exception {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (written, topic) = text.rsplit_once('=').context("write TYPE=TEMPLATE, such as Order=orders")?;
        let types = <[&str; 2]>::from(written.split_once('/').unwrap_or((written, "*"))).map(str::trim);
        ensure!(!types.contains(&"") && types != ["*"; 2], "name an aggregate type, an event type or both");
        ensure!(types[0] == "*" || types[0].chars().all(is_topic_char), "{:?} cannot be an aggregate type", types[0]);
        let types = types.map(|name| (name != "*").then(|| name.to_owned()));
        Ok(Self { written: written.to_owned(), types, topic: topic.trim().parse()? })
    }
}
