//! The rules in this folder under random schedules of faults.
//!
//! Sifting, holds, the breaker and the cursor are the real ones. PostgreSQL, Kafka and the order of a relay's calls
//! to them are a model, which the tests in tests/ cover for real. `PROPTEST_RNG_SEED` repeats a run.

use std::collections::{BTreeMap, BTreeSet};

use outbox_batch::{Event, Payload};
use proptest::collection::vec;
use proptest::prelude::*;
use uuid::Uuid;

use super::breaker::Breaker;
use super::cursor::Cursor;
use super::failure::Failure;
use super::holds::Holds;
use super::sift::{Attempt, Halt, Placed, Sifted, Slice};

const AGGREGATES: [&str; 4] = ["a", "b", "c", "d"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Flaw {
    None,
    Refused,
    FailsInModule,
    MakesModuleWait,
}

#[derive(Clone, Debug)]
enum Step {
    /// Modules get through only `tried` of the events.
    Deliver {
        events: usize,
        tried: usize,
    },
    Commit,
    Acknowledge,
    Retry {
        events: usize,
        tried: usize,
    },
    /// An operator mends an event and releases its aggregate.
    Mend(usize),
    /// The relay dies before that many more calls to PostgreSQL or Kafka have returned.
    CrashAfter(usize),
    Backup,
    Rewind,
}

#[derive(Clone, Default)]
struct Database {
    acknowledged: i64,
    parked: i64,
    /// Each dead letter's round.
    letters: BTreeMap<i64, Option<Uuid>>,
    released: BTreeSet<&'static str>,
}

#[derive(Default)]
struct Kafka {
    /// Aborted records too.
    log: Vec<i64>,
    open: Vec<i64>,
    committed: Vec<i64>,
    cursor: Option<Vec<u8>>,
}

struct Crash;

struct World {
    stream: Vec<Placed<'static>>,
    flaws: Vec<Flaw>,
    database: Database,
    backup: Database,
    kafka: Kafka,
    calls_left: usize,
    cursor: Cursor,
    committed: i64,
    holds: Holds,
    breaker: Breaker,
}

impl World {
    fn new(events: &[(usize, Flaw)]) -> Self {
        let event = |aggregate: usize| Event {
            id: "",
            aggregate_type: "Order",
            aggregate_id: AGGREGATES[aggregate],
            event_type: "",
            created_at: 0,
            schema_version: None,
            headers: None,
            payload: Payload::Tombstone,
        };
        // An event's time is its position, so that a candidate can be told from its neighbours.
        let place = |(position, &(aggregate, _))| (position, Event { created_at: position, ..event(aggregate) });
        Self {
            stream: (1..).zip(events).map(place).collect(),
            flaws: events.iter().map(|&(_, flaw)| flaw).collect(),
            database: Database::default(),
            backup: Database::default(),
            kafka: Kafka::default(),
            calls_left: usize::MAX,
            cursor: Cursor::default(),
            committed: 0,
            holds: Holds::default(),
            breaker: Breaker::new(3),
        }
    }

    fn placed(&self, position: i64) -> Placed<'static> {
        self.stream[position as usize - 1]
    }

    fn aggregate(&self, position: i64) -> &'static str {
        self.placed(position).1.aggregate_id
    }

    /// Follows each effect, so a crash here is also a call that succeeded and reported an error.
    fn survive(&mut self) -> Result<(), Crash> {
        self.calls_left = self.calls_left.checked_sub(1).ok_or(Crash)?;
        Ok(())
    }

    fn new_session(&mut self) {
        self.kafka.open.clear();
        let stored = self.kafka.cursor.as_deref().map(|json| Cursor::from_json(json).unwrap()).unwrap_or_default();
        let Database { acknowledged, parked, letters, .. } = &mut self.database;
        if stored.parked <= (*acknowledged).max(*parked) {
            *acknowledged = stored.position.max(*acknowledged);
        }
        *parked = (*acknowledged).min(*parked);
        letters.retain(|position, round| position <= acknowledged && (round.is_none() || *round != stored.round));
        letters.values_mut().for_each(|round| *round = None);
        self.cursor.resume(Some(&stored), *acknowledged, None);
        if self.cursor.must_replace(Some(&stored)) {
            self.kafka.cursor = Some(self.cursor.to_json());
        }
        (self.committed, self.calls_left, self.breaker) = (self.cursor.position, usize::MAX, Breaker::new(3));
        self.load_holds();
    }

    fn load_holds(&mut self) {
        self.holds = Holds::default();
        for &position in self.database.letters.keys() {
            self.holds.insert("Order", self.aggregate(position));
        }
    }

    fn sift(&mut self, events: &[Placed<'static>], tried: usize) -> Result<Sifted<'static>, Crash> {
        let slice = Slice::of(events, &self.holds);
        let candidates: Vec<i64> = slice.free().iter().take(tried).map(|event| event.created_at).collect();
        let failure = || Failure { error: String::new(), module: None, attempts: 1 };
        let sifted = slice.sift(&candidates, &mut self.holds, &mut self.breaker, |event, &position| {
            assert_eq!(event.created_at, position, "an event was paired with another's candidate");
            let flaw = &mut self.flaws[position as usize - 1];
            Ok(match *flaw {
                Flaw::None => {
                    self.kafka.log.push(position);
                    self.kafka.open.push(position);
                    self.calls_left = self.calls_left.checked_sub(1).ok_or(anyhow::anyhow!("crashed"))?;
                    Attempt::Sent
                }
                Flaw::Refused => Attempt::Refused(failure()),
                Flaw::FailsInModule => Attempt::Failed(failure()),
                Flaw::MakesModuleWait => {
                    *flaw = Flaw::None;
                    Attempt::Wait(String::new())
                }
            })
        });
        let sifted = sifted.map_err(|_| Crash)?;
        if matches!(sifted.halt, Some(Halt::Tripped)) {
            for position in self.breaker.reset() {
                self.database.released.insert(self.aggregate(position));
            }
        }
        Ok(sifted)
    }

    fn deliver(&mut self, events: usize, tried: usize) -> Result<(), Crash> {
        let events: Vec<Placed> = self.stream[self.cursor.position as usize..].iter().take(events).copied().collect();
        let sifted = self.sift(&events, tried)?;
        for (position, _) in &sifted.parked {
            assert!(self.database.letters.insert(*position, None).is_none(), "{position} was parked twice");
            self.database.parked = *position;
        }
        self.survive()?;
        sifted.advance(&mut self.cursor, &events, Uuid::nil());
        Ok(())
    }

    fn commit(&mut self) -> Result<(), Crash> {
        self.kafka.committed.append(&mut self.kafka.open);
        self.kafka.cursor = Some(self.cursor.to_json());
        self.survive()?;
        self.committed = self.cursor.position;
        Ok(())
    }

    fn acknowledge(&mut self) -> Result<(), Crash> {
        self.database.acknowledged = self.database.acknowledged.max(self.committed);
        self.survive()
    }

    fn retry(&mut self, events: usize, tried: usize) -> Result<(), Crash> {
        self.commit()?;
        self.acknowledge()?;
        let released = |position: &&i64| self.database.released.contains(self.aggregate(**position));
        let mut letters: Vec<Placed> = self.database.letters.keys().filter(released).map(|&p| self.placed(p)).collect();
        letters.sort_by_key(|(position, event)| (event.aggregate_id, *position));
        letters.truncate(events);
        self.holds = Holds::default();
        let sifted = self.sift(&letters, tried)?;
        let round = Some(Uuid::new_v4());
        self.database.letters.extend(sifted.sent(&letters).into_iter().map(|position| (position, round)));
        self.survive()?;
        self.cursor.round = round;
        self.commit()?;
        self.database.letters.retain(|_, marked| *marked != round);
        self.survive()?;
        for (position, _) in sifted.failures {
            self.database.released.remove(self.aggregate(position));
        }
        self.load_holds();
        Ok(())
    }

    fn mend(&mut self, index: usize) {
        self.flaws[index] = Flaw::None;
        self.database.released.insert(self.stream[index].1.aggregate_id);
    }

    fn take(&mut self, step: &Step) {
        let result = match *step {
            Step::Deliver { events, tried } => self.deliver(events, tried),
            Step::Commit => self.commit(),
            Step::Acknowledge => self.acknowledge(),
            Step::Retry { events, tried } => self.retry(events, tried),
            Step::Mend(choice) => return self.mend(choice % self.flaws.len()),
            Step::CrashAfter(calls) => return self.calls_left = calls,
            Step::Backup => return self.backup = self.database.clone(),
            Step::Rewind => {
                self.database = self.backup.clone();
                Err(Crash)
            }
        };
        if result.is_err() {
            self.new_session();
        }
    }

    /// Follows the schedule, then delivers the rest, then mends and retries everything.
    fn run(&mut self, schedule: &[Step]) {
        let flawed = self.stream.iter().zip(&self.flaws).filter(|(_, flaw)| **flaw != Flaw::None);
        let flawed: BTreeSet<&str> = flawed.map(|((_, event), _)| event.aggregate_id).collect();
        schedule.iter().for_each(|step| self.take(step));
        self.calls_left = usize::MAX;
        let all = self.stream.len();
        (0..all * 2).for_each(|_| self.take(&Step::Deliver { events: all, tried: all }));
        self.take(&Step::Commit);
        for &position in self.database.letters.keys() {
            assert!(flawed.contains(self.aggregate(position)), "{position} waits behind another aggregate's event");
        }
        (0..all).for_each(|index| self.mend(index));
        self.take(&Step::Retry { events: all, tried: all });
        assert_eq!(self.database.letters.len(), 0);
    }

    /// Every event is among the records, and first appears after those before it in its aggregate.
    fn assert_complete_and_ordered(&self, records: &[i64]) {
        let mut seen = BTreeSet::new();
        let mut firsts: Vec<i64> = records.iter().copied().filter(|&position| seen.insert(position)).collect();
        let mut expected: Vec<i64> = self.stream.iter().map(|(position, _)| *position).collect();
        for positions in [&mut firsts, &mut expected] {
            positions.sort_by_key(|&position| self.aggregate(position));
        }
        assert_eq!(firsts, expected);
    }
}

fn events() -> impl Strategy<Value = Vec<(usize, Flaw)>> {
    let flaw = prop_oneof![
        15 => Just(Flaw::None),
        1 => Just(Flaw::Refused),
        2 => Just(Flaw::FailsInModule),
        1 => Just(Flaw::MakesModuleWait),
    ];
    vec((0..AGGREGATES.len(), flaw), 1..60)
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        4 => (1..10usize, 0..12usize).prop_map(|(events, tried)| Step::Deliver { events, tried }),
        2 => Just(Step::Commit),
        1 => Just(Step::Acknowledge),
        2 => (1..10usize, 0..12usize).prop_map(|(events, tried)| Step::Retry { events, tried }),
        3 => (0..60usize).prop_map(Step::Mend),
        2 => (0..8usize).prop_map(Step::CrashAfter),
    ]
}

