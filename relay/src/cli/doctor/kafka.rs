//! The doctor's checks of the brokers, the topics and the relay's ACLs.

use std::collections::BTreeSet;

use anyhow::Result;
use outbox_batch::STATE_PREFIX;
use rdkafka::admin::{ConfigResource, NewTopic};
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::metadata::{Metadata, MetadataTopic};
use tokio::runtime::Handle;

use super::Report;
use super::database::Stream;
use crate::delivery::Options;
use crate::kafka::{Admin, Delivery, Probe, StateTopic, creation_advice, setting};

/// Stands for any aggregate or event type in the topic's template.
const ANY_TYPE: &str = "DoctorsExample";

struct Visit<'a> {
    options: &'a Options,
    probe: Probe<'a>,
    admin: Admin<'a>,
    cluster: Metadata,
    max_event_bytes: usize,
    report: &'a mut Report,
}

pub fn check(options: &Options, stream: Option<&Stream>, runtime: &Handle, report: &mut Report) -> Result<()> {
    let probe = Probe::new(&options.kafka)?;
    let cluster = probe.metadata(None)?;
    report.ok("brokers", &format!("{} live", cluster.brokers().len()));
    let max_event_bytes = stream.map_or(0, |stream| stream.max_event_bytes);
    let mut visit =
        Visit { options, probe, admin: Admin::new(&options.kafka, runtime)?, cluster, max_event_bytes, report };
    if options.delivery == Delivery::ExactlyOnce {
        visit.transactions(&stream.map_or(format!("{STATE_PREFIX}any"), |stream| StateTopic::of(stream.id).name))?;
    }
    if let Some(stream) = stream {
        visit.state_topic(&StateTopic::of(stream.id).name)?;
    }
    visit.event_topics(stream.map_or(&[], |stream| &stream.topics))
}

