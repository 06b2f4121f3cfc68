//! The saga's state machine in a seeded world that delays, repeats and reorders every message.

use std::collections::{HashMap, HashSet};

use fastrand::Rng;
use outbox_tests::{Postgres, Session, scale};
use serde_json::{Value, json};

use crate::inbox::install;

#[derive(Clone, Debug)]
struct Command {
    id: String,
    step: usize,
    undoes: bool,
}

struct World<'a> {
    db: &'a Session,
    random: Rng,
    name: String,
    can_undo: Vec<bool>,
    /// Whether each participant's work is in place.
    done: Vec<bool>,
    claimed: HashSet<String>,
    commands: Vec<Command>,
    replies: Vec<(Command, bool)>,
    /// What the saga has been told and has emitted.
    heard: HashMap<String, bool>,
    sent: Vec<Command>,
    ends: Vec<String>,
    tally: &'a mut HashSet<String>,
}

impl World<'_> {
    async fn show(&self, columns: &str) -> String {
        self.db.text(&format!("SELECT {columns} FROM outbox.sagas WHERE name = '{}'", self.name)).await
    }

    /// Runs a call, and takes in the events that it emitted.
    async fn call(&mut self, call: &str) -> String {
        let result = self.db.text(&format!("SELECT * FROM outbox.{call}")).await;
        let seen = self.sent.len() + self.ends.len();
        let sql = format!("SELECT id, event_type, headers FROM outbox.events WHERE ordinal >= {seen} ORDER BY ordinal");
        for row in self.db.rows(&sql).await {
            let headers: Value = row.get(2);
            match headers["sagaStep"].as_str() {
                Some(step) => {
                    let undoes = headers["sagaAction"] == "compensation";
                    self.send(Command { id: row.get(0), step: step.parse().unwrap(), undoes });
                }
                None => self.ends.push(row.get(1)),
            }
        }
        result
    }

    fn said(&self, step: usize, undoes: bool, succeeded: bool) -> bool {
        let mut sent = self.sent.iter().filter(|sent| sent.step == step && sent.undoes == undoes);
        sent.any(|sent| self.heard.get(&sent.id) == Some(&succeeded))
    }

    fn send(&mut self, command: Command) {
        let Command { step, undoes, .. } = command;
        let begun = self.sent.iter().filter(|sent| !sent.undoes).count();
        if !undoes {
            assert_eq!((step, step), (begun, self.sent.len()), "commands go in order, once, and before any undoing");
            assert!(step == 0 || self.said(step - 1, false, true), "a command follows a success");
        } else if !self.sent.iter().any(|sent| sent.undoes && sent.step == step) {
            assert!(step < begun && !self.said(step, false, false), "only what may have happened is undone");
            let is_settled =
                |later: usize| !self.can_undo[later] || self.said(later, true, true) || self.said(later, false, false);
            assert!((step + 1..begun).all(is_settled), "compensations go in reverse");
        }
        self.sent.push(command.clone());
        self.commands.push(command);
    }

    fn participate(&mut self, reliably: bool) {
        let Some(command) = take(&mut self.commands, &mut self.random, reliably) else { return };
        if self.claimed.insert(command.id.clone()) {
            let succeeded = reliably || self.random.u8(..6) > 0;
            if succeeded {
                self.done[command.step] = !command.undoes;
            }
            self.replies.push((command, succeeded));
        }
    }

    async fn reply(&mut self, reliably: bool) {
        let Some((command, succeeded)) = take(&mut self.replies, &mut self.random, reliably) else { return };
        let (before, awaited) = (self.show("state, data, history").await, self.show("command_id").await);
        let is_repeat = self.heard.insert(command.id.clone(), succeeded).is_some();
        let data = json!({&command.id: self.random.u32(..)});
        let answer = self.call(&format!("saga_reply('{}', {succeeded}, '{data}')", command.id)).await;
        let [result, state, ..] = answer.split('|').collect::<Vec<_>>()[..] else { panic!("{answer}") };
        assert_eq!(state, self.show("state").await);
        assert_eq!(result == "duplicate", is_repeat);
        if is_repeat {
            assert_eq!(self.show("state, data, history").await, before, "a duplicate changes nothing");
        } else if awaited == command.id {
            assert_eq!((result, self.show(&format!("data @> '{data}'")).await.as_str()), ("applied", "t"));
        } else if !command.undoes {
            assert_eq!(result, "late");
        }
        self.tally.insert(format!("{result} {state}"));
    }

    async fn live(&mut self) {
        let name = self.name.clone();
        let step = |(step, &can_undo): (usize, &bool)| {
            let compensation = can_undo.then(|| json!({"event_type": "Undo", "attempts": 2}));
            let command = json!({"aggregate_type": "Work", "event_type": "Do"});
            json!({"name": step.to_string(), "command": command, "compensation": compensation, "timeout": "1h"})
        };
        let steps: Value = self.can_undo.iter().enumerate().map(step).collect();
        self.call(&format!("define_saga('{name}', '{steps}')")).await;
        self.call(&format!("start_saga('{name}', 1)")).await;
        let trouble = self.random.u8(1..8);
        for _ in 0..self.random.u8(..60) {
            match self.random.u8(..24 + trouble) {
                0..11 => self.participate(false),
                11..22 => self.reply(false).await,
                22 => assert_eq!(self.call(&format!("start_saga('{name}', 1)")).await, "f"),
                23 => _ = self.call(&format!("retry_saga('{name}', 1)")).await,
                26 => _ = self.call(&format!("abort_saga('{name}', 1)")).await,
                _ => _ = self.call("fire_saga_timeouts('1 day')").await,
            }
        }
        self.settle().await;
    }

    /// Everything arrives at last, and everybody does as asked.
    async fn settle(&mut self) {
        for _ in 0..1000 {
            if !self.commands.is_empty() || !self.replies.is_empty() {
                self.participate(true);
                self.reply(true).await;
                continue;
            }
            let state = self.show("state").await;
            match state.as_str() {
                "compensating" => _ = self.call("fire_saga_timeouts('1 day')").await,
                "stuck" => _ = self.call(&format!("retry_saga('{}', 1)", self.name)).await,
                _ => return self.judge(&state),
            }
        }
        panic!("the saga never ends");
    }

    fn judge(&mut self, state: &str) {
        if state == "completed" {
            assert!(self.done.iter().all(|&done| done) && self.sent.len() == self.done.len(), "all is done, once");
            assert_eq!(self.ends, ["SagaCompleted"]);
        } else {
            assert_eq!((state, self.ends.last().unwrap().as_str()), ("compensated", "SagaCompensated"));
            assert!(!self.ends.contains(&"SagaCompleted".to_owned()));
            assert!(!self.done.iter().zip(&self.can_undo).any(|(&done, &can)| done && can), "work was left in place");
        }
        self.tally.extend(self.ends.iter().cloned());
    }
}

