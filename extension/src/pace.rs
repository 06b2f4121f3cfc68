//! How long a reader rests between rounds.
//!
//! Each round ends in a batch, a fetch and a Kafka transaction, which together cost as much as
//! hundreds of events. So the busier the stream, the more a round waits for. A quiet one never waits.

use std::time::{Duration, Instant};

const WINDOW: Duration = Duration::from_millis(50);
/// Events a second, and the rest that each further one adds.
const QUIET_RATE: f64 = 1500.0;
const REST_FOR_EACH: Duration = Duration::from_micros(5);
const MAX_REST: Duration = Duration::from_millis(25);

pub struct Pace {
    window_start: Instant,
    window_events: i64,
    rest: Duration,
}

impl Pace {
    pub fn new(now: Instant) -> Self {
        Self { window_start: now, window_events: 0, rest: Duration::ZERO }
    }

    /// The rest after a round of that many events.
    pub fn rest_after(&mut self, events: i64, now: Instant) -> Duration {
        self.window_events += events;
        let elapsed = now - self.window_start;
        if elapsed >= WINDOW {
            let excess = self.window_events as f64 / elapsed.as_secs_f64() - QUIET_RATE;
            *self = Self { rest: (REST_FOR_EACH * excess as u32).min(MAX_REST), ..Self::new(now) };
        }
        if events == 0 { Duration::ZERO } else { self.rest }
    }
}

#[test]
fn only_a_busy_stream_rests_and_never_for_long() {
    let mut now = Instant::now();
    let mut pace = Pace::new(now);
    let mut rest_at = |events_a_millisecond| {
        let rests = (0..200).map(|_| {
            now += Duration::from_millis(1);
            pace.rest_after(events_a_millisecond, now)
        });
        rests.last().unwrap().as_micros().div_ceil(1000)
    };
    assert_eq!([1, 3, 1000, 0, 1].map(&mut rest_at), [0, 8, 25, 0, 0]);
}
