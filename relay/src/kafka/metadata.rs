//! Asks Kafka how many partitions topics have.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::metadata::Metadata;

use super::{REQUEST_TIMEOUT, Sink};
use crate::misfit::Misfit;

/// The client asks about one topic or about all. For more than this, all is quicker.
const MAX_SINGLE_QUESTIONS: usize = 16;

fn ask(topic: Option<&str>, sink: &Sink) -> Result<Metadata> {
    sink.client().fetch_metadata(topic, REQUEST_TIMEOUT).map_err(|error| {
        let problem = sink.explain(format!("cannot reach Kafka: {error}"));
        if sink.client().context().complaints.is_refusal() { Misfit(problem).into() } else { anyhow!(problem) }
    })
}

/// Has only the topics that exist.
pub fn partitions_of_each<'n>(names: &BTreeSet<&'n str>, sink: &Sink) -> Result<HashMap<&'n str, usize>> {
    let mut counts = HashMap::new();
    if names.len() > MAX_SINGLE_QUESTIONS {
        for topic in
            ask(None, sink)?.topics().iter().filter(|topic| topic.error().is_none() && !topic.partitions().is_empty())
        {
            counts.extend(names.get(topic.name()).map(|&name| (name, topic.partitions().len())));
        }
    }
    // The list of all leaves out, with no word, those that an ACL hides.
    for &name in names {
        if !counts.contains_key(name) {
            counts.extend(partitions(name, sink)?.map(|count| (name, count)));
        }
    }
    Ok(counts)
}

/// `None` if the topic does not exist. It asks through the producer, which must know each partition that it is to send to.
pub fn partitions(name: &str, sink: &Sink) -> Result<Option<usize>> {
    let metadata = ask(Some(name), sink)?;
    let topic = metadata.topics().first().context("Kafka's metadata lacks the topic that was asked for")?;
    match topic.error().map(RDKafkaErrorCode::from) {
        None => Ok(Some(topic.partitions().len()).filter(|&count| count > 0)),
        Some(RDKafkaErrorCode::UnknownTopicOrPartition | RDKafkaErrorCode::LeaderNotAvailable) => Ok(None),
        Some(code @ RDKafkaErrorCode::TopicAuthorizationFailed) => {
            bail!("cannot use the topic {name}: {code}; the relay needs an ACL that allows Write on it")
        }
        Some(code) => bail!("cannot use the topic {name}: {code}"),
    }
}

pub fn partitions_by(deadline: Instant, name: &str, sink: &Sink) -> Result<Option<usize>> {
    let started = Instant::now();
    loop {
        let partitions = partitions(name, sink)?;
        if partitions.is_some() || Instant::now() >= deadline {
            return Ok(partitions);
        }
        std::thread::sleep((started.elapsed() / 4).clamp(Duration::from_millis(5), Duration::from_millis(200)));
    }
}

/// A broker hears of a new topic a moment after the controller has made it.
pub fn await_partitions(name: &str, sink: &Sink) -> Result<usize> {
    partitions_by(Instant::now() + REQUEST_TIMEOUT, name, sink)?
        .with_context(|| format!("the topic {name} was created, but Kafka does not show it"))
}
