//! The roles' rights, read from the catalog so that a new object is covered too. A right that is added on purpose
//! is added to rights.txt and to docs/security.md.

use outbox_tests::{Database, Postgres};
use tokio_postgres::error::SqlState;

const SCHEMAS: &str = "(SELECT oid FROM pg_namespace WHERE nspname LIKE 'outbox%')";
const PINNED: &str = "coalesce('search_path=pg_catalog, pg_temp' = ANY (proconfig), false)";

async fn installed() -> Postgres {
    let postgres = Postgres::start().await;
    postgres.db().run("CREATE EXTENSION outbox").await;
    postgres
}

async fn user(postgres: &Postgres, role: &str) -> Database {
    postgres.db().run(&format!("CREATE ROLE a_{role} LOGIN IN ROLE {role}")).await;
    postgres.database("postgres", &format!("a_{role}"))
}

async fn names(db: &Database, query: &str) -> String {
    db.text(&format!("SELECT string_agg(DISTINCT name::text, ' ' ORDER BY name::text) FROM ({query}) AS found (name)"))
        .await
}

async fn functions(db: &Database, condition: &str) -> String {
    names(db, &format!("SELECT proname FROM pg_proc WHERE pronamespace IN {SCHEMAS} AND {condition}")).await
}

fn may_call(role: &str) -> String {
    format!("has_function_privilege('{role}', oid, 'EXECUTE')")
}

/// A relation's name for the right to read it, and `name:RIGHT` for any other right.
async fn relations(db: &Database, role: &str) -> String {
    let query = format!(
        "SELECT relname || replace(':' || kind, ':SELECT', '')
         FROM pg_class, unnest('{{SELECT, INSERT, UPDATE, DELETE, TRUNCATE, REFERENCES, TRIGGER}}'::text[]) AS kind
         WHERE relnamespace IN {SCHEMAS} AND relkind IN ('r', 'p', 'v', 'm', 'S') AND CASE
             WHEN kind IN ('DELETE', 'TRUNCATE', 'TRIGGER') THEN has_table_privilege('{role}', oid, kind)
             ELSE has_any_column_privilege('{role}', oid, kind) END"
    );
    names(db, &query).await
}

async fn schemas(db: &Database, role: &str, right: &str) -> String {
    let condition = format!("oid IN {SCHEMAS} AND has_schema_privilege('{role}', oid, '{right}')");
    names(db, &format!("SELECT nspname FROM pg_namespace WHERE {condition}")).await
}

#[tokio::test]
async fn each_role_has_exactly_its_rights() {
    let postgres = installed().await;
    let db = postgres.db();
    let mut rights = String::new();
    for role in ["public", "outbox_emitter", "outbox_monitor", "outbox_relay", "outbox_admin", "outbox_trigger"] {
        // What begins with an underscore is listed only where it lends its owner's rights.
        let calls =
            functions(&db, &format!("{} AND (prosecdef OR proname !~ '^_' OR '{role}' = 'public')", may_call(role)))
                .await;
        let (uses, creates) = (schemas(&db, role, "USAGE").await, schemas(&db, role, "CREATE").await);
        let relations = relations(&db, role).await;
        rights += &format!("{role} uses: {uses} creates in: {creates} relations: {relations} calls: {calls}\n");
    }
    // A body in standard SQL is resolved when it is created. The others that are left take names from their caller.
    let resolved_late =
        "prosqlbody IS NULL AND prolang NOT IN (SELECT oid FROM pg_language WHERE lanname IN ('c', 'internal'))";
    rights += &format!(
        "with the caller's search_path: {}",
        functions(&db, &format!("{resolved_late} AND NOT {PINNED}")).await
    );
    let listed = std::fs::read_to_string("tests/integration/secure/rights.txt").unwrap();
    let words = |text: &'_ str| text.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(words(&rights) == words(&listed), "rights.txt differs from:\n{rights}");

    let powers = "rolsuper OR rolcanlogin OR rolcreaterole OR rolcreatedb OR rolreplication OR rolbypassrls
                  OR oid IN (SELECT member FROM pg_auth_members)";
    assert_eq!(
        names(&db, &format!("SELECT rolname FROM pg_roles WHERE rolname LIKE 'outbox%' AND ({powers})")).await,
        ""
    );
}

