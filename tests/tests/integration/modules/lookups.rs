use outbox_tests::{Isolation, Link, Proxy, Stack, eventually};
use serde_json::{Value, json};

use super::{assert_contains, assert_failed, emit, reports, sample, stack_with, wait_for_problem};

/// `clerk` may read `shop.customers` and nothing else. The relay may read neither table.
async fn shop() -> Stack {
    let stack = stack_with("puppet", "").await;
    stack
        .db
        .run(
            "CREATE SCHEMA shop;
             CREATE TABLE shop.customers AS SELECT 7::bigint AS id, 'Ada' AS name, 12345678901234567890.10 AS credit;
             CREATE TABLE shop.salaries (id int);
             CREATE ROLE clerk IN ROLE outbox_admin;
             GRANT USAGE ON SCHEMA shop TO clerk;
             GRANT SELECT ON shop.customers TO clerk",
        )
        .await;
    stack
}

fn as_clerk(name: &str, query: &str, options: &str) -> String {
    format!("SET ROLE clerk; SET search_path = shop; SELECT outbox.create_lookup('{name}', $q${query}$q${options})")
}

fn request(name: &str, key: &str) -> Value {
    json!({"name": name, "text": key})
}

async fn look_up(stack: &Stack, name: &str, key: &str) -> String {
    let id = emit(stack, "1", "Lookup", request(name, key)).await;
    stack.delivered().await.iter().find(|record| record.id() == id).unwrap().text().to_owned()
}

