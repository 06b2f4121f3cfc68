//! How topics are created, and the calls to Kafka's admin interface.

use anyhow::{Context, Result, ensure};
use rdkafka::admin::{
    AdminClient, AdminOptions, ConfigResource, NewTopic, ResourceSpecifier, TopicReplication, TopicResult,
};
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::metadata::Metadata;
use tokio::runtime::Handle;

use super::REQUEST_TIMEOUT;
use super::complaints::Complaints;
use super::config::KafkaOptions;

const BROKER_DEFAULT: i32 = -1;

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "New topics")]
pub struct TopicOptions {
    /// Create no topics; an event whose topic is missing becomes a dead letter
    #[arg(long, value_parser = clap::builder::BoolishValueParser::new())]
    pub no_create_topics: bool,
    /// How many topics this relay may create
    #[arg(long, value_name = "N", default_value_t = 1000)]
    pub max_new_topics: usize,
    /// Partitions of a new topic [default: the broker's]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i32).range(1..=100_000))]
    topic_partitions: Option<i32>,
    /// Replicas of a new topic, and of the state topic [default: the broker's]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i32).range(1..=10_000))]
    topic_replication_factor: Option<i32>,
    /// A setting of a new topic, such as retention.ms=86400000; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_setting)]
    topic_config: Vec<(String, String)>,
}

fn parse_setting(pair: &str) -> Result<(String, String)> {
    let (name, value) = pair.split_once('=').context("it takes NAME=VALUE")?;
    ensure!(!name.trim().is_empty(), "the name is empty");
    Ok((name.trim().to_owned(), value.trim().to_owned()))
}

impl TopicOptions {
    pub fn event_topic<'a>(&'a self, name: &'a str) -> NewTopic<'a> {
        NewTopic {
            name,
            num_partitions: self.topic_partitions.unwrap_or(BROKER_DEFAULT),
            replication: TopicReplication::Fixed(self.topic_replication_factor.unwrap_or(BROKER_DEFAULT)),
            config: self.topic_config.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect(),
        }
    }

    /// As durable as the events, but with none of their retention.
    pub fn state_topic<'a>(&'a self, name: &'a str) -> NewTopic<'a> {
        let mut topic = NewTopic { num_partitions: 1, ..self.event_topic(name) };
        topic.config.retain(|(name, _)| ["min.insync.replicas", "unclean.leader.election.enable"].contains(name));
        topic.set("cleanup.policy", "compact").set("segment.bytes", "16777216")
    }
}

pub fn creation_advice(code: RDKafkaErrorCode) -> &'static str {
    match code {
        RDKafkaErrorCode::TopicAuthorizationFailed | RDKafkaErrorCode::ClusterAuthorizationFailed => {
            "give the relay an ACL that allows Create on it, or create it yourself"
        }
        RDKafkaErrorCode::InvalidReplicationFactor => "start more brokers, or lower --topic-replication-factor",
        RDKafkaErrorCode::InvalidConfig => "check the names and values of --topic-config",
        _ => "check --topic-partitions and --topic-config against the controller's log, or create it yourself",
    }
}

pub struct Admin<'a> {
    client: AdminClient<Complaints>,
    runtime: &'a Handle,
}

impl<'a> Admin<'a> {
    pub fn new(options: &KafkaOptions, runtime: &'a Handle) -> Result<Self> {
        Ok(Self { client: options.client_config(&[])?.create_with_context(Complaints::default())?, runtime })
    }

    pub fn create(&self, topics: &[NewTopic], is_dry_run: bool) -> Result<Vec<TopicResult>> {
        if topics.is_empty() {
            return Ok(Vec::new());
        }
        let created = self.client.create_topics(topics, &options().validate_only(is_dry_run));
        self.runtime.block_on(created).context("cannot create topics")
    }

    /// A topic whose settings the client may not read has none.
    pub fn topic_settings(&self, names: &[&str]) -> Result<Vec<ConfigResource>> {
        self.describe(&names.iter().copied().map(ResourceSpecifier::Topic).collect::<Vec<_>>())
    }

    pub fn broker_settings(&self, cluster: &Metadata) -> Option<ConfigResource> {
        self.describe(&[ResourceSpecifier::Broker(cluster.brokers().first()?.id())]).ok()?.pop()
    }

    /// The usual reason that transactions never start: a cluster too small for its own settings.
    pub fn obstacle_to_transactions(&self, cluster: &Metadata) -> Option<String> {
        let (settings, brokers) = (self.broker_settings(cluster)?, cluster.brokers().len());
        ["transaction.state.log.replication.factor", "transaction.state.log.min.isr"].into_iter().find_map(|name| {
            let needed = setting(&settings, name)?.parse().ok().filter(|&needed: &usize| needed > brokers)?;
            Some(format!("{name} is {needed}, and the number of live brokers is {brokers}"))
        })
    }

    fn describe(&self, resources: &[ResourceSpecifier]) -> Result<Vec<ConfigResource>> {
        if resources.is_empty() {
            return Ok(Vec::new());
        }
        let described = self.runtime.block_on(self.client.describe_configs(resources, &options()));
        described.context("cannot read settings from Kafka")?.into_iter().map(|settings| Ok(settings?)).collect()
    }
}

fn options() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(2 * REQUEST_TIMEOUT)).operation_timeout(Some(REQUEST_TIMEOUT))
}

pub fn setting<'a>(settings: &'a ConfigResource, name: &str) -> Option<&'a str> {
    settings.get(name)?.value.as_deref()
}

/// `None` if the client may not read the topic's settings.
pub fn is_compacted(settings: &ConfigResource) -> Option<bool> {
    setting(settings, "cleanup.policy").map(|policy| policy.contains("compact"))
}