#[test]
fn a_rewound_historys_cursor_is_not_trusted_after_a_later_dead_letter() {
    let mut world = World::new(&[(0, Flaw::Refused), (1, Flaw::Refused)]);
    let deliver = |events| Step::Deliver { events, tried: events };
    let rewind = [deliver(1), Step::Commit, Step::Mend(0), Step::Rewind];
    world.run(&[&rewind[..], &[Step::CrashAfter(1), deliver(2)]].concat());
    world.assert_complete_and_ordered(&world.kafka.committed);
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(1000))]

    #[test]
    fn crashes_leave_each_event_once_and_in_order(events in events(), schedule in vec(step(), 0..80)) {
        let mut world = World::new(&events);
        world.run(&schedule);
        world.assert_complete_and_ordered(&world.kafka.committed);
        world.assert_complete_and_ordered(&world.kafka.log);
        prop_assert_eq!(world.kafka.committed.len(), events.len());
    }

    #[test]
    fn rewinds_cause_nothing_worse_than_repeats(
        events in events(),
        schedule in vec(prop_oneof![12 => step(), 1 => Just(Step::Backup), 1 => Just(Step::Rewind)], 0..80),
    ) {
        let mut world = World::new(&events);
        world.run(&schedule);
        world.assert_complete_and_ordered(&world.kafka.committed);
    }
}