#[tokio::test]
async fn a_lookup_binds_its_key_and_runs_as_its_creator() {
    let stack = shop().await;
    let by_id = "SELECT name, credit, current_user AS who FROM customers WHERE id = $1; \r\n";
    stack.db.run(&as_clerk("by_id", by_id, "")).await;
    stack.db.run(&as_clerk("By-Name", "SELECT id FROM customers WHERE name = $1 -- a comment", "")).await;
    let _relay = stack.relay().spawn();

    assert_eq!(look_up(&stack, "by_id", "7").await, r#"{"name":"Ada","credit":12345678901234567890.10,"who":"clerk"}"#);
    assert_eq!(look_up(&stack, "by_id", "8").await, "null");
    assert_eq!(look_up(&stack, "By-Name", "Ada").await, r#"{"id":7}"#);
    assert_eq!(look_up(&stack, "By-Name", "' OR true --").await, "null");
    let listed = stack.db.text("SELECT name, key_type, owner FROM outbox.lookups ORDER BY 1").await;
    assert_eq!(listed, "By-Name|text|clerk\nby_id|bigint|clerk");
    let outsider = stack.db.error("SET ROLE outbox_emitter; SELECT outbox_lookups.by_id(7)").await;
    assert_eq!(outsider.code().code(), "42501");
}

#[tokio::test]
async fn a_query_that_cannot_work_is_refused_when_it_is_declared() {
    let stack = shop().await;
    let session = stack.db.connect().await;
    for (query, options, code) in [
        ("SELECT * FROM salaries WHERE id = $1", "", "42501"),
        ("SELECT * FROM missing WHERE id = $1", "", "42P01"),
        ("SELECT * FROM customers", "", "22023"),
        ("SELECT * FROM customers WHERE id = $1 AND name = $2", "", "22023"),
        ("DELETE FROM customers WHERE id = $1 RETURNING *", "", "42601"),
        ("WITH d AS (DELETE FROM customers WHERE id = $1 RETURNING *) TABLE d", "", "0A000"),
        ("SELECT $1", ", ttl => '-1 second'", "22023"),
        ("SELECT $1", ", timeout => NULL", "22023"),
    ] {
        assert_eq!(session.error(&as_clerk("l", query, options)).await.code().code(), code, "{query}");
    }
    session.run(&as_clerk("l", "SELECT $1", "")).await;
    session.run("SELECT outbox.drop_lookup('l')").await;
    assert_eq!(session.error("SELECT outbox.drop_lookup('l')").await.code().code(), "42704");
}

#[tokio::test]
async fn rows_are_cached_until_their_ttl_or_a_change() {
    let stack = shop().await;
    let query = "SELECT name FROM customers WHERE id = $1";
    for (name, ttl) in [("long", "1 hour"), ("short", "1 second"), ("never", "0")] {
        stack.db.run(&as_clerk(name, query, &format!(", ttl => '{ttl}'"))).await;
    }
    let _relay = stack.relay().spawn();
    let (ada, bob) = (r#"{"name":"Ada"}"#, r#"{"name":"Bob"}"#);
    for name in ["long", "short", "never"] {
        assert_eq!(look_up(&stack, name, "7").await, ada);
    }
    stack.db.run("UPDATE shop.customers SET name = 'Bob'").await;
    assert_eq!(look_up(&stack, "never", "7").await, bob);
    eventually("the short ttl ends", async || look_up(&stack, "short", "7").await == bob).await;
    assert_eq!(look_up(&stack, "long", "7").await, ada);
    stack.db.run(&as_clerk("long", query, "")).await;
    assert_eq!(look_up(&stack, "long", "7").await, bob);
}

#[tokio::test]
async fn a_row_that_does_not_fit_the_cache_is_not_kept() {
    let stack = shop().await;
    stack.db.run(&as_clerk("fresh", "SELECT gen_random_uuid(), repeat($1, 2000)", ", ttl => '1 hour'")).await;
    for (cache, distinct) in [("1MiB", 1), ("1KiB", 2)] {
        // The cache evicts in rounds of some dozens of operations.
        let samples = [1, 100].map(|n| sample("Lookup", json!({"name": "fresh", "text": "x", "n": n})));
        let mut rows = reports("puppet", samples, &["--database-url", &stack.db.url, "--lookup-cache", cache])
            .await
            .map(|report| report["records"][0]["value"].as_str().unwrap().to_owned())
            .to_vec();
        rows.dedup();
        assert_eq!(rows.len(), distinct, "{cache}");
    }
}

#[tokio::test]
async fn what_a_key_can_cause_fails_its_event_alone() {
    let stack = shop().await;
    stack
        .db
        .run(
            "CREATE FUNCTION shop.write(int) RETURNS int LANGUAGE sql AS 'INSERT INTO shop.salaries VALUES (1) RETURNING 1';
             SELECT outbox.create_lookup('writes', 'SELECT shop.write($1)');
             SELECT outbox.create_lookup('slow', 'SELECT pg_sleep($1)', timeout => '50 milliseconds');
             SELECT outbox.create_lookup('wide', 'SELECT repeat(''x'', $1)', timeout => '1 minute')",
        )
        .await;
    let samples = [
        request("writes", "1"),
        request("slow", "60"),
        request("wide", "many"),
        request("wide", "1\0"),
        request("wide", "2000000"),
        request("missing", "1"),
        json!({"name": "wide", "text": "1", "n": 4}),
        json!({"name": "wide", "text": "1", "n": 3}),
    ];
    let arguments = ["--database-url", &stack.db.url, "--module-output=1MiB", "--module-lookups=3"];
    let [failed @ .., last] = reports("puppet", samples.map(|payload| sample("Lookup", payload)), &arguments).await;
    let causes = [
        "lookup writes failed: cannot execute INSERT in a read-only transaction",
        "lookup slow failed: canceling statement due to statement timeout",
        "lookup wide failed: invalid input syntax for type integer",
        "lookup wide failed: invalid byte sequence",
        "lookup wide failed: its row is larger than --module-output",
        "lookup \"missing\" does not exist",
        "made more than 3 lookups",
    ];
    for (report, cause) in failed.iter().zip(causes) {
        assert_failed(report, cause);
        assert!(report["error"].as_str().unwrap().starts_with(cause), "it would wait: {report}");
    }
    assert_eq!(last["records"][0]["value"], r#"{"repeat":"x"}"#);
}

#[tokio::test]
async fn an_event_waits_through_whatever_is_not_its_fault() {
    let stack = shop().await;
    stack.db.run(&as_clerk("name", "SELECT name FROM customers WHERE id = $1", ", ttl => '0'")).await;
    let proxy = Proxy::to(&stack.postgres.port).await;
    let _relay = stack.relay().database_url(&format!("postgres://relay@{}/postgres", proxy.port)).spawn();
    assert_contains(&look_up(&stack, "name", "7").await, "Ada");

    let session = stack.db.connect().await;
    let cut_off = "ALTER ROLE relay NOLOGIN;
                   SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'relay' AND query = 'ROLLBACK'";
    let faults = [
        ("BEGIN; LOCK shop.customers", "lock timeout", "COMMIT"),
        ("REVOKE SELECT ON shop.customers FROM clerk", "permission denied", "GRANT SELECT ON shop.customers TO clerk"),
        ("ALTER TABLE shop.customers RENAME TO gone", "does not exist", "ALTER TABLE shop.gone RENAME TO customers"),
        (cut_off, "not permitted to log in", "ALTER ROLE relay LOGIN"),
    ];
    for (done, (fault, problem, remedy)) in (1..).zip(faults) {
        session.run(fault).await;
        emit(&stack, "1", "Lookup", request("name", "7")).await;
        wait_for_problem(&stack, &format!("lookup name failed: %{problem}")).await;
        assert_eq!(stack.records(Isolation::ReadUncommitted).await.len(), done);
        session.run(remedy).await;
        stack.drained().await;
    }

    // The network fails in the middle of a lookup.
    session.run("BEGIN; LOCK shop.customers").await;
    emit(&stack, "1", "Lookup", request("name", "7")).await;
    stack.db.wait_for("SELECT true FROM pg_stat_activity WHERE usename = 'relay' AND wait_event = 'relation'").await;
    proxy.set(Link::Cut);
    stack.db.wait_for("SELECT count(*) = 0 FROM pg_stat_activity WHERE usename = 'relay'").await;
    session.run("COMMIT").await;
    proxy.set(Link::Up);

    let records = stack.delivered().await;
    assert_eq!(records.iter().filter(|record| record.text() == r#"{"name":"Ada"}"#).count(), faults.len() + 2);
    assert_eq!(stack.db.text("SELECT count(*) FROM outbox.dead_letters").await, "0");
}
