//! Whether events flow, from what the database says and what the relay in this process knows.

use std::fmt;

use super::{Cause, Status};
use super::{Health, relay_name};
use crate::terminal::printable;

pub struct Verdict<'a> {
    pub state: &'a str,
    /// The cause, and the problem in words.
    pub trouble: Option<(&'a str, String)>,
    /// Whether this process's relay holds the lease. `None` if the process has no relay.
    pub active: Option<bool>,
}

impl<'a> Verdict<'a> {
    pub fn of(reading: &'a Result<Status, String>, relay: Option<&Health>) -> Self {
        let holder = reading.as_ref().ok().and_then(|status| status.text("relay"));
        let active = relay.map(|_| holder == Some(&relay_name()));
        let stalled = |cause: Cause, problem| Self { state: "stalled", trouble: Some((cause.name(), problem)), active };
        let status = match reading {
            Ok(status) => status,
            Err(error) => return stalled(Cause::Database, error.clone()),
        };
        // A relay on standby may remember a problem from before. One that has no lease cannot report its problem.
        let own_problem = relay.and_then(Health::problem).filter(|_| holder.is_none() || active == Some(true));
        match own_problem {
            Some(problem) if matches!(status.state(), "ok" | "no_relay") => stalled(Cause::of(&problem), problem),
            _ => Self {
                state: status.state(),
                trouble: status.text("cause").zip(status.text("problem").map(str::to_owned)),
                active,
            },
        }
    }
}

impl fmt::Display for Verdict<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match &self.trouble {
            Some((cause, problem)) => write!(formatter, "{} ({cause}): {}", self.state, printable(problem)),
            None => formatter.write_str(self.state),
        }
    }
}
