//! Values on their way into and out of tuples.

use std::ffi::{CStr, c_char};
use std::slice;
use std::sync::OnceLock;

use pgrx::pg_sys::{self, Datum, Oid};

pub const MAX_COLUMNS: usize = 16;
const UTF8: i32 = pg_sys::pg_enc::PG_UTF8 as i32;

/// A string in the database's encoding and in UTF-8, which are mostly the same bytes.
#[derive(Clone, Copy)]
pub struct Text<'a> {
    pub stored: &'a [u8],
    pub utf8: &'a str,
}

impl<'a> Text<'a> {
    /// Every database encoding agrees on ASCII.
    pub fn ascii(text: &'a str) -> Self {
        Self { stored: text.as_bytes(), utf8: text }
    }

    /// Raises an error for text that has no UTF-8 form, as in a `SQL_ASCII` database.
    ///
    /// # Safety
    /// The current memory context must outlive `'a`.
    pub(super) unsafe fn from_stored(stored: &'a [u8]) -> Self {
        let source = stored.as_ptr().cast::<c_char>();
        if database_is_utf8() {
            // SAFETY: PostgreSQL has checked all text that such a database holds.
            return Self { stored, utf8: unsafe { str::from_utf8_unchecked(stored) } };
        }
        // SAFETY: The result is the source itself or a new C string, and valid UTF-8 either way.
        unsafe {
            let converted = pg_sys::pg_server_to_any(source, stored.len() as i32, UTF8).cast_const();
            let utf8 = if converted == source { stored } else { CStr::from_ptr(converted).to_bytes() };
            Self { stored, utf8: str::from_utf8_unchecked(utf8) }
        }
    }
}

/// Remembered, since each call into C costs a `sigsetjmp`. A process never changes its database.
fn database_is_utf8() -> bool {
    static IS_UTF8: OnceLock<bool> = OnceLock::new();
    // SAFETY: It only reads a global.
    *IS_UTF8.get_or_init(|| unsafe { pg_sys::GetDatabaseEncoding() } == UTF8)
}

#[derive(Clone, Copy)]
pub enum Value<'a> {
    Null,
    /// Also a boolean or a timestamp.
    Int(i64),
    /// In the database's encoding.
    Text(&'a [u8]),
    Bytes(&'a [u8]),
}

impl<'a> From<Text<'a>> for Value<'a> {
    fn from(text: Text<'a>) -> Self {
        Self::Text(text.stored)
    }
}

fn is_varlena(column_type: Oid) -> bool {
    matches!(column_type, pg_sys::TEXTOID | pg_sys::JSONOID | pg_sys::BYTEAOID)
}

/// Values as PostgreSQL takes them, with the memory that they point into.
pub(super) struct Datums {
    pub values: [Datum; MAX_COLUMNS],
    pub nulls: [bool; MAX_COLUMNS],
    _varlenas: Vec<u32>,
}

impl Datums {
    pub fn new(row: &[Value], types: &[Oid]) -> Self {
        assert!(row.len() == types.len() && row.len() <= MAX_COLUMNS);
        let words = |value: &Value| match value {
            Value::Text(bytes) | Value::Bytes(bytes) => (pg_sys::VARHDRSZ + bytes.len()).div_ceil(size_of::<u32>()),
            Value::Null | Value::Int(_) => 0,
        };
        let mut varlenas = Vec::<u32>::with_capacity(row.iter().map(words).sum());
        let (mut values, mut nulls) = ([Datum::null(); MAX_COLUMNS], [false; MAX_COLUMNS]);
        let mut next = varlenas.as_mut_ptr();
        for (column, (value, &column_type)) in row.iter().zip(types).enumerate() {
            match *value {
                Value::Null => nulls[column] = true,
                Value::Int(integer) => {
                    assert!(!is_varlena(column_type));
                    values[column] = integer.into();
                }
                Value::Text(bytes) | Value::Bytes(bytes) => {
                    let size = pg_sys::VARHDRSZ + bytes.len();
                    assert!(is_varlena(column_type) && size < 1 << 30);
                    values[column] = next.into();
                    // SAFETY: The vector has room for these words, and all three types are laid out alike.
                    unsafe {
                        pgrx::set_varsize_4b(next.cast(), size as i32);
                        next.add(1).cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
                        next = next.add(words(value));
                    }
                }
            }
        }
        Self { values, nulls, _varlenas: varlenas }
    }
}

