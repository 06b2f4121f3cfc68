//! Listing, creating, changing and deleting topics.

use rdkafka::admin::{AdminOptions, AlterConfig, NewTopic, ResourceSpecifier, TopicReplication};

use super::{Kafka, blocking};
use crate::{PATIENCE, eventually};

impl Kafka {
    /// The names of all topics, sorted.
    pub async fn topics(&self) -> Vec<String> {
        let admin = self.admin();
        let metadata = blocking(move || admin.inner().fetch_metadata(None, PATIENCE)).await.expect("list the topics");
        let mut names: Vec<String> = metadata.topics().iter().map(|topic| topic.name().to_owned()).collect();
        names.sort();
        names
    }

    pub async fn create_topic(&self, name: &str, partitions: i32, settings: &[(&str, &str)]) {
        self.create_topics(&[name], partitions, settings).await;
    }

    pub async fn create_topics(&self, names: &[&str], partitions: i32, settings: &[(&str, &str)]) {
        let topic = |name| NewTopic {
            config: settings.to_vec(),
            ..NewTopic::new(name, partitions, TopicReplication::Fixed(-1))
        };
        let topics: Vec<_> = names.iter().copied().map(topic).collect();
        for result in self.admin().create_topics(&topics, &admin_options()).await.unwrap() {
            result.expect("create the topic");
        }
        let all_there = |there: Vec<String>| names.iter().all(|name| there.iter().any(|topic| topic == name));
        eventually("the topics are there", async || all_there(self.topics().await)).await;
    }

    /// Makes `max.message.bytes` the topic's only setting.
    pub async fn limit_topic(&self, name: &str, bytes: usize) {
        let bytes = bytes.to_string();
        let change = AlterConfig::new(ResourceSpecifier::Topic(name)).set("max.message.bytes", &bytes);
        self.admin().alter_configs([&change], &admin_options()).await.unwrap().remove(0).expect("alter the topic");
    }

    pub async fn delete_topic(&self, name: &str) {
        self.delete_topics(&[name]).await;
    }

    pub async fn delete_topics(&self, names: &[&str]) {
        for result in self.admin().delete_topics(names, &admin_options()).await.unwrap() {
            result.expect("delete the topic");
        }
    }
}

fn admin_options() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(PATIENCE)).operation_timeout(Some(PATIENCE))
}
