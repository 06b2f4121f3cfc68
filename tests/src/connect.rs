//! Kafka Connect with Debezium's PostgreSQL connector.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use crate::{Database, Port, Postgres, Process, environment, eventually, java, properties, run};

const STRINGS: &str = "org.apache.kafka.connect.storage.StringConverter";

/// A worker whose converters default to strings. Started again with the same folder and port, it resumes.
pub struct Connect<'a> {
    pub brokers: &'a str,
    pub rest: &'a Port,
    pub dir: &'a Path,
    pub java: PathBuf,
    pub jvm: &'a [&'a str],
    /// It needs Connect's distributed mode; otherwise the worker runs standalone.
    pub exactly_once: bool,
    pub settings: &'a [(&'a str, &'a str)],
}

impl Connect<'_> {
    /// The config of an outbox router on `public.outboxevent`, to be amended.
    pub fn outbox_router(postgres: &Postgres, user: &str) -> Value {
        json!({
            "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
            "plugin.name": "pgoutput",
            "database.hostname": "127.0.0.1",
            "database.port": postgres.port.number.to_string(),
            "database.user": user,
            "database.password": "none",
            "database.dbname": "postgres",
            "topic.prefix": "shop",
            "snapshot.mode": "no_data",
            "table.include.list": "public.outboxevent",
            "publication.autocreate.mode": "filtered",
            "transforms": "outbox",
            "transforms.outbox.type": "io.debezium.transforms.outbox.EventRouter",
        })
    }

    pub fn worker_file(&self) -> PathBuf {
        self.dir.join("worker.properties")
    }

    /// Each connector is a `name` and a `config`. Returns once all of them stream from `db`'s server.
    pub async fn start(&self, connectors: &[Value], db: &Database) -> Process {
        self.write_worker_file();
        let write = |(index, connector): (usize, &Value)| {
            let file = self.dir.join(format!("connector-{index}.json"));
            fs::write(&file, connector.to_string()).unwrap();
            file
        };
        let files: Vec<PathBuf> = connectors.iter().enumerate().map(write).collect();

        let mut command = java(&self.java, "WARN");
        command.args(self.jvm);
        if self.exactly_once {
            command.arg("org.apache.kafka.connect.cli.ConnectDistributed").arg(self.worker_file());
        } else {
            command.arg("org.apache.kafka.connect.cli.ConnectStandalone").arg(self.worker_file()).args(&files);
        }
        let process = Process::spawn("Debezium", &mut command, &self.dir.join("log"), "KILL");
        for file in files.iter().filter(|_| self.exactly_once) {
            eventually("Connect takes the connector", async || {
                process.assert_running();
                self.post(file).await
            })
            .await;
        }
        for count in 1..=files.len() {
            eventually("Debezium streams", async || {
                process.assert_running();
                db.holds(&format!("SELECT count(*) >= {count} FROM pg_stat_replication WHERE state <> 'startup'")).await
            })
            .await;
        }
        process
    }

    fn write_worker_file(&self) {
        let Self { brokers, rest, dir, .. } = *self;
        let plugins = dir.join("plugins");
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
        let mode = if self.exactly_once {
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
        fs::write(self.worker_file(), worker + &mode + &properties(self.settings.iter().copied())).unwrap();
    }

    async fn post(&self, connector_file: &Path) -> bool {
        let mut curl = Command::new("curl");
        curl.args(["--fail", "--noproxy", "*", "--header", "Content-Type: application/json", "--data-binary"]);
        curl.arg(format!("@{}", connector_file.display())).arg(format!("http://{}/connectors", self.rest));
        run(curl).await.status.success()
    }
}