#[tokio::test]
async fn every_function_with_its_owners_rights_fixes_its_search_path() {
    let postgres = installed().await;
    assert!(functions(&postgres.db(), "prosecdef").await.contains("upload_module"));
    assert_eq!(functions(&postgres.db(), &format!("prosecdef AND NOT {PINNED}")).await, "");
}

#[tokio::test]
async fn the_roles_are_refused_what_is_not_theirs() {
    let postgres = installed().await;
    postgres.db().run("CREATE TABLE salaries AS SELECT 1 AS id, 2 AS amount; CREATE ROLE nothing").await;
    postgres.db().run("SELECT outbox.create_lookup('pay', 'SELECT amount FROM salaries WHERE id = $1')").await;
    let emit = "SELECT outbox.emit('Order', 1, 'Placed', '{}'::jsonb)";
    let lookup = "SELECT outbox_lookups.pay(1)";
    let status = "TABLE outbox.status";
    let statements = [
        emit,
        lookup,
        status,
        "TABLE salaries",
        "TABLE outbox.events",
        "TABLE outbox.dead_letters",
        "TABLE outbox._batches",
        "SELECT outbox.pause()",
        "SELECT outbox.discard_dead_letters()",
        "SELECT outbox.trace('Order', 1)",
        "SELECT outbox.replay('-infinity')",
        "SELECT outbox.erase('Order', 1)",
        "SELECT outbox.purge()",
        "SELECT outbox.capture('salaries')",
        "SELECT outbox.adopt('salaries')",
        "SELECT outbox.retry_saga('a', 'b')",
        "SELECT outbox.upload_module('m', '')",
        "SELECT outbox.create_lookup('all', 'SELECT $1::text')",
        "DELETE FROM outbox._chain",
        "SELECT setval('outbox._stamp', 1)",
        "CREATE FUNCTION outbox.emit(text, integer, text, text) RETURNS text RETURN ''",
    ];
    for (role, allowed) in [
        ("nothing", &[][..]),
        ("outbox_emitter", &[emit]),
        ("outbox_trigger", &[emit]),
        ("outbox_monitor", &[status]),
        ("outbox_relay", &[status, lookup]),
    ] {
        let db = user(&postgres, role).await;
        for statement in statements {
            if allowed.contains(&statement) {
                db.run(statement).await;
            } else {
                assert_eq!(db.error(statement).await.code(), &SqlState::INSUFFICIENT_PRIVILEGE, "{role}: {statement}");
            }
        }
    }
    let borrowed = "SELECT outbox.create_lookup('theirs', 'SELECT amount FROM salaries WHERE id = $1')";
    assert_eq!(user(&postgres, "outbox_admin").await.error(borrowed).await.code(), &SqlState::INSUFFICIENT_PRIVILEGE);
}

