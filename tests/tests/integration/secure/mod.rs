//! Connecting safely: TLS, passwords, ACLs, roles, where options come from, and the doctor.

mod certificates;
mod doctor;
mod kafka;
mod options;
mod postgres;
mod roles;

/// Every password in these tests holds it, so that a leak is easy to find.
const SECRET: &str = "hunter2";

#[track_caller]
fn assert_says(text: &str, words: &str) {
    assert!(text.contains(words), "{words:?} is not in:\n{text}");
    assert!(!text.contains(SECRET), "a password shows in:\n{text}");
}

/// The complaint of a relay that ended at once, though it had a minute to start.
async fn refusal(relay: outbox_tests::RelayOptions) -> String {
    let complaint = outbox_tests::run(relay.args(&["--startup-timeout", "1m"]).command()).await.failure();
    assert_eq!(complaint.lines().count(), 1, "{complaint}");
    complaint
}
