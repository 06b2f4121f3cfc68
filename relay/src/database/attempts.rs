//! Tries several servers, and keeps why each failed.

use std::time::Duration;

use anyhow::anyhow;
use tokio::task::JoinSet;
use tokio_postgres::Client;

use crate::misfit::Misfit;

/// A host that stays silent for this long no longer keeps the next from being tried.
const HEAD_START: Duration = Duration::from_millis(300);

/// Starts the attempts in order, each when the one before has failed or has had its head start.
pub async fn first_success(
    mut attempts: impl ExactSizeIterator<Item: Future<Output = Result<Client, Failures>> + Send + 'static>,
) -> Result<Client, Failures> {
    let (mut running, mut failures) = (JoinSet::new(), Failures::default());
    loop {
        running.extend(attempts.next());
        tokio::select! {
            ended = running.join_next() => match ended.map(|ended| ended.expect("no attempt panics")) {
                Some(Ok(client)) => return Ok(client),
                Some(Err(failure)) => failures.add(failure),
                None => return Err(failures),
            },
            () = tokio::time::sleep(HEAD_START), if attempts.len() > 0 => {}
        }
    }
}

#[derive(Default)]
pub struct Failures {
    pub reasons: Vec<String>,
    /// A server was reached, and one side would not have the other.
    pub refused: bool,
}

impl Failures {
    pub fn add(&mut self, other: Self) {
        self.refused |= other.refused;
        for reason in other.reasons {
            if !self.reasons.contains(&reason) {
                self.reasons.push(reason);
            }
        }
    }

    pub fn into_error(self) -> anyhow::Error {
        let reasons = self.reasons.join("; ");
        if self.refused { Misfit(reasons).into() } else { anyhow!(reasons) }
    }
}