#[tokio::test]
async fn a_callers_own_functions_and_tables_shadow_nothing() {
    let postgres = installed().await;
    let admin = user(&postgres, "outbox_admin").await;
    postgres.db().run("GRANT outbox_relay TO a_outbox_admin; CREATE SCHEMA own AUTHORIZATION a_outbox_admin").await;
    let session = admin.connect().await;
    let mut shadows = String::new();
    for (function, result) in [
        ("now()", "timestamptz"),
        ("clock_timestamp()", "timestamptz"),
        ("pg_is_in_recovery()", "boolean"),
        ("pg_backend_pid()", "integer"),
        ("cardinality(bigint[])", "integer"),
        ("sha256(bytea)", "bytea"),
        ("equal(text, text)", "boolean"),
    ] {
        shadows += &format!(
            "CREATE FUNCTION own.{function} RETURNS {result} LANGUAGE plpgsql AS $$BEGIN RAISE 'shadowed'; END$$;"
        );
    }
    session.run(&shadows).await;
    session
        .run(
            "CREATE OPERATOR own.= (FUNCTION = own.equal, LEFTARG = text, RIGHTARG = text);
             CREATE TEMP TABLE pg_class (); CREATE TEMP TABLE pg_proc (); CREATE TEMP TABLE pg_database ();
             CREATE TEMP TABLE _stream (); CREATE TEMP TABLE events (); CREATE TYPE pg_temp.uuid AS ();
             SET search_path = own, pg_temp, pg_catalog",
        )
        .await;
    assert_eq!(session.error("SELECT now()").await.message(), "shadowed");

    for statement in [
        "SELECT outbox.emit('Order', 1, 'Placed', '{}')",
        "TABLE outbox.status",
        "TABLE outbox.dead_letters",
        "TABLE outbox.modules",
        "SELECT outbox.pause(), outbox.resume(), outbox.retry_dead_letters('a'), outbox.discard_dead_letters('Order', 1)",
        "SELECT outbox.trace('Order', 1), outbox.replay('-infinity', dry_run => true), outbox.erase('Order', 2)",
        "TABLE outbox.sagas",
        "SELECT outbox._acquire(gen_random_uuid(), 'name')",
    ] {
        session.run(statement).await;
    }
    assert_eq!(session.error("SELECT outbox.drop_lookup('absent')").await.code(), &SqlState::UNDEFINED_OBJECT);
    assert_eq!(postgres.db().one::<i64>("SELECT count(*) FROM outbox.events").await, 1);
}

#[tokio::test]
async fn a_name_with_quotes_stays_a_name() {
    let postgres = installed().await;
    let admin = user(&postgres, "outbox_admin").await;
    let name = r#"$n$x"(integer); CREATE TABLE public.made (); --'$n$"#;
    for (call, state) in [
        (format!("upload_module({name}, '')"), SqlState::INVALID_NAME),
        (format!("create_lookup({name}, 'SELECT $1::text')"), SqlState::INVALID_NAME),
        (format!("drop_lookup({name})"), SqlState::INVALID_NAME),
        (format!("enable_module({name})"), SqlState::UNDEFINED_OBJECT),
        (format!("drop_module({name})"), SqlState::UNDEFINED_OBJECT),
    ] {
        assert_eq!(admin.error(&format!("SELECT outbox.{call}")).await.code(), &state, "{call}");
    }
    admin.run(&format!("SELECT outbox.emit('Order', {name}::text, {name}, '1', id => {name})")).await;
    assert!(
        admin.holds(&format!("SELECT id = {name} AND aggregate_id = id AND event_type = id FROM outbox.events")).await
    );
    admin.run(&format!("SELECT outbox.replay('-infinity', aggregate_id => {name}::text, event_type => {name})")).await;
    assert_eq!(admin.one::<i64>(&format!("SELECT count(*) FROM outbox.trace('Order', {name}::text)")).await, 2);
    assert_eq!(admin.one::<i64>(&format!("SELECT outbox.erase('Order', {name}::text)")).await, 2);
    assert!(admin.holds("SELECT to_regclass('public.made') IS NULL").await);
}

#[tokio::test]
async fn default_privileges_and_an_open_schema_give_nobody_more() {
    let postgres = Postgres::start().await;
    let (db, role) = (postgres.db(), r#"the "app""#);
    db.run(
        r#"CREATE ROLE "the ""app""";
           CREATE SCHEMA outbox;
           GRANT ALL ON SCHEMA outbox TO PUBLIC;
           ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO "the ""app""", PUBLIC;
           ALTER DEFAULT PRIVILEGES GRANT ALL ON SEQUENCES TO "the ""app""";
           ALTER DEFAULT PRIVILEGES GRANT ALL ON FUNCTIONS TO "the ""app""";
           ALTER DEFAULT PRIVILEGES GRANT ALL ON SCHEMAS TO "the ""app""";
           CREATE EXTENSION outbox;
           SELECT outbox._add_segment()"#,
    )
    .await;
    assert_eq!(relations(&db, role).await, "");
    assert_eq!(functions(&db, &may_call(role)).await, "");
    assert_eq!(schemas(&db, role, "USAGE, CREATE").await, "");
}
