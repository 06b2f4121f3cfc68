//! Sorts a relay's problems into the few causes that can be a label.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Module,
    SynchronousStandby,
    Database,
    KafkaDenied,
    Kafka,
    Other,
}

impl Cause {
    pub const ALL: [Self; 6] =
        [Self::Module, Self::SynchronousStandby, Self::Database, Self::KafkaDenied, Self::Kafka, Self::Other];

    /// By its words, since librdkafka gives the reason for a time-out only as text.
    pub fn of(problem: &str) -> Self {
        let mentions = |words: &[&str]| words.iter().any(|word| problem.contains(word));
        if problem.starts_with("module ") || mentions(&["fails in a module"]) {
            Self::Module
        } else if mentions(&["synchronous standby"]) {
            Self::SynchronousStandby
        } else if mentions(&["PostgreSQL", "database", "the lease", "module chain", "outbox._", "outbox_relay"]) {
            Self::Database
        } else if mentions(&["uthoriz", "uthenticat", "SSL handshake", " ACL"]) {
            Self::KafkaDenied
        } else if mentions(&["Kafka", "topic", "outbox.state.", "cursor"]) {
            Self::Kafka
        } else {
            Self::Other
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Module => "module",
            Self::SynchronousStandby => "synchronous_standby",
            Self::Database => "database",
            Self::KafkaDenied => "kafka_denied",
            Self::Kafka => "kafka",
            Self::Other => "other",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_problem_is_blamed_on_the_part_that_has_it() {
        for (problem, cause) in [
            ("module a version 1: lookup b failed: cannot connect to PostgreSQL", Cause::Module),
            ("cannot connect to PostgreSQL: password authentication failed", Cause::Database),
            (
                "cannot use the topic a: TopicAuthorizationFailed (Broker: Topic authorization failed)",
                Cause::KafkaDenied,
            ),
            ("cannot reach Kafka: timed out; the client last said: SASL authentication error", Cause::KafkaDenied),
            ("Kafka does not acknowledge records; the client last said: Connection refused", Cause::Kafka),
            ("a synchronous standby has not confirmed the dead letters", Cause::SynchronousStandby),
        ] {
            assert_eq!(Cause::of(problem), cause, "{problem}");
        }
    }
}
