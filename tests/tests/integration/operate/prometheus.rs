//! The files in monitoring/, against a real Prometheus.

use std::process::Command;

use outbox_tests::environment::in_checkout;
use outbox_tests::{Endpoint, Process, Stack, environment, eventually, run, scratch_dir};
use serde_json::{Value, json};

use super::user_with;

async fn promtool(arguments: &[&str]) -> String {
    let mut command = Command::new(environment::prometheus_bin().join("promtool"));
    command.args(arguments).current_dir(in_checkout("monitoring"));
    run(command).await.success()
}

#[tokio::test]
async fn alerts_fire_at_their_thresholds() {
    promtool(&["test", "rules", "alerts.test.yml"]).await;
}

#[tokio::test]
async fn every_query_of_the_dashboard_and_the_alerts_finds_data() {
    let stack = Stack::start().await;
    stack.upload_module("puppet", "puppet").await;
    stack.db.run("SELECT outbox.create_lookup('echo', 'SELECT $1::text AS key'), outbox.enable_module('puppet')").await;
    stack.db.run(r#"SELECT outbox.emit('Order', 1, 'Lookup', '{"name": "echo", "text": "a"}')"#).await;
    let (relay_endpoint, endpoint) = (Endpoint::reserve(), Endpoint::reserve());
    let _relay = stack.relay().args(&["--listen", &relay_endpoint.address()]).spawn();

    let dir = scratch_dir();
    let config = json!({
        "global": {"scrape_interval": "1s"},
        "scrape_configs": [{"job_name": "outbox", "static_configs": [{"targets": [relay_endpoint.address()]}]}],
    });
    std::fs::write(dir.path().join("prometheus.yml"), config.to_string()).unwrap();
    let mut command = Command::new(environment::prometheus_bin().join("prometheus"));
    command.current_dir(dir.path()).args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"]);
    command.arg(format!("--web.listen-address={}", endpoint.address()));
    let _prometheus = Process::spawn("Prometheus", &mut command, &dir.path().join("log"), "KILL");

    let read = |path| std::fs::read_to_string(in_checkout(path)).unwrap();
    let (dashboard, alerts) = (read("monitoring/dashboard.json"), read("monitoring/alerts.yml"));
    let dashboard: Value = serde_json::from_str(&dashboard).unwrap();
    let targets = dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let queries = targets.map(|target| target["expr"].as_str().unwrap());
    let words = alerts.split(|character: char| !character.is_ascii_alphabetic() && character != '_');
    for query in queries.chain(words.filter(|word| word.starts_with("outbox_"))) {
        let query = query.replace("$job", "outbox").replace("$__rate_interval", "1m");
        let escaped: String = query.bytes().map(|byte| format!("%{byte:02x}")).collect();
        eventually(&format!("{query} has a result"), async || {
            let (code, body) = endpoint.get(&format!("/api/v1/query?query={escaped}")).await;
            assert_ne!(code, 400, "{query}: {body}");
            code == 200 && serde_json::from_str::<Value>(&body).unwrap()["data"]["result"][0].is_object()
        })
        .await;
    }

    let manual = read("docs/operating.md");
    let (_, metrics) = relay_endpoint.get("/metrics").await;
    for name in metrics.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
        assert!(manual.contains(&format!("`{name}")), "docs/operating.md lacks {name}");
    }
    let exporter_query =
        manual.split("```").find(|block| block.contains("AS flowing")).unwrap().trim_start_matches("sql");
    assert_eq!(user_with(&stack, "outbox_monitor").await.rows(exporter_query).await.len(), 1);
}
