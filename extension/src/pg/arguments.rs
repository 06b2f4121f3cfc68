//! The arguments of `emit()`, read in place: pgrx's own conversions would copy and re-parse them.

use std::ffi::{CStr, CString};

use pgrx::pg_sys::{self, Datum};

use super::row::{Text, varlena_bytes};

pub struct Arguments(pg_sys::FunctionCallInfo);

/// An argument of a polymorphic type.
pub enum Scalar<'a> {
    /// A string, a uuid or a whole number.
    Printed(Text<'a>),
    Other {
        type_name: String,
    },
}

impl Arguments {
    /// # Safety
    /// Each argument must be read only as the type that the function's SQL declaration gives it.
    pub(super) unsafe fn new(call: pg_sys::FunctionCallInfo) -> Self {
        Self(call)
    }

    fn datum(&self, index: usize) -> Option<Datum> {
        // SAFETY: The call has `nargs` arguments.
        let argument = unsafe { (*self.0).args.as_slice((*self.0).nargs as usize)[index] };
        (!argument.isnull).then_some(argument.value)
    }

    pub fn bigint(&self, index: usize) -> Option<i64> {
        self.datum(index).map(|datum| datum.value() as i64)
    }

    pub fn bytes(&self, index: usize) -> Option<&[u8]> {
        // SAFETY: Declared as a varlena; arguments and the memory context last as long as the call.
        self.datum(index).map(|datum| unsafe { varlena_bytes(datum) })
    }

    pub fn text(&self, index: usize) -> Option<Text<'_>> {
        // SAFETY: The memory context lasts as long as the call.
        self.bytes(index).map(|stored| unsafe { Text::from_stored(stored) })
    }

    pub fn jsonb(&self, index: usize) -> Option<Text<'_>> {
        // SAFETY: Declared as jsonb.
        self.datum(index).map(|datum| unsafe { self.printed(datum, pg_sys::JSONBOID) })
    }

    pub fn scalar(&self, index: usize) -> Option<Scalar<'_>> {
        let datum = self.datum(index)?;
        // SAFETY: The type comes from the call's own expression, so the datum is of that type.
        unsafe {
            let declared = pg_sys::get_fn_expr_argtype((*self.0).flinfo, index as i32);
            let other = || Scalar::Other {
                type_name: CStr::from_ptr(pg_sys::format_type_be(declared)).to_string_lossy().into_owned(),
            };
            Some(match pg_sys::getBaseType(declared) {
                pg_sys::TEXTOID | pg_sys::VARCHAROID => Scalar::Printed(self.text(index)?),
                // Padding is no part of a char(n) value, as in a cast to text.
                pg_sys::BPCHAROID => {
                    let padded = self.bytes(index)?;
                    let length = padded.iter().rposition(|&byte| byte != b' ').map_or(0, |last| last + 1);
                    Scalar::Printed(Text::from_stored(&padded[..length]))
                }
                base @ (pg_sys::INT2OID | pg_sys::INT4OID | pg_sys::INT8OID | pg_sys::UUIDOID) => {
                    Scalar::Printed(self.printed(datum, base))
                }
                pg_sys::NUMERICOID => match self.printed(datum, pg_sys::NUMERICOID) {
                    text if text.stored.iter().all(|byte| matches!(byte, b'-' | b'0'..=b'9')) => Scalar::Printed(text),
                    _ => other(),
                },
                base => {
                    let (mut category, mut preferred) = (0, false);
                    pg_sys::get_type_category_preferred(base, &mut category, &mut preferred);
                    if category as u8 == pg_sys::TYPCATEGORY_STRING {
                        Scalar::Printed(self.printed(datum, base))
                    } else {
                        other()
                    }
                }
            })
        }
    }

    /// # Safety
    /// The datum must be of that type.
    unsafe fn printed(&self, datum: Datum, datum_type: pg_sys::Oid) -> Text<'_> {
        let (mut output, mut is_varlena) = (pg_sys::Oid::INVALID, false);
        // SAFETY: An output function returns a C string in the call's memory context.
        unsafe {
            pg_sys::getTypeOutputInfo(datum_type, &mut output, &mut is_varlena);
            Text::from_stored(CStr::from_ptr(pg_sys::OidOutputFunctionCall(output, datum)).to_bytes())
        }
    }
}

/// Raises the error that a cast to `json` would.
pub fn parse_as_json(text: Text) {
    let text = CString::new(text.stored).expect("text holds no NUL");
    // SAFETY: `json_in` takes one C string.
    unsafe { pgrx::direct_function_call_as_datum(pg_sys::json_in, &[Some(text.as_ptr().into())]) };
}
