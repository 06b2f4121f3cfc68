//! The recipes of docs/drivers.md. Each places order 42 and emits its event.

use std::ffi::OsStr;
use std::process::Command;

use outbox_tests::{Database, Port, Postgres, Process, Stack, environment, run, scratch_dir};
use serde_json::json;

use crate::emit::bare;

const ORDERS: &str = "CREATE TABLE orders (id bigint PRIMARY KEY);";

/// The application's role may emit, and nothing more.
async fn shop() -> (Stack, Database) {
    let stack = Stack::start().await;
    stack
        .db
        .run(&format!("{ORDERS} CREATE ROLE app LOGIN IN ROLE outbox_emitter; GRANT INSERT ON orders TO app"))
        .await;
    let app = stack.postgres.database("postgres", "app");
    (stack, app)
}

async fn assert_order_arrives(stack: &Stack) {
    let _relay = stack.relay().spawn();
    stack.drained().await;
    let [record] = &stack.kafka.read(&stack.topic("Order")).await[..] else { panic!("there should be one record") };
    assert_eq!((record.key(), record.json(), record.header("tenant")), ("42", json!({"total": 60000}), Some("a")));
    assert_eq!(stack.db.text("TABLE orders").await, "42");
}

async fn run_in(folder: &str, program: impl AsRef<OsStr>, arguments: &[&str]) {
    let mut command = Command::new(program);
    command.current_dir(environment::driver(folder)).args(arguments);
    command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    run(command).await.success();
}

async fn run_java(class: &str, postgres: &Postgres) {
    let class_path = format!(".:{}/*", environment::jars("drivers").display());
    let url = format!("jdbc:postgresql://{}/postgres?user=app", postgres.port);
    run_in("java", "java", &["-XX:TieredStopAtLevel=1", "-cp", &class_path, class, &url]).await;
}

async fn run_python(arguments: &[&str]) {
    run_in("python", environment::driver("python").join("venv/bin/python"), &[&["recipe.py"], arguments].concat())
        .await;
}

#[tokio::test]
#[ignore = "make test-full"]
async fn jdbc() {
    let (stack, _) = shop().await;
    run_java("Jdbc", &stack.postgres).await;
    assert_order_arrives(&stack).await;
}

#[tokio::test]
#[ignore = "make test-full"]
async fn hibernate_also_into_an_adopted_table_whose_rows_are_deleted() {
    let (stack, _) = shop().await;
    let table = "outboxevent (id text, aggregatetype text, aggregateid text, type text, payload text)";
    stack.db.run(&format!("CREATE TABLE {table}; GRANT INSERT ON outboxevent TO app")).await;
    stack.db.run("SELECT outbox.adopt('outboxevent', delete_rows => true)").await;
    run_java("Hibernate", &stack.postgres).await;
    assert_order_arrives(&stack).await;
    assert_eq!(stack.kafka.read(&stack.topic("Invoice")).await[0].id(), "from-hibernate");
}

#[tokio::test]
#[ignore = "make test-full"]
async fn psycopg() {
    let (stack, app) = shop().await;
    run_python(&[&app.url]).await;
    assert_order_arrives(&stack).await;
}

#[tokio::test]
#[ignore = "make test-full"]
async fn an_applications_test_sees_its_events_with_no_workers_and_no_relay() {
    let (_postgres, db) = bare("UTF8").await;
    db.run(ORDERS).await;
    run_python(&[&db.url, "test"]).await;
    assert_eq!(db.text("SELECT count(*) FROM outbox.events").await, "0");
}

#[tokio::test]
#[ignore = "make test-full"]
async fn node_postgres() {
    let (stack, app) = shop().await;
    run_in("node", "node", &["recipe.js", &app.url]).await;
    assert_order_arrives(&stack).await;
}

#[tokio::test]
#[ignore = "make test-full"]
async fn pgx() {
    let (stack, app) = shop().await;
    run_in("go", environment::driver("go").join("recipe"), &[&app.url]).await;
    assert_order_arrives(&stack).await;
}