/// # Safety
/// The datum must be a varlena that outlives `'a`, as must the current memory context.
pub(super) unsafe fn varlena_bytes<'a>(datum: Datum) -> &'a [u8] {
    // SAFETY: As the caller promises. A value that is toasted is copied into the current context.
    unsafe {
        let mut value = datum.cast_mut_ptr();
        if !pgrx::varatt_is_4b_u(value) && (pgrx::varatt_is_1b_e(value) || !pgrx::varatt_is_1b(value)) {
            value = pg_sys::pg_detoast_datum_packed(value);
        }
        slice::from_raw_parts(pgrx::vardata_any(value).cast(), pgrx::varsize_any_exhdr(value))
    }
}

/// The columns of a tuple. It is only ever lent to a callback, during which its memory stays.
pub struct Row<'a> {
    types: &'a [Oid],
    values: [Datum; MAX_COLUMNS],
    nulls: [bool; MAX_COLUMNS],
}

impl<'a> Row<'a> {
    /// # Safety
    /// The tuple must be of that descriptor, whose columns have those types. It and the current
    /// memory context must outlive `'a`.
    pub(super) unsafe fn new(tuple: pg_sys::HeapTuple, descriptor: pg_sys::TupleDesc, types: &'a [Oid]) -> Self {
        assert!(types.len() <= MAX_COLUMNS);
        let mut row = Self { types, values: [Datum::null(); MAX_COLUMNS], nulls: [true; MAX_COLUMNS] };
        // SAFETY: The arrays have room for every column.
        unsafe { pg_sys::heap_deform_tuple(tuple, descriptor, row.values.as_mut_ptr(), row.nulls.as_mut_ptr()) };
        row
    }

    /// Reads an integer, a boolean or a timestamp.
    pub fn optional_int(&self, column: usize) -> Option<i64> {
        let value = self.values[column].value();
        (!self.nulls[column]).then(|| match self.types[column] {
            pg_sys::INT8OID | pg_sys::TIMESTAMPTZOID => value as i64,
            pg_sys::INT4OID => (value as i32).into(),
            pg_sys::BOOLOID => (value as u8).into(),
            other => panic!("column {column} is of type {other:?}, not an integer"),
        })
    }

    pub fn int(&self, column: usize) -> i64 {
        self.optional_int(column).expect("the column is NOT NULL")
    }

    pub fn bytes(&self, column: usize) -> Option<&[u8]> {
        assert!(is_varlena(self.types[column]));
        // SAFETY: The column is a varlena, and `new` was promised the lifetimes.
        (!self.nulls[column]).then(|| unsafe { varlena_bytes(self.values[column]) })
    }

    pub fn text(&self, column: usize) -> Option<&str> {
        // SAFETY: `new` was promised that the memory context outlives the row.
        self.bytes(column).map(|stored| unsafe { Text::from_stored(stored) }.utf8)
    }
}

/// # Safety
/// The descriptor must be valid. A dropped column has an invalid type.
pub(super) unsafe fn column_types(descriptor: pg_sys::TupleDesc) -> impl Iterator<Item = Oid> {
    // SAFETY: The descriptor has `natts` attributes. From 18 on they follow as many compact ones.
    let attributes: &[pg_sys::FormData_pg_attribute] = unsafe {
        let count = (*descriptor).natts as usize;
        #[cfg(not(feature = "pg18"))]
        let first = (*descriptor).attrs.as_ptr();
        #[cfg(feature = "pg18")]
        let first = (*descriptor).compact_attrs.as_ptr().add(count).cast();
        slice::from_raw_parts(first, count)
    };
    attributes.iter().map(|attribute| attribute.atttypid)
}