impl Visit<'_> {
    fn transactions(&mut self, id: &str) -> Result<()> {
        if let Some(obstacle) = self.admin.obstacle_to_transactions(&self.cluster) {
            let remedy = "start more brokers, lower that in server.properties, or use --delivery at-least-once";
            self.report.fail("transactions", &obstacle, remedy);
            return Ok(());
        }
        match self.probe.start_transactions(&format!("{id}.doctor"))? {
            Ok(()) => self.report.ok("transactions", "a producer can start them"),
            Err(code) => {
                let remedy = match code {
                    Code::TransactionalIdAuthorizationFailed => {
                        acl("Write", &format!("--transactional-id {STATE_PREFIX} --resource-pattern-type prefixed"))
                    }
                    Code::InvalidTransactionTimeout => "raise transaction.max.timeout.ms on the brokers".into(),
                    _ => "check that transaction.state.log.replication.factor is at most the number of brokers".into(),
                };
                self.report.fail("transactions", &format!("a producer cannot start them: {code}"), &remedy);
            }
        }
        Ok(())
    }

    fn state_topic(&mut self, name: &str) -> Result<()> {
        const SUBJECT: &str = "state topic";
        if !self.is_visible(name) {
            return self.missing(SUBJECT, name, self.options.topics.state_topic(name));
        }
        if let Err(code) = self.probe.read(name)? {
            self.report.fail(SUBJECT, &format!("{name} cannot be read: {code}"), &access_remedy(code, "Read", name));
        }
        let settings = self.existing(SUBJECT, &[name])?.pop();
        if let Some(policy) = settings.as_ref().and_then(|settings| setting(settings, "cleanup.policy"))
            && policy != "compact"
        {
            let finding = format!("{name} has cleanup.policy={policy}, so its cursor can expire");
            self.report.warn(SUBJECT, &finding, &alter(name, "cleanup.policy=compact"));
        }
        Ok(())
    }

    fn event_topics(&mut self, used: &[String]) -> Result<()> {
        const SUBJECT: &str = "event topics";
        let examples = self.options.routing.topics.examples(ANY_TYPE);
        let fits = |name: &str| {
            examples.iter().any(|example| {
                prefix(example).map_or(name == example, |prefix| !prefix.is_empty() && name.starts_with(prefix))
            })
        };
        let visible = self.cluster.topics().iter().map(MetadataTopic::name);
        let names: BTreeSet<String> = visible
            .filter(|&name| !name.starts_with(STATE_PREFIX) && (fits(name) || used.iter().any(|used| used == name)))
            .map(str::to_owned)
            .collect();
        let names: Vec<&str> = names.iter().map(String::as_str).collect();
        for (name, settings) in names.iter().zip(self.existing(SUBJECT, &names)?) {
            self.size_limit(name, setting(&settings, "max.message.bytes"), |bytes| {
                alter(name, &format!("max.message.bytes={bytes}"))
            });
        }
        for name in used.iter().filter(|name| !names.contains(&name.as_str())) {
            self.is_denied(SUBJECT, name)?;
        }
        examples.iter().try_for_each(|example| self.new_topic(example))
    }

    fn new_topic(&mut self, example: &str) -> Result<()> {
        let prefix = prefix(example);
        if prefix.is_some() && self.options.topics.no_create_topics || self.is_visible(example) {
            return Ok(());
        }
        let topic = self.options.topics.event_topic(example);
        let own_limit = topic.config.iter().find(|(name, _)| *name == "max.message.bytes").map(|(_, limit)| *limit);
        let broker = self.admin.broker_settings(&self.cluster);
        let limit = own_limit.or(broker.as_ref().and_then(|broker| setting(broker, "message.max.bytes")));
        let pattern = prefix.map_or(example.to_owned(), |prefix| format!("{prefix}*"));
        self.size_limit(&format!("a new topic {pattern}"), limit, |bytes| {
            format!("add --topic-config max.message.bytes={bytes}")
        });
        self.missing("new topics", &pattern, topic)
    }

    fn is_visible(&self, name: &str) -> bool {
        self.cluster.topics().iter().any(|topic| topic.name() == name)
    }

    fn is_denied(&mut self, subject: &str, name: &str) -> Result<bool> {
        let error = self.probe.metadata(Some(name))?.topics().first().and_then(MetadataTopic::error).map(Code::from);
        let is_denied = error == Some(Code::TopicAuthorizationFailed);
        if is_denied {
            self.report.fail(subject, &format!("no ACL allows {name}"), &acl("Write", &format!("--topic {name}")));
        }
        Ok(is_denied)
    }

    /// `pattern` is the topic's name, or a prefix and a star.
    fn missing(&mut self, subject: &str, pattern: &str, topic: NewTopic) -> Result<()> {
        if self.options.topics.no_create_topics {
            let partitions = if topic.num_partitions > 0 {
                format!(" --partitions {}", topic.num_partitions)
            } else {
                String::new()
            };
            let settings: String =
                topic.config.iter().map(|(name, value)| format!(" --config {name}={value}")).collect();
            if !self.is_denied(subject, pattern)? {
                let remedy = format!(
                    "kafka-topics.sh --bootstrap-server BROKER --create --topic {pattern}{partitions}{settings}"
                );
                self.report.fail(subject, &format!("{pattern} does not exist"), &remedy);
            }
            return Ok(());
        }
        match self.admin.create(&[topic], true)?.pop() {
            Some(Err((_, code @ Code::TopicAuthorizationFailed))) => {
                let resource = match pattern.strip_suffix('*').filter(|prefix| !prefix.is_empty()) {
                    Some(prefix) => format!("--topic {prefix} --resource-pattern-type prefixed"),
                    None => format!("--topic '{pattern}'"),
                };
                let remedy = acl("Create --operation Write", &resource);
                self.report.fail(subject, &format!("{pattern} cannot be created: {code}"), &remedy);
            }
            Some(Err((_, code))) if code != Code::TopicAlreadyExists => {
                self.report.fail(subject, &format!("{pattern} cannot be created: {code}"), creation_advice(code));
            }
            _ => self.report.ok(subject, &format!("the relay can create {pattern}")),
        }
        Ok(())
    }

    /// Returns the topics' settings.
    fn existing(&mut self, subject: &str, names: &[&str]) -> Result<Vec<ConfigResource>> {
        let unwritable = self.probe.unwritable(names)?;
        for (name, &code) in &unwritable {
            self.report.fail(
                subject,
                &format!("{name} cannot be written: {code}"),
                &access_remedy(code, "Write", name),
            );
        }
        match names {
            [name] if unwritable.is_empty() => self.report.ok(subject, &format!("{name} can be written")),
            [_, ..] if unwritable.is_empty() => self.report.ok(subject, &format!("all {} can be written", names.len())),
            _ => {}
        }
        let settings = self.admin.topic_settings(names)?;
        for (name, settings) in names.iter().zip(&settings) {
            match setting(settings, "min.insync.replicas") {
                Some(minimum) => self.replication(name, minimum.parse()?),
                None => {
                    let finding = format!("the settings of {name} cannot be read, so its size limit is unknown");
                    self.report.warn(subject, &finding, &acl("DescribeConfigs", &format!("--topic {name}")));
                }
            }
        }
        Ok(settings)
    }

    fn replication(&mut self, name: &str, minimum: usize) {
        const SUBJECT: &str = "replication";
        let topic = self.cluster.topics().iter().filter(|topic| topic.name() == name);
        let counts = topic.flat_map(MetadataTopic::partitions).map(|part| (part.replicas().len(), part.isr().len()));
        let Some((replicas, in_sync)) = counts.reduce(|a, b| (a.0.min(b.0), a.1.min(b.1))) else { return };
        let finding = format!("{name} has {in_sync} of {replicas} replicas in sync, and min.insync.replicas={minimum}");
        if in_sync < minimum.min(replicas) {
            self.report.fail(SUBJECT, &finding, "bring its brokers back; until then it takes no records");
        } else if minimum > replicas {
            self.report.warn(SUBJECT, &finding, &alter(name, &format!("min.insync.replicas={replicas}")));
        } else if replicas == 1 {
            let remedy =
                "use three brokers and --topic-replication-factor 3; kafka-reassign-partitions.sh adds replicas";
            self.report.warn(SUBJECT, &format!("{name} has one replica, and is lost with its broker's disk"), remedy);
        } else if minimum == 1 {
            let finding = format!("{finding}, so one broker alone can acknowledge a record");
            self.report.warn(SUBJECT, &finding, &alter(name, "min.insync.replicas=2"));
        } else if in_sync < replicas {
            self.report.warn(SUBJECT, &finding, "bring its brokers back");
        }
    }

    fn size_limit(&mut self, name: &str, limit: Option<&str>, raise: impl Fn(usize) -> String) {
        let needed = self.max_event_bytes;
        if let Some(limit) = limit.and_then(|limit| limit.parse().ok()).filter(|&limit: &usize| limit < needed) {
            let finding =
                format!("{name} takes {limit} bytes and emit() takes {needed}; an event between is a dead letter");
            let remedy = format!("{}, or ALTER SYSTEM SET outbox.max_event_bytes = {limit};", raise(needed));
            self.report.warn("size limits", &finding, &remedy);
        }
    }
}

/// What precedes the first placeholder, if the example's template has one.
fn prefix(example: &str) -> Option<&str> {
    example.split_once(ANY_TYPE).map(|(prefix, _)| prefix)
}

fn acl(operation: &str, resource: &str) -> String {
    format!(
        "kafka-acls.sh --bootstrap-server BROKER --add --allow-principal User:RELAY --operation {operation} {resource}"
    )
}

fn access_remedy(code: Code, operation: &str, topic: &str) -> String {
    match code {
        Code::TopicAuthorizationFailed => {
            acl(operation, &format!("--topic {topic}")) + ", and remove any ACL that denies it"
        }
        _ => "check that its partitions have leaders, and that their advertised listeners can be reached".into(),
    }
}

fn alter(topic: &str, setting: &str) -> String {
    format!("kafka-configs.sh --bootstrap-server BROKER --alter --topic {topic} --add-config {setting}")
}
