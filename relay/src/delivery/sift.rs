//! Decides the fate of each event, in order: sent, failed, or held behind one that failed.

use anyhow::Result;
use outbox_batch::Event;

use super::pump::Pump;
use super::store::Placed;
use crate::cli::printable;
use crate::modules::{Failure, Outcome};
use crate::record::Record;

/// Modules may stop early, and what they leave is looked at again, so a slice must not be long.
const MAX_SLICE: usize = 2048;

#[derive(Default)]
pub struct Sifted<'a> {
    /// How many of the first events have a fate. Those that are not parked are sent.
    pub done: usize,
    pub parked: Vec<Placed<'a>>,
    pub failures: Vec<(i64, Failure)>,
    pub halt: Option<Halt>,
}

/// Why the next event cannot have a fate yet.
pub enum Halt {
    /// A module is not able to run, for this reason.
    Wait(String),
    /// Nearly everything fails, the last like this.
    Tripped(String),
    /// A topic takes only smaller batches than the producer makes.
    NewProducer,
}

enum Candidate<'a> {
    Plain(Record<'a>),
    Transformed(Vec<Record<'a>>),
    Failed(Failure),
    Wait(String),
}

impl<'a> Candidate<'a> {
    fn records(&self) -> &[Record<'a>] {
        match self {
            Self::Plain(record) => std::slice::from_ref(record),
            Self::Transformed(records) => records,
            Self::Failed(_) | Self::Wait(_) => &[],
        }
    }
}

impl Pump<'_> {
    /// Sends what may be sent of the first events. The caller stores the rest of their fates.
    pub(super) fn sift<'e>(&mut self, events: &[Placed<'e>]) -> Result<Sifted<'e>> {
        let events = &events[..events.len().min(MAX_SLICE)];
        let was_held: Vec<bool> = events.iter().map(|(_, event)| self.holds.contains(event)).collect();
        let free: Vec<Event> =
            events.iter().zip(&was_held).filter(|(_, held)| !**held).map(|((_, event), _)| *event).collect();
        let candidates = self.candidates(&free)?;
        self.topics.prepare(candidates.iter().flat_map(Candidate::records), &self.sink)?;
        let mut sifted = Sifted::default();
        if !self.topics.fit(&self.sink) {
            sifted.halt = Some(Halt::NewProducer);
            return Ok(sifted);
        }
        let mut candidates = candidates.iter();
        for (&(position, event), was_held) in events.iter().zip(was_held) {
            let candidate = if was_held { None } else { candidates.next() };
            match candidate {
                None if !was_held => break,
                Some(candidate) if sifted.failures.is_empty() || !self.holds.contains(&event) => {
                    if let Candidate::Wait(reason) = candidate {
                        sifted.halt = Some(Halt::Wait(reason.clone()));
                        break;
                    }
                    match self.failure_of(candidate) {
                        None => {
                            candidate.records().iter().try_for_each(|record| self.sink.send(record))?;
                            self.breaker.succeeded();
                        }
                        Some(failure) => {
                            let (id, error) = (printable(event.id), printable(&failure.error));
                            tracing::warn!("the event {id:.100} is a dead letter: {error}");
                            if !matches!(candidate, Candidate::Plain(_)) {
                                self.breaker.failed(position);
                            }
                            self.holds.insert(event.aggregate_type, event.aggregate_id);
                            self.last_error.clone_from(&failure.error);
                            sifted.failures.push((position, failure));
                            sifted.parked.push((position, event));
                        }
                    }
                }
                _ => {
                    self.breaker.held(position);
                    sifted.parked.push((position, event));
                }
            }
            sifted.done += 1;
            if self.breaker.is_tripped() {
                sifted.halt = Some(Halt::Tripped(self.last_error.clone()));
                break;
            }
        }
        Ok(sifted)
    }

    /// Tries the first events and sends nothing. Returns how many more would pass than fail.
    pub(super) fn rehearse(&mut self, events: &[Event]) -> Result<i64> {
        let candidates = self.candidates(events)?;
        self.topics.prepare(candidates.iter().flat_map(Candidate::records), &self.sink)?;
        let passes =
            |candidate: &Candidate| !matches!(candidate, Candidate::Wait(_)) && self.failure_of(candidate).is_none();
        Ok(candidates.iter().map(|candidate| if passes(candidate) { 1 } else { -1 }).sum())
    }

    /// One for each of the first events.
    fn candidates<'e>(&mut self, events: &[Event<'e>]) -> Result<Vec<Candidate<'e>>> {
        self.chain.refresh(self.chain_version)?;
        let routing = self.routing;
        let plain = |event| {
            routing
                .record(event)
                .map_or_else(|error| Candidate::Failed(refused(format!("{error:#}"))), Candidate::Plain)
        };
        if self.chain.is_empty() || events.is_empty() {
            return Ok(events.iter().map(plain).collect());
        }
        let candidate = |(outcome, event)| match outcome {
            Outcome::Untouched => plain(event),
            Outcome::Records(records) => Candidate::Transformed(records),
            Outcome::Failed(failure) => Candidate::Failed(failure),
            Outcome::Wait(reason) => Candidate::Wait(reason),
        };
        Ok(self.chain.run(events, routing).into_iter().zip(events).map(candidate).collect())
    }

    /// An event's records go all or none.
    fn failure_of(&self, candidate: &Candidate) -> Option<Failure> {
        match candidate {
            Candidate::Failed(failure) => Some(failure.clone()),
            _ => candidate.records().iter().find_map(|record| self.topics.refusal(record, &self.sink)).map(refused),
        }
    }
}

fn refused(error: String) -> Failure {
    Failure { error, module: None, attempts: 1 }
}
