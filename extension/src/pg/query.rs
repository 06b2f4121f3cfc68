//! The workers' SQL. pgrx's SPI assigns an xid before any query that may write; this does not,
//! so an idle keeper writes no WAL.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::{CStr, c_char};
use std::slice;

use pgrx::pg_sys::{self, Oid};

use super::row::{Datums, Row, Value, column_types};

thread_local! {
    static PLANS: RefCell<HashMap<(*const c_char, Vec<Oid>), pg_sys::SPIPlanPtr>> = RefCell::default();
}

/// Runs a statement with a new snapshot, and keeps its plan. The arguments are bigint, text or bytea.
pub fn query<T>(sql: &'static CStr, arguments: &[Value], mut read: impl FnMut(&Row) -> T) -> Vec<T> {
    let mut types: Vec<Oid> = arguments
        .iter()
        .map(|value| match value {
            Value::Int(_) => pg_sys::INT8OID,
            Value::Text(_) | Value::Null => pg_sys::TEXTOID,
            Value::Bytes(_) => pg_sys::BYTEAOID,
        })
        .collect();
    // SAFETY: The plan was made for these types. The result and its memory last until `SPI_finish`.
    unsafe {
        assert!(pg_sys::IsTransactionState());
        pg_sys::SPI_connect();
        let plan = PLANS.with_borrow_mut(|plans| {
            *plans.entry((sql.as_ptr(), types.clone())).or_insert_with(|| {
                let plan = pg_sys::SPI_prepare(sql.as_ptr(), types.len() as i32, types.as_mut_ptr());
                assert_eq!(pg_sys::SPI_keepplan(plan), 0, "cannot prepare {sql:?}");
                plan
            })
        });
        let mut datums = Datums::new(arguments, &types);
        let nulls = datums.nulls.map(|is_null| if is_null { b'n' } else { b' ' });
        let result = pg_sys::SPI_execute_plan(plan, datums.values.as_mut_ptr(), nulls.as_ptr().cast(), false, 0);
        assert!(result >= 0, "cannot run {sql:?}");
        let rows = pg_sys::SPI_tuptable.as_ref().map_or_else(Vec::new, |table| {
            let types: Vec<Oid> = column_types(table.tupdesc).collect();
            let tuples = slice::from_raw_parts(table.vals, table.numvals as usize);
            tuples.iter().map(|&tuple| read(&Row::new(tuple, table.tupdesc, &types))).collect()
        });
        pg_sys::SPI_finish();
        rows
    }
}
