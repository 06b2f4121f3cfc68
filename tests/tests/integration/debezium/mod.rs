//! Moving from Debezium, or from a polling relay.

mod cutover;
mod differential;
mod import;

use std::path::PathBuf;

use outbox_tests::environment::in_checkout;
use outbox_tests::{Connect, Port, Relay, Stack, outbox, run, scratch_dir};
use serde_json::Value;
use tempfile::TempDir;

fn fixture(name: &str, file: &str) -> PathBuf {
    in_checkout("tests/fixtures/debezium").join(name).join(file)
}

/// What `outbox import-debezium` printed.
struct Imported {
    sql: String,
    dir: TempDir,
}

impl Imported {
    async fn from(config: &Value, flags: &[&str]) -> Self {
        let dir = scratch_dir();
        let file = dir.path().join("connector.json");
        std::fs::write(&file, config.to_string()).unwrap();
        let part = async |only| {
            let mut command = outbox(&["import-debezium", "--only", only]);
            command.args(flags).arg(&file);
            run(command).await.success()
        };
        std::fs::write(dir.path().join("relay.toml"), part("config").await).unwrap();
        Self { sql: part("sql").await, dir }
    }

    fn relay(&self, stack: &Stack) -> Relay {
        let mut command =
            outbox(&["relay", "--startup-timeout", "0s", "--brokers", &stack.kafka.address(), "--config"]);
        command.arg(self.dir.path().join("relay.toml")).args(["--topic-config", "retention.ms=-1"]);
        Relay::spawn(command)
    }
}

/// A connector for this stack, on top of `settings`, whose topics begin with `topic_prefix`.
fn connector(stack: &Stack, settings: &Value, topic_prefix: &str) -> Value {
    const REPLACEMENT: &str = "transforms.outbox.route.topic.replacement";
    let mut config = Connect::outbox_router(&stack.postgres, "postgres");
    for (name, value) in settings.as_object().unwrap().iter().filter(|(name, _)| !name.starts_with("database.")) {
        config[name] = value.clone();
    }
    let topic = config[REPLACEMENT].as_str().unwrap_or("outbox.event.${routedByValue}");
    config[REPLACEMENT] = format!("{topic_prefix}{topic}").into();
    config["topic.creation.default.partitions"] = "6".into();
    config["topic.creation.default.replication.factor"] = "1".into();
    // Records may carry their rows' old timestamps, which the broker's next clean-up would take for expired.
    config["topic.creation.default.retention.ms"] = "-1".into();
    config
}

fn worker<'a>(brokers: &'a str, rest: &'a Port, dir: &'a TempDir) -> Connect<'a> {
    let (jvm, settings) =
        (&["-Xmx1g", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"], &[("offset.flush.interval.ms", "500")]);
    Connect { brokers, rest, dir: dir.path(), java: "java".into(), jvm, exactly_once: false, settings }
}
