//! Any bytes, as a stored batch and as its entries, are refused or survive being written again.
#![no_main]

use outbox_batch::{Entries, parse_headers};

fn check(entries: &Entries) {
    let Ok(events) = entries.events() else { return };
    let mut copy = Entries::default();
    for event in &events {
        match event {
            Some(event) => copy.push(event),
            None => copy.push_erased(),
        }
        _ = event.and_then(|event| event.headers).map(parse_headers);
    }
    assert_eq!(Entries::unpack(&copy.pack()).unwrap().events().unwrap(), events);
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    check(&Entries(bytes.to_vec()));
    if let Ok(entries) = Entries::unpack(bytes) {
        check(&entries);
    }
});