/// Any message, which an unreliable network may also keep for another delivery.
fn take<T: Clone>(messages: &mut Vec<T>, random: &mut Rng, reliably: bool) -> Option<T> {
    let index = random.choice(0..messages.len())?;
    Some(if !reliably && random.u8(..4) == 0 { messages[index].clone() } else { messages.swap_remove(index) })
}

#[tokio::test]
async fn a_saga_ends_with_all_done_or_all_undone() {
    let (_postgres, db, _) = install(Postgres::options().without_preload()).await;
    let (db, mut tally) = (&db.connect().await, HashSet::new());
    for seed in 0..scale(300, 5000) {
        println!("seed {seed}");
        let mut random = Rng::with_seed(seed);
        let can_undo: Vec<bool> = (0..random.usize(1..=5)).map(|_| random.u8(..5) > 0).collect();
        let mut world = World {
            db,
            random,
            name: format!("seed-{seed}"),
            done: vec![false; can_undo.len()],
            can_undo,
            claimed: HashSet::new(),
            commands: Vec::new(),
            replies: Vec::new(),
            heard: HashMap::new(),
            sent: Vec::new(),
            ends: Vec::new(),
            tally: &mut tally,
        };
        db.run("BEGIN").await;
        world.live().await;
        db.run("ROLLBACK").await;
    }
    for case in ["SagaCompleted", "SagaStuck", "late compensating", "late compensated", "duplicate running"] {
        assert!(tally.contains(case), "no seed led to {case:?}");
    }
}
