use std::fs;

use outbox_tests::{Finished, Stack, environment, outbox, run, scratch_dir};
use serde_json::{Value, json};

use super::{assert_contains, emit, module_test, reports, sample, stack_with};

const MANUAL: &str = include_str!("../../../../docs/modules.md");

#[tokio::test]
async fn the_tutorial_leads_from_a_new_project_to_records_in_kafka() {
    let stack = Stack::start().await;
    let _relay = stack.relay().spawn();
    let tutorial = MANUAL.split("\n## ").find(|section| section.starts_with("Tutorial")).unwrap();
    let script = tutorial.split("```").skip(1).step_by(2).map(|block| match block.split_once('\n').unwrap() {
        ("sh", commands) => commands.to_owned(),
        // The template must work as it is, before the reader replaces it.
        ("rust", code) => format!("cargo test\ncat > src/lib.rs <<'END'\n{code}END\n"),
        ("sql", sql) => format!("psql -X -v ON_ERROR_STOP=1 \"$OUTBOX_DATABASE_URL\" <<'END'\n{sql}END\n"),
        (other, _) => panic!("the tutorial has a block of {other}"),
    });

    let dir = scratch_dir();
    let binaries = environment::relay_binary().parent().unwrap().to_owned();
    let psql = environment::postgres_bin(environment::major());
    let mut shell = std::process::Command::new("sh");
    shell.args(["-ec", &script.collect::<String>()]).current_dir(&dir);
    shell
        .env_clear()
        .envs(std::env::vars().filter(|(name, _)| !name.starts_with("OUTBOX_") && !name.starts_with("PG")));
    shell.env("PATH", format!("{}:{}:{}", binaries.display(), psql.display(), std::env::var("PATH").unwrap()));
    shell.env("OUTBOX_DATABASE_URL", &stack.db.url);
    // Where make has already built the SDK's dependencies, and as it built them.
    shell.env("CARGO_TARGET_DIR", binaries.with_file_name("guest")).env("CARGO_PROFILE_DEV_DEBUG", "false");
    let output = run(shell).await.success();
    assert_contains(&output, "a_large_order_is_marked ... ok");
    assert_contains(&output, "-> outbox.event.Order.large");
    assert_contains(&output, "Enabled large-orders version 1 at step 1, for Order.");

    let [small, large] = stack.delivered().await.try_into().unwrap();
    assert_eq!((small.key(), small.header("priority"), &small.topic), ("41", None, &stack.topic("Order")));
    assert_eq!(
        (large.key(), large.header("priority"), &large.topic),
        ("42", Some("high"), &stack.topic("Order.large"))
    );
}

#[tokio::test]
async fn new_and_build_name_what_is_wrong() {
    let dir = scratch_dir();
    let in_dir = async |arguments: &[&str]| {
        let mut command = outbox(arguments);
        command.current_dir(&dir);
        run(command).await
    };
    assert_contains(&in_dir(&["module", "new", "my module"]).await.failure(), "cannot name a module");
    assert_contains(&in_dir(&["module", "build"]).await.failure(), "has no Cargo.toml");
    in_dir(&["module", "new", "mine"]).await.success();
    fs::write(dir.path().join("mine/src/lib.rs"), "// my work").unwrap();
    assert_contains(&in_dir(&["module", "new", "mine"]).await.failure(), "already exists");
    assert_eq!(fs::read_to_string(dir.path().join("mine/src/lib.rs")).unwrap(), "// my work");
}

