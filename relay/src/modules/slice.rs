//! Spreads a slice of events over the cores, and keeps the outcomes in order.
//!
//! Workers claim short runs of events from the front, so when they stop, what is done is a prefix, give or take the
//! runs that were in hand. Outcomes past the first gap are thrown away and made again by the next call.

use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use outbox_batch::Event;

use super::Outcome;
use super::worker::Worker;
use crate::record::Record;
use crate::routing::Routing;

const RUN_EVENTS: usize = 16;

/// Fewer do not repay waking a thread.
const EVENTS_FOR_A_THREAD: usize = 64;

const MAX_TIME: Duration = Duration::from_secs(1);
const MAX_FAILURES: usize = 16;
const MAX_OUTPUT_BYTES: usize = 8 << 20;

pub fn run<'a>(workers: &mut [Worker], events: &[Event<'a>], routing: &Routing) -> Vec<Outcome<'a>> {
    let mut outcomes: Vec<Option<Outcome>> = events.iter().map(|_| None).collect();
    let runs = Mutex::new(events.chunks(RUN_EVENTS).zip(outcomes.chunks_mut(RUN_EVENTS)));
    let claim = || runs.lock().expect("claiming a run does not panic").next();
    let budget = Budget::new();
    let work = |worker: &mut Worker| {
        while !budget.is_spent()
            && let Some((events, outcomes)) = claim()
        {
            let mut bytes = 0;
            for (event, slot) in events.iter().zip(outcomes) {
                if !budget.lets_run_go_on(slot.insert(worker.run(event, routing)), &mut bytes) {
                    budget.stopped.store(true, Relaxed);
                    break;
                }
            }
            budget.bytes.fetch_add(bytes, Relaxed);
        }
    };

    let threads = (events.len() / EVENTS_FOR_A_THREAD).clamp(1, workers.len());
    match &mut workers[..threads] {
        [] => unreachable!("there is at least one thread"),
        [only] => work(only),
        [first, others @ ..] => rayon::in_place_scope(|scope| {
            others.iter_mut().for_each(|worker| scope.spawn(|_| work(worker)));
            work(first);
        }),
    }
    workers.iter_mut().for_each(Worker::report_usage);
    outcomes.into_iter().map_while(|outcome| outcome).collect()
}

/// Only outcomes spend it, so the first event always gets one.
struct Budget {
    deadline: Instant,
    failures: AtomicUsize,
    bytes: AtomicUsize,
    stopped: AtomicBool,
}

impl Budget {
    fn new() -> Self {
        Self { deadline: Instant::now() + MAX_TIME, failures: 0.into(), bytes: 0.into(), stopped: false.into() }
    }

    fn is_spent(&self) -> bool {
        self.stopped.load(Relaxed) || self.bytes.load(Relaxed) >= MAX_OUTPUT_BYTES
    }

    fn lets_run_go_on(&self, outcome: &Outcome, run_bytes: &mut usize) -> bool {
        let within = match outcome {
            Outcome::Untouched => return true,
            Outcome::Wait(_) => false,
            Outcome::Failed(_) => self.failures.fetch_add(1, Relaxed) + 1 < MAX_FAILURES,
            Outcome::Records(records) => {
                *run_bytes += records.iter().map(Record::wire_bytes).sum::<usize>();
                *run_bytes < MAX_OUTPUT_BYTES
            }
        };
        within && Instant::now() < self.deadline
    }
}
