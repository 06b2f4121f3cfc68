//! Decides the fate of each event, in order: sent, failed, or held behind one that failed.

use anyhow::Result;
use outbox_batch::Event;
use uuid::Uuid;

use super::breaker::Breaker;
use super::cursor::Cursor;
use super::failure::Failure;
use super::holds::Holds;

/// Modules may stop early, and what they leave is looked at again, so a slice must not be long.
const MAX_SLICE: usize = 2048;

/// An event and its position in the stream.
pub type Placed<'a> = (i64, Event<'a>);

/// What came of trying to send an event.
pub enum Attempt {
    Sent,
    /// Kafka would not take the event as it was emitted.
    Refused(Failure),
    /// Modules may be to blame, so it counts towards a pause.
    Failed(Failure),
    Wait(String),
}

/// Why the next event cannot have a fate yet.
pub enum Halt {
    /// A module is not able to run, for this reason.
    Wait(String),
    /// Nearly everything fails.
    Tripped,
}

#[derive(Default)]
pub struct Sifted<'a> {
    /// How many of the first events have a fate. Those that are not parked are sent.
    pub done: usize,
    pub parked: Vec<Placed<'a>>,
    pub failures: Vec<(i64, Failure)>,
    pub halt: Option<Halt>,
}

/// The next events, and which of them are held already.
pub struct Slice<'s, 'e> {
    events: &'s [Placed<'e>],
    was_held: Vec<bool>,
}

impl<'s, 'e> Slice<'s, 'e> {
    pub fn of(events: &'s [Placed<'e>], holds: &Holds) -> Self {
        let events = &events[..events.len().min(MAX_SLICE)];
        Self { events, was_held: events.iter().map(|(_, event)| holds.contains(event)).collect() }
    }

    /// The events to make candidates of.
    pub fn free(&self) -> Vec<Event<'e>> {
        self.events.iter().zip(&self.was_held).filter(|(_, held)| !**held).map(|((_, event), _)| *event).collect()
    }

    /// Has one candidate for each of the first [free](Self::free) events, and attempts those that may be sent.
    pub fn sift<C>(
        self,
        candidates: &[C],
        holds: &mut Holds,
        breaker: &mut Breaker,
        mut attempt: impl FnMut(&Event, &C) -> Result<Attempt>,
    ) -> Result<Sifted<'e>> {
        let (mut sifted, mut candidates) = (Sifted::default(), candidates.iter());
        for (&(position, event), was_held) in self.events.iter().zip(self.was_held) {
            match if was_held { None } else { candidates.next() } {
                None if !was_held => break,
                Some(candidate) if sifted.failures.is_empty() || !holds.contains(&event) => {
                    let attempt = attempt(&event, candidate)?;
                    if matches!(attempt, Attempt::Failed(_)) {
                        breaker.failed(position);
                    }
                    match attempt {
                        Attempt::Sent => breaker.succeeded(),
                        Attempt::Refused(failure) | Attempt::Failed(failure) => {
                            holds.insert(event.aggregate_type, event.aggregate_id);
                            sifted.failures.push((position, failure));
                            sifted.parked.push((position, event));
                        }
                        Attempt::Wait(reason) => {
                            sifted.halt = Some(Halt::Wait(reason));
                            break;
                        }
                    }
                }
                _ => {
                    breaker.held(position);
                    sifted.parked.push((position, event));
                }
            }
            sifted.done += 1;
            if breaker.is_tripped() {
                sifted.halt = Some(Halt::Tripped);
                break;
            }
        }
        Ok(sifted)
    }
}

impl Sifted<'_> {
    /// The positions of those that were sent, of the events that were sifted.
    pub fn sent(&self, events: &[Placed]) -> Vec<i64> {
        let mut parked = self.parked.iter().map(|(position, _)| *position).peekable();
        let positions = events[..self.done].iter().map(|(position, _)| *position);
        positions.filter(|position| parked.next_if_eq(position).is_none()).collect()
    }

    /// Moves the cursor past the events that have a fate. The parked ones must be stored by now.
    pub fn advance(&self, cursor: &mut Cursor, events: &[Placed], batch: Uuid) {
        if let Some((position, _)) = events[..self.done].last() {
            (cursor.position, cursor.batch) = (*position, Some(batch));
        }
        if let Some((position, _)) = self.parked.last() {
            cursor.parked = *position;
        }
    }
}
