//! Relays that die or freeze, and the standbys that take over.

use std::time::Instant;

use outbox_tests::RelayOptions;

use super::*;

async fn die_at_each_step(stack: &Stack, relay: &RelayOptions) {
    let writers = writers(stack).await;
    for round in 0..scale(1, 5) {
        for step in ["AfterFetch", "AfterSend", "BeforeCommit", "AfterCommit", "BeforeAcknowledge", "BeforeFence"] {
            let passes = if step == "BeforeFence" { 0 } else { 2 + 7 * round };
            let doomed = relay.clone().failpoints(&format!("{step}={passes}*off->return")).spawn();
            doomed.exited().await;
            assert!(doomed.log().contains(&format!("at the failpoint {step}")));
        }
    }
    writers.stop().await;
}

#[tokio::test]
async fn a_relay_dies_at_each_step() {
    let stack = Stack::start().await;
    die_at_each_step(&stack, &stack.relay()).await;
    let _relay = stack.relay().spawn();
    assert_exactly_once(&stack).await;
}

#[tokio::test]
async fn an_at_least_once_relay_dies_at_each_step() {
    let stack = Stack::start().await;
    let options = stack.relay().args(AT_LEAST_ONCE);
    emit_dead_letter(&stack).await;
    die_at_each_step(&stack, &options).await;
    let _relay = options.spawn();
    deliver_dead_letter(&stack).await;
    assert_at_least_once(&stack).await;
}

/// Each relay commits one slice of events, which ends inside a batch or with it, and dies.
#[tokio::test]
async fn a_relay_resumes_inside_and_between_transactions() {
    let stack = Stack::start().await;
    for events in [scale(5000, 30_000), 1, 2047, 1, 2049] {
        emit(&stack.db, "1", events).await;
    }
    // A session's first commit is only a heartbeat. The sleep makes each later one due after a single slice.
    let doomed = stack.relay().failpoints("AfterSend=sleep(300);AfterCommit=1*off->return");
    let mut deaths = 0;
    while !stack.db.holds("SELECT pending_events = 0 FROM outbox.status").await {
        doomed.spawn().exited().await;
        deaths += 1;
        assert!(deaths < 100, "the relays make no progress");
    }
    assert!(deaths >= 5, "only {deaths} relays died");
    assert_exactly_once(&stack).await;
}

#[tokio::test]
async fn records_keep_their_order_through_a_full_queue() {
    let stack = Stack::start().await;
    stack.load().aggregates(3).write(scale(2000, 20_000)).await;
    let _relay = stack.relay().args(&["-X", "queue.buffering.max.messages=5"]).spawn();
    assert_exactly_once(&stack).await;
}

#[tokio::test]
async fn commits_slower_than_the_heartbeat_still_take_many_batches() {
    let stack = Stack::start().await;
    for batch in 1..=20 {
        emit(&stack.db, "1", 1).await;
        stack.db.wait_for(&format!("SELECT count(*) = {batch} FROM outbox._batches")).await;
    }
    let _relay = stack.relay().failpoints("BeforeCommit=20*sleep(2100)").spawn();
    stack.drained().await;
    let commits = stack.kafka.read(&state_topic(&stack).await).await;
    assert!(commits.iter().filter(|cursor| cursor.json()["position"] != 20).count() < 10, "{commits:#?}");
}

/// Waits for one of them to hold the lease.
async fn active(stack: &Stack, relays: &[Relay]) -> usize {
    let mut index = None;
    eventually("a relay holds the lease", async || {
        let name = stack.db.text("SELECT relay FROM outbox.status").await;
        index = relays.iter().position(|relay| relay.is_named(&name));
        index.is_some()
    })
    .await;
    index.unwrap()
}

fn sessions(relays: &[Relay]) -> usize {
    relays.iter().map(|relay| relay.log().matches("delivering the stream").count()).sum()
}

/// Prints how long it takes from the fault until another relay has caught up.
async fn take_over(stack: &Stack, standbys: &[Relay], fault: &str, inject: impl FnOnce()) {
    let (before, began) = (sessions(standbys), Instant::now());
    inject();
    eventually("a standby takes over", async || sessions(standbys) > before).await;
    stack.caught_up().await;
    println!("a standby took over {:.1?} after a {fault}", began.elapsed());
}

#[tokio::test]
async fn standbys_take_over_from_a_killed_and_a_frozen_relay() {
    let stack = Stack::start().await;
    let mut relays: Vec<Relay> = (0..3).map(|_| stack.relay().spawn()).collect();
    let writers = writers(&stack).await;
    for round in 0..scale(1, 3) {
        stack.caught_up().await;
        let killed = relays.remove(active(&stack, &relays).await);
        if round == 0 {
            for standby in &relays {
                standby.wait_for_log("on standby").await;
            }
            assert_eq!(sessions(&relays), 0);
        }
        take_over(&stack, &relays, "kill", || killed.signal("KILL")).await;
        relays.push(stack.relay().spawn());

        let frozen = relays.remove(active(&stack, &relays).await);
        take_over(&stack, &relays, "freeze", || frozen.freeze()).await;
        let (before, logged) = (sessions(&relays), frozen.log().len());
        frozen.thaw();
        eventually("the thawed relay stands by", async || frozen.log()[logged..].contains("on standby")).await;
        stack.caught_up().await;
        assert_eq!(sessions(&relays), before, "the active relay was fenced");
        relays.push(frozen);
    }
    writers.stop().await;
    assert_exactly_once(&stack).await;
}

/// The worst moment: it has checked its lease, and fences its successor when it wakes.
#[tokio::test]
async fn a_relay_thaws_just_before_it_fences() {
    let stack = Stack::start().await;
    let writers = writers(&stack).await;
    let zombie = stack.relay().args(&["--log", "debug"]).failpoints("BeforeFence=1*sleep(10000)").spawn();
    zombie.wait_for_log("fencing earlier relays").await;
    zombie.freeze();
    let successor = stack.relay().spawn();
    stack.caught_up().await;
    zombie.thaw();
    zombie.wait_for_log("no longer holds the lease").await;
    let relays = [zombie, successor];
    eventually("a session follows the fenced one", async || sessions(&relays) > 1).await;
    stack.caught_up().await;
    writers.stop().await;
    assert_exactly_once(&stack).await;
}

#[tokio::test]
async fn a_thawed_at_least_once_relay_only_repeats() {
    let stack = Stack::start().await;
    let writers = writers(&stack).await;
    let zombie = stack.relay().args(AT_LEAST_ONCE).failpoints("AfterFetch=sleep(100)").spawn();
    status(&stack, "delivered_events > 0").await;
    zombie.freeze();
    let _successor = stack.relay().args(AT_LEAST_ONCE).spawn();
    stack.caught_up().await;
    zombie.thaw();
    zombie.wait_for_log("on standby").await;
    writers.stop().await;
    assert_at_least_once(&stack).await;
}
