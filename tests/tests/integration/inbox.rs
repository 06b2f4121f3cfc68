//! `outbox.claim()`, and the upkeep of its ids.

use outbox_tests::{Database, Postgres, PostgresOptions};
use tokio_postgres::error::SqlState;

/// The server, and its database as the superuser and as an application.
pub async fn install(options: PostgresOptions) -> (Postgres, Database, Database) {
    let postgres = options.start().await;
    let (db, app) = (postgres.db(), postgres.database("postgres", "app"));
    db.run("CREATE EXTENSION outbox; CREATE ROLE app LOGIN IN ROLE outbox_emitter").await;
    (postgres, db, app)
}

pub async fn someone_waits_for_a_lock(db: &Database) {
    db.wait_for(
        "SELECT count(*) > 0 FROM pg_locks JOIN pg_stat_activity USING (pid) WHERE NOT granted AND usename = 'app'",
    )
    .await;
}

#[tokio::test]
async fn an_id_is_claimed_once_for_each_consumer() {
    let (_postgres, db, app) = install(Postgres::options().without_preload()).await;
    let claim = async |arguments: &str| app.one::<bool>(&format!("SELECT outbox.claim({arguments})")).await;
    let uuid = "'0192b7a0-0000-7000-8000-000000000001'";
    let long = "(SELECT string_agg(md5(n::text), '') FROM generate_series(1, 1000) n)";
    for (first, again) in [
        (format!("{uuid}::uuid"), format!("{uuid}::varchar")),
        ("42".into(), "'42'".into()),
        ("'a'".into(), "'a'::text".into()),
        ("'A'".into(), "'A'".into()),
        (format!("{long} || 'x'"), format!("{long} || 'x'")),
        (format!("{long} || 'y'"), format!("{long} || 'y'")),
    ] {
        assert!(claim(&format!("'mail', {first}")).await, "{first}");
        assert!(!claim(&format!("'mail', {again}")).await, "{again}");
        assert!(claim(&format!("'billing', {again}")).await, "{again}");
    }
    app.run("SELECT outbox.emit('Mail', 1, 'Sent', '{}', headers => '{}'::jsonb, id => gen_random_uuid())").await;
    app.run("BEGIN; SELECT outbox.claim('mail', 'undone'); ROLLBACK").await;
    app.run("BEGIN; SAVEPOINT s; SELECT outbox.claim('mail', 'undone'); ROLLBACK TO s; COMMIT").await;
    assert!(claim("'mail', 'undone'").await);

    for (arguments, message) in [
        ("NULL, 'a'", "consumer must not be NULL"),
        ("'mail', NULL", "event_id must not be NULL"),
        ("'mail', ''", "event_id must not be empty"),
        ("repeat('x', 201), 'a'", "consumer is too long"),
    ] {
        assert_eq!(app.error(&format!("SELECT outbox.claim({arguments})")).await.message(), message);
    }
    db.run("CREATE ROLE watcher IN ROLE outbox_monitor, outbox_relay").await;
    for (who, sql) in
        [(&app, "SELECT outbox.release_claims('mail')"), (&db, "SET ROLE watcher; SELECT outbox.claim('a', 'b')")]
    {
        assert_eq!(who.error(sql).await.code(), &SqlState::INSUFFICIENT_PRIVILEGE);
    }
}

#[tokio::test]
async fn of_two_concurrent_claims_exactly_one_wins() {
    let (_postgres, db, app) = install(Postgres::options()).await;
    for (end, second_wins) in [("COMMIT", false), ("ROLLBACK", true)] {
        let (first, claim) = (app.connect().await, format!("SELECT outbox.claim('mail', '{end}')"));
        first.run(&format!("BEGIN; {claim}")).await;
        let (won, ()) = tokio::join!(app.one::<bool>(&claim), async {
            someone_waits_for_a_lock(&db).await;
            first.run(end).await;
        });
        assert_eq!(won, second_wins);
    }
}

#[tokio::test]
async fn ids_are_imported_released_and_expired_without_workers() {
    let (postgres, db, app) = install(Postgres::options().without_preload()).await;
    db.run(
        r#"CREATE ROLE operator LOGIN IN ROLE outbox_admin;
           CREATE TABLE secret (id int);
           CREATE TABLE "Seen it" ("Id" bigint, at timestamptz);
           GRANT SELECT ON "Seen it" TO operator;
           INSERT INTO "Seen it" VALUES (1, now() - interval '31 days'), (2, now() - interval '31 days'),
               (3, now() - interval '31 days'), (3, now() - interval '29 days'), (4, NULL), (NULL, now())"#,
    )
    .await;
    let operator = postgres.database("postgres", "operator");
    let import = r#"SELECT outbox.import_claims('mail', '"Seen it"', 'Id', 'at')"#;
    assert_eq!([operator.text(import).await, operator.text(import).await], ["4", "0"]);
    assert_eq!(operator.text(r#"SELECT outbox.import_claims('billing', '"Seen it"', 'Id')"#).await, "4");
    let denied = operator.error("SELECT outbox.import_claims('mail', 'secret', 'id')").await;
    assert_eq!(denied.code(), &SqlState::INSUFFICIENT_PRIVILEGE);

    for expired in ["1", "1", "0"] {
        assert_eq!(app.text("SELECT outbox.expire_claims(1)").await, expired);
    }
    let claim_all = "SELECT outbox.claim('mail', n) FROM generate_series(1, 4) n";
    assert_eq!(app.column::<bool>(claim_all).await, [true, true, false, false]);
    assert_eq!(operator.text("SELECT outbox.release_claim('mail', 1), outbox.release_claim('mail', 9)").await, "t|f");
    assert_eq!(operator.text("SELECT outbox.release_claims('mail', until => now() - interval '1 day')").await, "1");
    assert_eq!(app.column::<bool>(claim_all).await, [true, false, true, false]);
    assert_eq!(operator.text("SELECT outbox.release_claims('mail')").await, "4");
    assert_eq!(operator.text("SELECT consumer, count(*) FROM outbox.claims GROUP BY 1").await, "billing|4");
}

#[tokio::test]
async fn the_keeper_expires_claims_and_passes_over_what_is_locked() {
    let (postgres, db, app) = install(Postgres::options()).await;
    app.run("SELECT count(outbox.claim('mail', n)) FROM generate_series(1, 5000) n").await;
    let holder = db.connect().await;
    holder.run("BEGIN; SELECT outbox.release_claim('mail', 1)").await;
    postgres.set("outbox.claim_retention", "1s").await;
    db.wait_for("SELECT count(*) = 1 FROM outbox.claims").await;
    holder.run("ROLLBACK").await;
    db.wait_for("SELECT count(*) = 0 FROM outbox.claims").await;
}
