//! Why an event is a dead letter.

#[derive(Clone, Debug)]
pub struct Failure {
    pub error: String,
    /// Its name and version.
    pub module: Option<(String, i32)>,
    pub attempts: i32,
}

impl Failure {
    /// For the log and the status. A module's own words may quote the event, so only the dead letter has them.
    pub fn without_payload(&self) -> String {
        match &self.module {
            Some((name, version)) => {
                format!("module {name} version {version} failed; \"outbox dead-letters\" says why")
            }
            None => self.error.clone(),
        }
    }
}
