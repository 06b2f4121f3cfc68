//! Debezium's outbox router on Kafka Connect, in the fastest set-ups found for it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use outbox_tests::{Port, Postgres, Process, environment, eventually, java, properties, run};
use serde_json::{Value, json};

use crate::plan::{Plan, System};

const STRINGS: &str = "org.apache.kafka.connect.storage.StringConverter";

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
    let mut config = json!({
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "plugin.name": "pgoutput",
        "database.hostname": "127.0.0.1",
        "database.port": postgres.port.number.to_string(),
        "database.user": "relay",
        "database.password": "none",
        "database.dbname": "postgres",
        "topic.prefix": "shop",
        "snapshot.mode": "no_data",
        "table.include.list": "public.outboxevent",
        "publication.autocreate.mode": "filtered",
        "extended.headers.enabled": "false",
        "transforms": "outbox",
        "transforms.outbox.type": "io.debezium.transforms.outbox.EventRouter",
    });
    let mut set = |name: &str, value: &str| config[name] = value.into();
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

/// Returns once it streams. Exactly-once needs Connect's distributed mode; otherwise it runs standalone.
pub async fn start(plan: &Plan, postgres: &Postgres, brokers: &str, rest: &Port, dir: &Path) -> Process {
    let [plugins, worker_file, connector_file] =
        ["plugins", "worker.properties", "connector.json"].map(|name| dir.join(name));
    if !plugins.exists() {
        fs::create_dir(&plugins).unwrap();
        std::os::unix::fs::symlink(environment::jars("debezium"), plugins.join("debezium")).unwrap();
    }
    let worker = properties([
        ("bootstrap.servers", brokers),
        ("listeners", &format!("http://{rest}")),
        ("plugin.path", &plugins.to_string_lossy()),
        ("plugin.discovery", "service_load"),
        ("key.converter", STRINGS),
        ("value.converter", STRINGS),
    ]);
    let mode = if plan.exactly_once {
        properties([
            ("exactly.once.source.support", "enabled"),
            ("group.id", &format!("connect-{}", rest.number)),
            ("config.storage.topic", "connect-configs"),
            ("config.storage.replication.factor", "1"),
            ("offset.storage.topic", "connect-offsets"),
            ("offset.storage.partitions", "1"),
            ("offset.storage.replication.factor", "1"),
            ("status.storage.topic", "connect-status"),
            ("status.storage.partitions", "1"),
            ("status.storage.replication.factor", "1"),
        ])
    } else {
        properties([("offset.storage.file.filename", &*dir.join("offsets").to_string_lossy())])
    };
    fs::write(&worker_file, worker + &mode).unwrap();
    fs::write(&connector_file, connector(plan, postgres).to_string()).unwrap();

    let mut command = java(newest_java(), "WARN");
    command.args(["-XX:+UseParallelGC", "-Xmx2g"]);
    if plan.exactly_once {
        command.arg("org.apache.kafka.connect.cli.ConnectDistributed").arg(worker_file);
    } else {
        command.arg("org.apache.kafka.connect.cli.ConnectStandalone").arg(worker_file).arg(&connector_file);
    }
    let process = Process::spawn("Debezium", &mut command, &dir.join("log"), "KILL");
    if plan.exactly_once {
        eventually("Connect takes the connector", async || {
            process.assert_running();
            post(&connector_file, rest).await
        })
        .await;
    }
    eventually("Debezium streams", async || {
        process.assert_running();
        postgres.db().holds("SELECT true FROM pg_stat_replication WHERE state <> 'startup'").await
    })
    .await;
    process
}

async fn post(connector_file: &Path, rest: &Port) -> bool {
    let mut curl = Command::new("curl");
    curl.args(["--fail", "--noproxy", "*", "--header", "Content-Type: application/json", "--data-binary"]);
    curl.arg(format!("@{}", connector_file.display())).arg(format!("http://{rest}/connectors"));
    run(curl).await.status.success()
}
