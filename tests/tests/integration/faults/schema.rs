//! Rules that every table and function keeps, so that the server's own settings cannot hurt it.

use super::*;

/// Under a `FOR ALL TABLES` publication, UPDATE and DELETE fail on a table without one.
#[tokio::test]
async fn every_table_has_a_replica_identity() {
    let stack = Stack::start().await;
    let sql = "SELECT relname FROM pg_class
               WHERE relnamespace = 'outbox'::regnamespace AND relkind = 'r'
                   AND relreplident <> 'f' AND pg_get_replica_identity_index(oid) IS NULL";
    assert_eq!(stack.db.text(sql).await, "");
}

/// A scan that cannot be avoided then looks so costly that PostgreSQL compiles it, at every call.
#[tokio::test]
async fn no_function_forbids_sequential_scans_and_allows_jit() {
    let stack = Stack::start().await;
    let sql =
        "SELECT proname FROM pg_proc WHERE 'enable_seqscan=off' = ANY (proconfig) AND 'jit=off' <> ALL (proconfig)";
    assert_eq!(stack.db.text(sql).await, "");
}
