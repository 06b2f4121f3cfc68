//! Tells a broken module from bad events.
//!
//! Failures raise a score and successes lower it nine times as fast, so it grows only while nine
//! events in ten fail. Events held behind a streak count a little, or a stream of few aggregates
//! would move into the dead letters after a handful of failures.

const FAILURE: u32 = 10;
const SUCCESS: u32 = 9 * FAILURE;
const HELD: u32 = 1;
/// Held events count once this many aggregates have failed.
const MIN_STREAK: usize = 3;

pub struct Breaker {
    limit: u32,
    score: u32,
    /// The positions that failed since the score was last zero.
    streak: Vec<i64>,
    /// Later events were seen to pass, so failures up to here are the events' own.
    trusted_until: i64,
}

impl Breaker {
    /// Trips after that many failures in a row, or never if that is 0.
    pub fn new(failures: u16) -> Self {
        Self { limit: u32::from(failures) * FAILURE, score: 0, streak: Vec::new(), trusted_until: 0 }
    }

    pub fn succeeded(&mut self) {
        self.score = self.score.saturating_sub(SUCCESS);
        if self.score == 0 {
            self.streak.clear();
        }
    }

    pub fn failed(&mut self, position: i64) {
        if self.limit > 0 && position > self.trusted_until {
            self.score += FAILURE;
            self.streak.push(position);
        }
    }

    pub fn held(&mut self, position: i64) {
        if self.streak.len() >= MIN_STREAK && position > self.trusted_until {
            self.score += HELD;
        }
    }

    pub fn is_tripped(&self) -> bool {
        self.limit > 0 && self.score >= self.limit
    }

    /// Starts afresh, and returns the positions that failed in the streak.
    pub fn reset(&mut self) -> Vec<i64> {
        self.score = 0;
        std::mem::take(&mut self.streak)
    }

    pub fn trust_until(&mut self, position: i64) {
        self.trusted_until = position;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn trips(mut breaker: Breaker, pattern: &str) -> bool {
        (1..).zip(pattern.chars()).any(|(position, event)| {
            match event {
                'x' => breaker.failed(position),
                'h' => breaker.held(position),
                _ => breaker.succeeded(),
            }
            breaker.is_tripped()
        })
    }

    #[test]
    fn trips_only_when_nearly_everything_fails() {
        assert!(!trips(Breaker::new(20), &"x".repeat(19)));
        assert!(trips(Breaker::new(20), &"x".repeat(20)));
        assert!(trips(Breaker::new(20), &format!("{}.", "x".repeat(19)).repeat(3)));
        assert!(!trips(Breaker::new(20), &"xxxx.".repeat(1000)));
        assert!(!trips(Breaker::new(0), &"x".repeat(1000)));
    }

    #[test]
    fn one_poisoned_aggregate_never_trips_it_and_several_do() {
        assert!(!trips(Breaker::new(20), &format!("x{}", "h".repeat(100_000))));
        assert!(trips(Breaker::new(20), &format!("xxx{}", "h".repeat(170))));
    }

    #[test]
    fn trusted_failures_do_not_count() {
        let mut breaker = Breaker::new(20);
        breaker.trust_until(100);
        assert!(!trips(breaker, &"x".repeat(119)));
    }
}
