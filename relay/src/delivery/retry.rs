//! Sends released dead letters, in rounds, while the stream waits.
//!
//! A round marks what it sent with its id, commits that id in the cursor, and then deletes the
//! marked rows. After a crash the cursor says whether the marks count.

use std::time::Instant;

use anyhow::Result;
use uuid::Uuid;

use super::pump::{Flow, Pump};
use super::store::Letter;
use crate::core::holds::Holds;
use crate::core::sift::{Halt, Placed};
use crate::failpoint::{self, Step};

impl Pump<'_> {
    pub(super) fn retry(&mut self) -> Result<Flow> {
        // From here on every dead letter is behind the acknowledgement.
        self.commit()?;
        self.runtime.block_on(self.lease.confirm())?;
        loop {
            let letters = self.runtime.block_on(self.lease.store.take_retries())?;
            let Some(chain_version) = letters.iter().map(Letter::chain_version).max() else { break };
            self.chain_version = self.chain_version.max(chain_version);
            let halt = self.round(&letters.iter().map(Letter::placed).collect::<Vec<_>>())?;
            match halt {
                Some(halt) => {
                    if self.sit_out(halt)? == Flow::End {
                        return Ok(Flow::End);
                    }
                }
                None if self.health.is_stopping() => return Ok(Flow::End),
                None => self.health.flowing(),
            }
        }
        self.retries_due = false;
        self.holds = self.runtime.block_on(self.lease.store.holds())?;
        Ok(Flow::Continue)
    }

    fn round(&mut self, letters: &[Placed]) -> Result<Option<Halt>> {
        // Within a round, only what fails in it holds anything.
        self.holds = Holds::default();
        let sifted = self.sift(letters)?;
        let sent = sifted.sent(letters);
        if !sent.is_empty() {
            let round = Uuid::new_v4();
            self.runtime.block_on(self.lease.store.mark_round(round, &sent))?;
            self.await_standbys()?;
            failpoint::pass(Step::AfterMarkRound);
            (self.cursor.round, self.heartbeat_due) = (Some(round), Instant::now());
            self.commit()?;
            failpoint::pass(Step::BeforeFinishRound);
            self.runtime.block_on(self.lease.store.finish_round(round))?;
        }
        self.runtime.block_on(self.lease.store.blame(&sifted.failures))?;
        Ok(sifted.halt)
    }
}
