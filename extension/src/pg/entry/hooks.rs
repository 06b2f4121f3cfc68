//! PostgreSQL's callbacks for transactions, cache invalidation and utility statements.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_void};
use std::ptr::null_mut;
use std::time::Duration;

use pgrx::pg_sys::{self, Datum, NodeTag, Oid, SubXactEvent, XactEvent};
use pgrx::{PgList, pg_guard};

use crate::emit::{self, transaction};
use crate::pg::{self, catalog};
use crate::registry::{Database, Registry};

unsafe extern "C" {
    safe fn kill(pid: i32, signal: i32) -> i32;
}

thread_local! {
    static NEXT_UTILITY_HOOK: Cell<pg_sys::ProcessUtility_hook_type> = const { Cell::new(None) };
}

pub(super) fn install_for_emit() {
    // SAFETY: The callbacks are guarded, and the library is never unloaded.
    unsafe {
        pg_sys::RegisterXactCallback(Some(on_transaction), null_mut());
        pg_sys::RegisterSubXactCallback(Some(on_subtransaction), null_mut());
        pg_sys::CacheRegisterRelcacheCallback(Some(on_relation_change), Datum::null());
    }
}

pub(super) fn install_for_workers() {
    // SAFETY: A plain global. The hook that was there is called in turn.
    unsafe {
        NEXT_UTILITY_HOOK.set(pg_sys::ProcessUtility_hook);
        pg_sys::ProcessUtility_hook = Some(on_utility);
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn on_transaction(event: XactEvent::Type, _argument: *mut c_void) {
    match event {
        XactEvent::XACT_EVENT_PRE_COMMIT | XactEvent::XACT_EVENT_PRE_PREPARE => transaction::stamp(),
        XactEvent::XACT_EVENT_COMMIT => transaction::ended(true),
        XactEvent::XACT_EVENT_ABORT | XactEvent::XACT_EVENT_PREPARE => transaction::ended(false),
        _ => {}
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn on_subtransaction(
    event: SubXactEvent::Type,
    subtransaction: pg_sys::SubTransactionId,
    parent: pg_sys::SubTransactionId,
    _argument: *mut c_void,
) {
    match event {
        SubXactEvent::SUBXACT_EVENT_COMMIT_SUB => transaction::subtransaction_committed(subtransaction, parent),
        SubXactEvent::SUBXACT_EVENT_ABORT_SUB => transaction::subtransaction_aborted(subtransaction),
        _ => {}
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn on_relation_change(_argument: Datum, relation: Oid) {
    emit::relation_changed(relation);
}

#[pg_guard]
#[allow(clippy::too_many_arguments, reason = "PostgreSQL's signature")]
unsafe extern "C-unwind" fn on_utility(
    plan: *mut pg_sys::PlannedStmt,
    text: *const c_char,
    read_only_tree: bool,
    context: pg_sys::ProcessUtilityContext::Type,
    parameters: pg_sys::ParamListInfo,
    environment: *mut pg_sys::QueryEnvironment,
    receiver: *mut pg_sys::DestReceiver,
    completion: *mut pg_sys::QueryCompletion,
) {
    // SAFETY: The arguments are PostgreSQL's own, and each node is read as what its tag says.
    unsafe {
        let statement = (*plan).utilityStmt;
        let tag = (*statement).type_;
        let commits_prepared = tag == NodeTag::T_TransactionStmt
            && (*statement.cast::<pg_sys::TransactionStmt>()).kind
                == pg_sys::TransactionStmtKind::TRANS_STMT_COMMIT_PREPARED;
        if let Some(name) = database_to_vacate(statement) {
            vacate(name);
        }
        match NEXT_UTILITY_HOOK.get() {
            Some(next) => pg_sys::ffi::pg_guard_ffi_boundary(|| {
                next(plan, text, read_only_tree, context, parameters, environment, receiver, completion);
            }),
            None => pg_sys::standard_ProcessUtility(
                plan,
                text,
                read_only_tree,
                context,
                parameters,
                environment,
                receiver,
                completion,
            ),
        }
        if tag == NodeTag::T_CreatedbStmt {
            transaction::wake_launcher_at_commit(None);
        } else if commits_prepared && let Some(database) = Database::current() {
            database.wake_reader();
        }
    }
}

/// The database that the statement needs to have no sessions.
///
/// # Safety
/// The statement must be a valid node that outlives `'a`.
unsafe fn database_to_vacate<'a>(statement: *mut pg_sys::Node) -> Option<&'a CStr> {
    // SAFETY: Each node is read as what its tag says, and the options are lists of DefElem.
    unsafe {
        let option = |options: *mut pg_sys::List, name: &CStr| {
            let options = PgList::<pg_sys::DefElem>::from_pg(options);
            options.iter_ptr().find(|&option| CStr::from_ptr((*option).defname) == name && !(*option).arg.is_null())
        };
        let name = match (*statement).type_ {
            NodeTag::T_DropdbStmt => (*statement.cast::<pg_sys::DropdbStmt>()).dbname,
            NodeTag::T_CreatedbStmt => {
                pg_sys::defGetString(option((*statement.cast::<pg_sys::CreatedbStmt>()).options, c"template")?)
            }
            NodeTag::T_AlterDatabaseStmt => {
                let alter = &*statement.cast::<pg_sys::AlterDatabaseStmt>();
                option(alter.options, c"tablespace")
                    .or(option(alter.options, c"is_template"))
                    .and(Some(alter.dbname))?
            }
            NodeTag::T_RenameStmt => {
                let rename = &*statement.cast::<pg_sys::RenameStmt>();
                (rename.renameType == pg_sys::ObjectType::OBJECT_DATABASE).then_some(rename.subname)?
            }
            _ => return None,
        };
        Some(CStr::from_ptr(name))
    }
}

/// Stops a database's workers for its owner. New ones cannot connect until the transaction ends.
fn vacate(name: &CStr) {
    // SAFETY: A name in the catalog is a C string, and any role can be asked about.
    let owned = catalog::databases(|database| unsafe {
        CStr::from_ptr(database.datname.data.as_ptr()) == name
            && pg_sys::has_privs_of_role(pg_sys::GetUserId(), database.datdba)
    });
    for oid in owned {
        let Some(database) = Registry::get().and_then(|registry| registry.database(oid)) else { continue };
        // SAFETY: Any OID can be locked.
        unsafe { pg_sys::LockSharedObject(pg_sys::DatabaseRelationId, oid, 0, pg_sys::ShareLock as i32) };
        for worker in [&database.keeper, &database.decoder] {
            if let Some(pid) = worker.pid() {
                kill(pid, pg_sys::SIGTERM as i32);
                while worker.pid() == Some(pid) {
                    pg::sleep(Duration::from_millis(1));
                }
            }
        }
    }
}
