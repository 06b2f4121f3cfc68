//! Turns events into records and sends them, as the rules in `core::sift` allow.

use anyhow::Result;
use outbox_batch::{Event, Replay};

use super::pump::Pump;
use crate::core::failure::Failure;
use crate::core::sift::{Attempt, Placed, Sifted, Slice};
use crate::kafka::{Sink, Topics};
use crate::modules::Outcome;
use crate::monitor::metrics::METRICS;
use crate::record::Record;
use crate::terminal::printable;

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

    fn redirect(&mut self, topic: &'a str) {
        let records = match self {
            Self::Plain(record) => std::slice::from_mut(record),
            Self::Transformed(records) => records,
            Self::Failed(_) | Self::Wait(_) => return,
        };
        records.iter_mut().for_each(|record| (record.topic, record.partition) = (topic.into(), None));
    }

    /// An event's records go all or none.
    fn failure(&self, topics: &Topics, sink: &Sink) -> Option<Failure> {
        match self {
            Self::Failed(failure) => Some(failure.clone()),
            _ => self.records().iter().find_map(|record| topics.refusal(record, sink)).map(refused),
        }
    }
}

impl Pump<'_> {
    /// Sends what may be sent of the first events. The caller stores the rest of their fates.
    pub(super) fn sift<'e>(&mut self, events: &[Placed<'e>]) -> Result<Sifted<'e>> {
        let slice = Slice::of(events, &self.holds);
        let candidates = self.candidates(&slice.free())?;
        self.topics.prepare(candidates.iter().flat_map(Candidate::records), &self.sink)?;
        self.sink.await_room(self.topics.partitions())?;
        slice.sift(&candidates, &mut self.holds, &mut self.breaker, |event, candidate| {
            if let Candidate::Wait(reason) = candidate {
                return Ok(Attempt::Wait(reason.clone()));
            }
            let Some(failure) = candidate.failure(&self.topics, &self.sink) else {
                for record in candidate.records() {
                    self.sink.send(record, self.topics.destination(record))?;
                    self.meter.sent(&record.topic);
                }
                return Ok(Attempt::Sent);
            };
            self.last_error = printable(&failure.without_payload());
            tracing::warn!("the event {:.100} is a dead letter: {}", printable(event.id), self.last_error);
            METRICS.errors.of("dead_letter").inc();
            Ok(if let Candidate::Plain(_) = candidate { Attempt::Refused(failure) } else { Attempt::Failed(failure) })
        })
    }

    /// Tries the first events and sends nothing. Returns how many more would pass than fail.
    pub(super) fn rehearse(&mut self, events: &[Event]) -> Result<i64> {
        let candidates = self.candidates(events)?;
        self.topics.prepare(candidates.iter().flat_map(Candidate::records), &self.sink)?;
        let passes = |candidate: &Candidate| {
            !matches!(candidate, Candidate::Wait(_)) && candidate.failure(&self.topics, &self.sink).is_none()
        };
        Ok(candidates.iter().map(|candidate| if passes(candidate) { 1 } else { -1 }).sum())
    }

    /// One for each of the first events.
    fn candidates<'e>(&mut self, events: &[Event<'e>]) -> Result<Vec<Candidate<'e>>> {
        let mut candidates = self.transform(events)?;
        // After the modules, so that none sends a replay for another topic to a live one.
        for (candidate, event) in candidates.iter_mut().zip(events) {
            if let Some(Replay { topic: Some(topic), .. }) = event.headers.and_then(Replay::of) {
                candidate.redirect(topic);
            }
        }
        Ok(candidates)
    }

    fn transform<'e>(&mut self, events: &[Event<'e>]) -> Result<Vec<Candidate<'e>>> {
        if !self.chain.is_at(self.chain_version) {
            // Compiling may take longer than a transaction can stay open.
            self.commit()?;
            self.health.while_busy("module code is being compiled", || self.chain.refresh(self.chain_version))?;
        }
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
}

fn refused(error: String) -> Failure {
    Failure { error, module: None, attempts: 1 }
}
