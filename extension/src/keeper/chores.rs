//! The keeper's work for the inbox and the sagas, which must never crowd out delivery.

use std::ffi::CStr;
use std::time::{Duration, Instant};

use super::Extension;
use crate::pg::query;

/// Each takes one small step, waits for no lock, and says whether another step is wanted.
const CHORES: [&CStr; 3] = [
    c"SELECT outbox._saga_timers_step()",
    c"SELECT outbox.expire_sagas(200) = 200",
    c"SELECT outbox.expire_claims(2000) = 2000",
];
/// A chore begins no further step in a round after this long.
const BUDGET: Duration = Duration::from_millis(100);
/// A chore rests this many times as long as it ran, in case a single step is slow.
const REST: u32 = 4;

#[derive(Default)]
pub struct Chores {
    resting_until: [Option<Instant>; CHORES.len()],
}

impl Chores {
    pub fn run(&mut self, extension: &Extension) {
        for (sql, resting_until) in CHORES.into_iter().zip(&mut self.resting_until) {
            let began = Instant::now();
            if resting_until.is_none_or(|until| until <= began) {
                while extension.transaction(|| query(sql, &[], |row| row.int(0) != 0))[0] && began.elapsed() < BUDGET {}
                *resting_until = Some(Instant::now() + REST * began.elapsed());
            }
        }
    }
}
