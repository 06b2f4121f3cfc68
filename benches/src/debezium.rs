//! Debezium's outbox router on Kafka Connect, in the fastest set-ups found for it.

use std::fs;
use std::path::{Path, PathBuf};

use outbox_tests::{Connect, Port, Postgres, Process};
use serde_json::{Value, json};

use crate::plan::{Plan, System};

/// The newest Java installed, since Debezium is faster on each.
pub fn newest_java() -> PathBuf {
    let major = |home: &Path| -> Option<u32> {
        let release = fs::read_to_string(home.join("release")).ok()?;
        release.split_once("JAVA_VERSION=\"")?.1.split(['.', '"']).next()?.parse().ok()
    };
    let homes = fs::read_dir("/usr/lib/jvm").into_iter().flatten().flatten().map(|entry| entry.path());
    homes.max_by_key(|home| major(home)).map_or("java".into(), |home| home.join("bin/java"))
}

fn connector(plan: &Plan, postgres: &Postgres) -> Value {
    let mut config = Connect::outbox_router(postgres, "relay");
    let mut set = |name: &str, value: &str| config[name] = value.into();
    set("extended.headers.enabled", "false");
    if plan.system == System::DebeziumForLatency {
        set("poll.interval.ms", "1");
        set("producer.override.linger.ms", "0");
    } else {
        set("poll.interval.ms", "10");
        set("max.batch.size", "16384");
        set("max.queue.size", "65536");
        set("producer.override.linger.ms", "20");
        set("producer.override.batch.size", "262144");
        set("producer.override.buffer.memory", "134217728");
        set("producer.override.compression.type", "lz4");
    }
    // A queue of that many large events would not fit in the heap.
    if plan.events.bytes > 1000 {
        set("max.queue.size.in.bytes", "134217728");
    }
    if plan.exactly_once {
        set("exactly.once.support", "required");
    }
    if plan.events.is_binary() {
        set("value.converter", "io.debezium.converters.BinaryDataConverter");
    }
    if plan.events.headers > 0 {
        let placements: Vec<String> = plan.events.headers().map(|(name, _)| format!("{name}:header")).collect();
        set("transforms.outbox.table.fields.additional.placement", &placements.join(","));
    }
    json!({ "name": "outbox", "config": config })
}

/// Returns once it streams.
pub async fn start(plan: &Plan, postgres: &Postgres, brokers: &str, rest: &Port, dir: &Path) -> Process {
    let jvm = &["-XX:+UseParallelGC", "-Xmx2g"];
    let connect =
        Connect { brokers, rest, dir, java: newest_java(), jvm, exactly_once: plan.exactly_once, settings: &[] };
    connect.start(&[connector(plan, postgres)], &postgres.db()).await
}
