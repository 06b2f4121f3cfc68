//! Any bytes in the state topic are refused, or are a cursor that survives being written again.
#![no_main]

// The relay is a binary, so its source is shared by path.
#[allow(dead_code)]
#[path = "../../relay/src/core/cursor.rs"]
mod cursor;

use cursor::Cursor;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(cursor) = Cursor::from_json(bytes) {
        assert_eq!(Cursor::from_json(&cursor.to_json()).unwrap(), cursor);
    }
});
