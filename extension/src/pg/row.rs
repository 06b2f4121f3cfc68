//! Values on their way into and out of tuples.

use std::ffi::{CStr, c_char};
use std::slice;

use pgrx::pg_sys::{self, Datum, Oid};

pub const MAX_COLUMNS: usize = 16;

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
        const UTF8: i32 = pg_sys::pg_enc::PG_UTF8 as i32;
        let source = stored.as_ptr().cast::<c_char>();
        // SAFETY: The result is the source itself or a new C string, and valid UTF-8 either way.
        unsafe {
            let converted = pg_sys::pg_server_to_any(source, stored.len() as i32, UTF8).cast_const();
            let utf8 = if converted == source { stored } else { CStr::from_ptr(converted).to_bytes() };
            Self { stored, utf8: str::from_utf8_unchecked(utf8) }
        }
    }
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

impl Value<'_> {
    /// Allocates in the current memory context.
    pub(super) fn datum(self, column_type: Oid) -> Option<Datum> {
        match self {
            Self::Null => None,
            Self::Int(integer) => {
                assert!(!is_varlena(column_type));
                Some(integer.into())
            }
            Self::Text(bytes) | Self::Bytes(bytes) => {
                assert!(is_varlena(column_type));
                // SAFETY: It copies that many bytes, and all three types are laid out alike.
                Some(unsafe { pg_sys::cstring_to_text_with_len(bytes.as_ptr().cast(), bytes.len() as i32) }.into())
            }
        }
    }
}

/// # Safety
/// The datum must be a varlena that outlives `'a`, as must the current memory context.
pub(super) unsafe fn varlena_bytes<'a>(datum: Datum) -> &'a [u8] {
    // SAFETY: As the caller promises. A value that is toasted is copied into the current context.
    unsafe {
        let value = pg_sys::pg_detoast_datum_packed(datum.cast_mut_ptr());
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
