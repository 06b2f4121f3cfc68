//! Runs each page's SQL and shell blocks in order, in a database of its own.

use std::fs;
use std::path::Path;
use std::process::Command;

use outbox_tests::environment::{self, in_checkout};
use outbox_tests::{Database, Relay, Stack, run};

use super::pages;

/// What the pages take for granted.
const APPLICATION: &str = "
    CREATE TABLE orders (id bigint PRIMARY KEY, customer text, total bigint, state text, card_number text);
    CREATE TABLE customers (id text PRIMARY KEY, name text, tier text);
    CREATE TABLE processed_messages (message_id uuid, processed_at timestamptz);
    CREATE TABLE outboxevent (id uuid PRIMARY KEY, aggregatetype text, aggregateid text, type text, payload jsonb);
    CREATE TABLE outbox_events (LIKE outboxevent INCLUDING ALL, status text, created_at timestamptz);
    CREATE PUBLICATION dbz_publication FOR TABLE outboxevent";

/// Blocks that need more than this test has, by how they start.
const NOT_RUN_HERE: [&str; 6] = [
    // The tutorial's own test in `modules::commands` runs these two.
    "outbox module new",
    "cargo test
outbox module test",
    // `make test-languages`, `secure::kafka` and `make test-cargo-installs` take the same steps.
    "jco componentize",
    "allow() {",
    "cargo install",
    // These change the machine. `make test-packages` runs the packages' files.
    "sudo ",
];

struct Reader<'a> {
    stack: &'a Stack,
    db: Database,
}

impl Reader<'_> {
    async fn sql(&self, block: &str) {
        let wasm = self.stack.postgres.dir().join("redact.wasm");
        fs::copy(environment::module("redact"), &wasm).unwrap();
        let block = block.replace("/tmp/redact.wasm", wasm.to_str().unwrap());
        let block = block.replace(
            "saga_reply('0192b7a0-6c1e-7d3a-9b52-3f0e5c1a2b4d'",
            "saga_reply((SELECT command_id FROM outbox.sagas)",
        );
        if !block.contains("CREATE EXTENSION") {
            self.db.run("CREATE EXTENSION IF NOT EXISTS outbox").await;
        }
        self.db.run(&block.replace("ROLE relay", "ROLE another_relay")).await;
    }

    async fn shell(&self, block: &str) {
        if block.starts_with("outbox") {
            self.db.run("CREATE EXTENSION IF NOT EXISTS outbox").await;
        }
        // The pages' hosts and files stand for the reader's.
        let word = |word: &str| match word {
            "kafka:9092" => self.stack.kafka.address(),
            "/run/secrets/database" => "password".to_owned(),
            _ if word.contains("postgres://") => self.db.url.clone(),
            _ => word.to_owned(),
        };
        let lines = block.lines().map(|line| line.split(' ').map(word).collect::<Vec<_>>().join(" ") + "\n");
        let script: String = lines.collect();
        if script.starts_with("outbox relay") {
            let relay = Relay::spawn(self.bash(&format!("exec {script}")));
            relay.wait_for_log("delivering the stream").await;
            assert!(relay.terminate().await.success());
        } else {
            run(self.bash(&script)).await.success();
        }
    }

    /// make only says what it would do, since this test runs under it.
    fn bash(&self, script: &str) -> Command {
        let checkout = in_checkout("");
        let mut bash = Command::new("bash");
        bash.args(["-ec", &format!("make() {{ command make -n -C {checkout:?} \"$@\"; }}\n{script}")]);
        let programs = environment::relay_binary().with_file_name("");
        bash.env_clear().env("PATH", format!("{}:/usr/bin:/bin", programs.display()));
        bash.env("OUTBOX_DATABASE_URL", &self.db.url).env("OUTBOX_BROKERS", self.stack.kafka.address());
        bash.env("OUTBOX_TOPIC", self.stack.topic("{aggregate_type}")).current_dir(self.stack.postgres.dir());
        bash
    }
}

fn write_readers_files(dir: &Path) {
    fs::copy(in_checkout("tests/fixtures/debezium/strings/connector.json"), dir.join("connector.json")).unwrap();
    fs::write(dir.join("worker.properties"), "bootstrap.servers=kafka:9092\n").unwrap();
    fs::write(dir.join("password"), "unused\n").unwrap();
}

#[tokio::test]
async fn every_sql_and_shell_block_runs() {
    let stack = Stack::start().await;
    stack.db.run("CREATE ROLE shop").await;
    write_readers_files(stack.postgres.dir());
    let mut ran = 0;
    for (path, text) in pages() {
        let reader = Reader { stack: &stack, db: stack.postgres.create_database("page").await };
        reader.db.run(APPLICATION).await;
        for (language, block) in text.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap()) {
            println!("{path}:\n{block}");
            match language {
                _ if NOT_RUN_HERE.iter().any(|start| block.starts_with(start)) => continue,
                "sql" => reader.sql(block).await,
                "sh" => reader.shell(block).await,
                _ => continue,
            }
            ran += 1;
        }
        stack.db.run("DROP DATABASE page WITH (FORCE)").await;
    }
    assert!(ran > 25, "only {ran} blocks were found");
}
