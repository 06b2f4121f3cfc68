//! Look-ups in the system catalogs. They need a transaction, and lock nothing of ours.

use std::ffi::CString;
use std::ptr::null_mut;

use pgrx::pg_sys::{self, Oid};

/// `datconnlimit` of a database whose drop was interrupted.
const INVALID_DATABASE: i32 = -2;

fn valid(oid: Oid) -> Option<Oid> {
    (oid != Oid::INVALID).then_some(oid)
}

pub fn extension() -> Option<Oid> {
    // SAFETY: The name is a C string.
    valid(unsafe { pg_sys::get_extension_oid(c"outbox".as_ptr(), true) })
}

pub fn schema() -> Oid {
    // SAFETY: The name is a C string.
    unsafe { pg_sys::get_namespace_oid(c"outbox".as_ptr(), false) }
}

/// A relation in the extension's schema.
pub fn relation(name: &str) -> Option<Oid> {
    let name = CString::new(name).ok()?;
    // SAFETY: The name is a C string.
    valid(unsafe { pg_sys::get_relname_relid(name.as_ptr(), schema()) })
}

pub fn required_relation(name: &str) -> Oid {
    relation(name).unwrap_or_else(|| super::refuse_damaged(format!("outbox.{name} is missing.")))
}

pub fn read_invalidations() {
    // SAFETY: It may be called anywhere that a lock could be taken.
    unsafe { pg_sys::AcceptInvalidationMessages() }
}

/// Templates are left out, since a connection to one keeps it from being copied.
pub fn connectable_databases() -> Vec<Oid> {
    databases(|database| database.datallowconn && !database.datistemplate && database.datconnlimit != INVALID_DATABASE)
}

pub(super) fn databases(wanted: impl Fn(&pg_sys::FormData_pg_database) -> bool) -> Vec<Oid> {
    let mut oids = Vec::new();
    // SAFETY: The tuples are of pg_database, and each is read before the next is asked for.
    unsafe {
        let catalog = pg_sys::table_open(pg_sys::DatabaseRelationId, pg_sys::AccessShareLock as i32);
        let scan = pg_sys::table_beginscan_catalog(catalog, 0, null_mut());
        while let Some(tuple) = pg_sys::heap_getnext(scan, pg_sys::ScanDirection::ForwardScanDirection).as_mut() {
            let database = &*pg_sys::heap_tuple_get_struct::<pg_sys::FormData_pg_database>(tuple);
            oids.extend(wanted(database).then_some(database.oid));
        }
        pg_sys::heap_endscan(scan);
        pg_sys::table_close(catalog, pg_sys::AccessShareLock as i32);
    }
    oids
}
