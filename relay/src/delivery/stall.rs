//! Waiting, visibly, while modules keep the stream from moving.

use std::time::Duration;

use anyhow::Result;
use outbox_batch::Event;

use super::pump::{Flow, Pump, place};
use crate::core::sift::Halt;

const POLL: Duration = Duration::from_millis(500);
const SAMPLE: usize = 16;

impl Pump<'_> {
    /// Returns when the halted event is worth another try. Nothing may be uncommitted.
    pub(super) fn sit_out(&mut self, halt: Halt) -> Result<Flow> {
        match halt {
            Halt::Wait(reason) => self.idle(reason),
            Halt::Tripped => self.pause(&self.last_error.clone()),
        }
    }

    fn idle(&mut self, problem: String) -> Result<Flow> {
        self.health.stalled(problem);
        self.health.sleep(POLL);
        self.commit()?;
        self.hear_news()?;
        Ok(if self.health.is_stopping() { Flow::End } else { Flow::Continue })
    }

    /// Pauses until the chain changes, or until the newest events show that the chain is fine.
    fn pause(&mut self, error: &str) -> Result<Flow> {
        self.runtime.block_on(self.lease.store.release(&self.breaker.reset()))?;
        self.retries_due = true;
        let problem = format!(
            "paused because nearly every event fails in a module; replace or disable it. Most recently, {error}"
        );
        let (broken_version, mut sampled_until, mut balance) = (self.chain_version, self.cursor.position, 0);
        while self.chain_version == broken_version {
            if self.idle(problem.clone())? == Flow::End {
                return Ok(Flow::End);
            }
            let Some(newest) = self.runtime.block_on(self.lease.store.fetch(None, 0, self.delivery))?.pop() else {
                continue;
            };
            let entries = newest.unpack()?;
            let (_, events) = place(&newest, &entries)?;
            let unseen = events.iter().rev().take_while(|(position, _)| *position > sampled_until);
            let sample: Vec<Event> = unseen.take(SAMPLE).map(|(_, event)| *event).collect();
            sampled_until = sampled_until.max(newest.end_position);
            if !sample.is_empty() {
                // Older samples count for less, so that a long pause does not take long to leave.
                balance = balance / 2 + self.rehearse(&sample)?;
            }
            if balance > 0 {
                self.breaker.trust_until(sampled_until);
                break;
            }
        }
        Ok(Flow::Continue)
    }
}
