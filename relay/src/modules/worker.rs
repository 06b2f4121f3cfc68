//! Takes one event through the chain.

use std::sync::Arc;
use std::time::{Duration, Instant};

use outbox_batch::Event;

use super::bindings::Output;
use super::compiler::Compiled;
use super::fault::{Fault, bounded};
use super::instance::Instance;
use super::limits::in_bytes;
use super::sandbox::Surroundings;
use super::{Outcome, records};
use crate::core::failure::Failure;
use crate::monitor::metrics::METRICS;
use crate::record::Record;
use crate::routing::Routing;

/// A module at its place in the chain.
pub struct Step {
    pub name: String,
    pub version: i32,
    /// `None` is every type.
    pub aggregate_types: Option<Vec<String>>,
    pub config: String,
    /// A module that did not compile stays in the chain, so that its events wait.
    pub compiled: Result<Compiled, String>,
    pub surroundings: Arc<Surroundings>,
}

impl Step {
    pub fn applies_to(&self, event: &Event) -> bool {
        self.aggregate_types.as_ref().is_none_or(|types| types.iter().any(|name| name == event.aggregate_type))
    }

    fn start(&self) -> Result<Instance, Fault> {
        let compiled = self.compiled.as_ref().map_err(String::clone);
        compiled
            .and_then(|compiled| Instance::start(compiled, &self.config, self.surroundings.clone()))
            .map_err(|reason| Fault::Unavailable(format!("cannot load: {reason}")))
    }
}

/// One thread's instances, each started when its first event comes.
pub struct Worker(Vec<Seat>);

struct Seat {
    step: Arc<Step>,
    instance: Option<Instance>,
    usage: Usage,
}

/// What is not in the metrics yet.
#[derive(Default)]
struct Usage {
    calls: u64,
    failures: u64,
    time: Duration,
}

impl Worker {
    pub fn new(steps: &[Arc<Step>]) -> Self {
        Self(steps.iter().map(|step| Seat { step: step.clone(), instance: None, usage: Usage::default() }).collect())
    }

    pub fn report_usage(&mut self) {
        for Seat { step, usage, .. } in self.0.iter_mut().filter(|seat| seat.usage.calls > 0) {
            let Usage { calls, failures, time } = std::mem::take(usage);
            METRICS.module_calls.of(&step.name).inc_by(calls);
            METRICS.module_failures.of(&step.name).inc_by(failures);
            METRICS.module_seconds.of(&step.name).inc_by(time.as_secs_f64());
        }
    }

    /// Starts every instance now, and says why if one cannot start.
    pub fn start(&mut self) -> Result<(), Fault> {
        self.0.iter_mut().try_for_each(|seat| seat.instance().map(drop))
    }

    pub fn run<'a>(&mut self, event: &Event<'a>, routing: &Routing) -> Outcome<'a> {
        let mut seats = self.0.iter_mut().filter(|seat| seat.step.applies_to(event)).peekable();
        if seats.peek().is_none() {
            return Outcome::Untouched;
        }
        let unroutable = |error: anyhow::Error| {
            Outcome::Failed(Failure { error: bounded(&format!("{error:#}")), module: None, attempts: 1 })
        };
        let mut records = match routing.draft(event) {
            Ok(record) => vec![record],
            Err(error) => return unroutable(error),
        };
        for seat in seats {
            let mut attempts = 0;
            let started = Instant::now();
            let result = seat.transform(event, &mut records, &mut attempts);
            seat.usage.calls += 1;
            seat.usage.time += started.elapsed();
            if let Err(fault) = result {
                seat.usage.failures += 1;
                let Step { name, version, .. } = &*seat.step;
                let error = bounded(&fault.to_string());
                return match fault {
                    Fault::Unavailable(_) => Outcome::Wait(format!("module {name} version {version}: {error}")),
                    _ => Outcome::Failed(Failure { error, module: Some((name.clone(), *version)), attempts }),
                };
            }
        }
        let finished = records.iter_mut().try_for_each(|record| routing.finish(record));
        finished.map_or_else(unroutable, |()| Outcome::Records(records))
    }
}

impl Seat {
    fn instance(&mut self) -> Result<&mut Instance, Fault> {
        match &mut self.instance {
            Some(instance) => Ok(instance),
            empty => Ok(empty.insert(self.step.start()?)),
        }
    }

    /// Replaces each record with what the module makes of it. `attempts` counts the tries of the last call.
    fn transform(&mut self, event: &Event, records: &mut Vec<Record>, attempts: &mut i32) -> Result<(), Fault> {
        let mut bytes = 0;
        let mut next = 0;
        while next < records.len() {
            let outputs = self.call(event, &records[next], attempts)?;
            let Step { name, surroundings, .. } = &*self.step;
            let (max_records, max_output) = (surroundings.limits.module_records, surroundings.limits.module_output);
            if next + outputs.len() > max_records {
                return Err(Fault::Crashed(format!("made more than {max_records} records (--module-records)")));
            }
            let mut finish = |output, record: &mut Record| {
                records::apply(output, record)?;
                bytes += record.wire_bytes();
                if bytes > in_bytes(max_output) {
                    return Err(Fault::Crashed(format!("made more than {max_output} of records (--module-output)")));
                }
                Ok(())
            };

            let mut outputs = outputs.into_iter();
            let Some(first) = outputs.next() else {
                records.remove(next);
                continue;
            };
            let original = next;
            for (index, output) in (1..).zip(outputs) {
                let mut sibling = records::sibling(&records[original], name, index);
                finish(output, &mut sibling)?;
                next += 1;
                records.insert(next, sibling);
            }
            finish(first, &mut records[original])?;
            next += 1;
        }
        Ok(())
    }

    fn call(&mut self, event: &Event, record: &Record, attempts: &mut i32) -> Result<Vec<Output>, Fault> {
        *attempts = 0;
        loop {
            *attempts += 1;
            let instance = self.instance()?;
            let result = records::with_input(event, record, |input| instance.transform(input));
            if let Err(Fault::Crashed(_) | Fault::Unavailable(_)) = result {
                self.instance = None;
            }
            if !matches!(result, Err(Fault::Crashed(_))) || *attempts == self.step.surroundings.limits.module_attempts {
                return result;
            }
        }
    }
}