async fn place_order(client: &mut tokio_postgres::Client) -> Result<(), tokio_postgres::Error> {
    let (id, payload) = (42_i64, json!({"total": 60000}));
    let transaction = client.transaction().await?;
    transaction.execute("INSERT INTO orders (id) VALUES ($1)", &[&id]).await?;
    let emit = "SELECT outbox.emit('Order', $1::bigint, 'OrderPlaced', $2::json, $3::json)";
    transaction.execute(emit, &[&id, &payload, &json!({"tenant": "a"})]).await?;
    transaction.commit().await
}

#[tokio::test]
async fn tokio_postgres() {
    let (stack, app) = shop().await;
    place_order(&mut *app.connect().await).await.unwrap();
    assert_order_arrives(&stack).await;
}

#[tokio::test]
#[ignore = "make test-full"]
async fn emit_works_through_pgbouncer_and_the_relay_asks_for_a_direct_connection() {
    let (stack, _) = shop().await;
    let (port, dir) = (Port::reserve(), scratch_dir());
    let (server, users) =
        (format!("host=127.0.0.1 port={} dbname=postgres", stack.postgres.port.number), dir.path().join("users"));
    std::fs::write(&users, "\"app\" \"\"\n\"relay\" \"\"\n").unwrap();
    let config = format!(
        "[databases]\npooled = {server} pool_mode=transaction pool_size=1\nroomy = {server} pool_mode=transaction min_pool_size=4\n\
         whole = {server} pool_mode=session\n\
         [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {}\nunix_socket_dir =\nauth_type = trust\nauth_file = {}\n",
        port.number,
        users.display()
    );
    std::fs::write(dir.path().join("pgbouncer.ini"), config).unwrap();
    let mut command = stack.postgres.tool("/usr/sbin/pgbouncer");
    let _pgbouncer =
        Process::spawn("PgBouncer", command.arg(dir.path().join("pgbouncer.ini")), &dir.path().join("log"), "KILL");
    let through = |user: &str, name: &str| Database { url: format!("postgres://{user}@{port}/{name}") };
    outbox_tests::eventually("PgBouncer listens", async || through("app", "pooled").try_connect().await.is_ok()).await;

    // Both clients take turns on one backend.
    let [first, second] = [through("app", "pooled").connect().await, through("app", "pooled").connect().await];
    first.run("SELECT outbox.emit('Cart', 1, 'Filled', '1')").await;
    second.run("BEGIN; SELECT outbox.emit('Cart', 1, 'Filled', '0'); ROLLBACK").await;
    run_python(&[&through("app", "pooled").url]).await;
    second.run("SELECT outbox.emit('Cart', 1, 'Filled', '2')").await;

    for name in ["pooled", "roomy"] {
        let relay = stack.relay().database_url(&through("relay", name).url).args(&["--startup-timeout", "2m"]);
        let complaint = run(relay.command()).await.failure();
        assert!(complaint.contains("needs a direct connection"), "{complaint}");
    }
    let relay = stack.relay().database_url(&through("relay", "whole").url).spawn();
    stack.drained().await;
    relay.terminate().await;
    assert_eq!(
        stack.kafka.read(&stack.topic("Cart")).await.iter().map(|record| record.text()).collect::<Vec<_>>(),
        ["1", "2"]
    );
    assert_order_arrives(&stack).await;
}

#[test]
fn the_manual_shows_the_recipes_that_run() {
    let tests = environment::in_checkout("tests");
    let read = |path: &str| std::fs::read_to_string(tests.join(path)).unwrap();
    let squeezed = |text: &str| text.split_whitespace().collect::<String>();
    let files = ["java/Jdbc.java", "java/Hibernate.java", "python/recipe.py", "node/recipe.js", "go/recipe.go"];
    let sources = files.map(|file| read(&format!("drivers/{file}"))).concat() + &read("tests/integration/drivers.rs");
    let manual = read("../docs/drivers.md");
    let (recipes, _notes) = manual.split_once("## Frameworks").unwrap();
    let blocks: Vec<_> =
        recipes.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap().1).collect();
    assert_eq!(blocks.len(), 7);
    for block in blocks {
        assert!(squeezed(&sources).contains(&squeezed(block)), "{block}");
    }
}