#[tokio::test]
async fn an_admin_uploads_lists_goes_back_and_disables() {
    let stack = Stack::start().await;
    stack.db.run("CREATE ROLE ada LOGIN IN ROLE outbox_admin").await;
    let url = stack.postgres.database("postgres", "ada").url;
    let module = async |arguments: &[&str]| -> Finished {
        run(outbox(&[&["module"], arguments, &["--database-url", &url]].concat())).await
    };
    let chain =
        async || stack.db.text("SELECT name, version, aggregate_types, config FROM outbox.modules WHERE enabled").await;
    let wasm = environment::module("redact");
    let wasm = wasm.to_str().unwrap();

    assert_contains(&module(&["upload", wasm]).await.failure(), "missing field `fields`");
    assert_contains(&module(&["upload", "Cargo.toml"]).await.failure(), "magic number");
    assert_contains(&module(&["list"]).await.success(), "No module");

    module(&["upload", wasm, "--module-config", r#"{"fields": ["a"]}"#, "--aggregate-types", "A,B"]).await.success();
    module(&["upload", wasm]).await.success();
    assert_contains(&module(&["upload", wasm, "--no-enable"]).await.success(), "version 3");
    assert_eq!(chain().await, r#"redact|2|{A,B}|{"fields": ["a"]}"#);
    let list = module(&["list"]).await.success();
    let rows: Vec<_> = list.lines().map(|line| line.split_whitespace().take(3).collect::<Vec<_>>().join(" ")).collect();
    assert_eq!(rows, ["NAME VERSION STEP", "redact 2 1", "redact 3 -", "redact 1 -"]);

    assert_contains(&module(&["enable", "redact", "4"]).await.failure(), "has no version 4");
    assert_contains(&module(&["enable", "redact", "--module-config", "[]"]).await.failure(), "refused its config");
    module(&["enable", "redact", "1", "--aggregate-types", "*"]).await.success();
    assert_eq!(chain().await, r#"redact|1||{"fields": ["a"]}"#);
    module(&["disable", "redact"]).await.success();
    assert_eq!(chain().await, "");
}

#[tokio::test]
async fn test_takes_recent_events_and_dead_letters_from_the_database() {
    let stack = stack_with("puppet", "").await;
    stack.db.run("CREATE ROLE ada LOGIN IN ROLE outbox_admin").await;
    let url = stack.postgres.database("postgres", "ada").url;
    let poison = emit(&stack, "1", "Panic", json!({"text": "boom"})).await;
    stack.db.run(r"SELECT outbox.emit_bytes('Order', 2, 'Binary', '\x00ff')").await;
    stack.db.run("SELECT outbox.emit_tombstone('Order', 3, 'Deleted')").await;
    stack.db.run(r#"SELECT outbox.emit('Order', 4, 'Plain', '{"n":  1.10}')"#).await;

    let recent = module_test("route_by_type", &["--database-url", &url, "--recent", "3", "--json"]).await.success();
    let value = |line| serde_json::from_str::<Value>(line).unwrap()["records"][0]["value"].take();
    let values: Value = recent.lines().map(value).collect();
    assert_eq!(values, json!([{"base64": "AP8="}, null, r#"{"n":  1.10}"#]));

    let _relay = stack.relay().spawn();
    stack.drained().await;
    let letter = ["--database-url", &url, "--dead-letter", &poison];
    assert_contains(&module_test("puppet", &letter).await.stdout, ": boom");
    let mended = module_test("puppet", &[&letter[..], &["--module-config", r#"{"obey": false}"#]].concat()).await;
    assert_contains(&mended.success(), &format!("header  id: {poison}"));
    let missing = module_test("puppet", &["--database-url", &url, "--dead-letter", "x"]).await;
    assert_contains(&missing.failure(), "no dead letter has the id");
}

#[tokio::test]
async fn test_reads_files_as_people_save_them_and_needs_no_database() {
    let dir = scratch_dir();
    let path = |name: &str| dir.path().join(name).to_str().unwrap().to_owned();
    let (events, lookups) = (path("events.jsonl"), path("lookups.json"));
    fs::write(&lookups, "\u{feff}{\"customer\": {\"7\": {\"name\": \"Zoë\"}}}").unwrap();
    let text = format!("\u{feff}{0}\r\n\r\n{0}\r\n", sample("Placed", json!({"customer_id": 7})));
    for bytes in [text.clone().into_bytes(), text.encode_utf16().flat_map(u16::to_le_bytes).collect()] {
        fs::write(&events, bytes).unwrap();
        let output = module_test("enrich", &["--events", &events, "--lookups", &lookups]).await.success();
        assert_eq!(output.matches(r#"{"customer_id":7,"customer":{"name":"Zoë"}}"#).count(), 2, "{output}");
    }
    fs::write(&events, format!("{}\n{{oops}}", sample("Placed", json!({})))).unwrap();
    assert_contains(&module_test("enrich", &["--events", &events]).await.failure(), "line 2");

    let [report] = reports("puppet", [sample("Log", json!({"n": 1, "text": "hello"}))], &[]).await;
    assert_eq!(report["log"], json!(["info: hello 0"]));
}
