//! The keeper's side of its decoder: starting it, joining its stream, and giving it up.
//!
//! A slot yields the transactions that commit after it became consistent. All earlier ones have
//! their stamps by then. So the keeper joins once every transaction that held a stamp at that moment
//! has ended and the table reader has batched those stamps. Both may see the same transaction; the
//! coverage tells.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::stream::Stream;
use crate::decoder::Decoded;
use crate::pg::{self, Barrier, Received, Receiver, catalog, query, worker};
use crate::registry::{Database, Registry};
use crate::settings;

const QUEUE_BYTES: usize = 4 << 20;
const RESTART_DELAY: Duration = Duration::from_secs(5);

pub struct Feed {
    shared: &'static Database,
    link: Option<Link>,
    next_start: Instant,
}

struct Link {
    queue: Receiver,
    phase: Phase,
    /// The last message, and how much of it is in batches.
    message: Vec<u8>,
    taken: usize,
}

enum Phase {
    CreatingSlot,
    Joining { stamp_holders: Barrier, end: i64 },
    Decoding,
}

/// Why [`Feed::fill`] stopped.
pub enum Filled {
    Drained,
    More,
    /// The next transaction is in the WAL but not visible yet, as while it waits for a standby.
    NotVisible,
}

impl Feed {
    pub fn new(shared: &'static Database) -> Self {
        shared.decoding.store(false, SeqCst);
        shared.decoder_problem.set("");
        Self { shared, link: None, next_start: Instant::now() }
    }

    pub fn is_decoding(&self) -> bool {
        matches!(self.link, Some(Link { phase: Phase::Decoding, .. }))
    }

    /// Starts or stops the decoder as needed. Call it outside a transaction.
    pub fn supervise(&mut self) {
        if !pg::wal::is_logical() {
            self.shared.decoder_problem.set("wal_level is not logical");
        } else if Registry::get().is_some_and(|registry| registry.starved.load(SeqCst)) {
            self.give_up(Some("a keeper needs the decoder's worker slot; raise max_worker_processes"));
        } else if self.link.is_some() {
            if self.shared.retained_wal_bytes() > settings::max_slot_wal_bytes() {
                self.give_up(Some("the decoder's slot held more WAL than outbox.max_slot_wal and was given up"));
            }
        } else if Instant::now() >= self.next_start && self.shared.decoder.pid().is_none() {
            self.shared.restart_lsn.store(0, SeqCst);
            let queue = Receiver::create(QUEUE_BYTES, |handle| {
                worker::spawn(worker::Kind::Decoder, pg::current_database(), handle)
            });
            self.link = queue.map(|queue| Link { queue, phase: Phase::CreatingSlot, message: Vec::new(), taken: 0 });
            if self.link.is_none() {
                self.give_up(Some("no background worker slot is free for the decoder; raise max_worker_processes"));
            }
        }
    }

    /// Call it in each transaction that may fill a batch. `erase()` cannot run during one.
    pub fn heed_erasure(&mut self) -> bool {
        let erased = self.shared.erased_unbatched.swap(false, SeqCst);
        if erased {
            self.give_up(Some("the decoder restarts after outbox.erase()"));
        }
        erased
    }

    fn give_up(&mut self, reason: Option<&str>) {
        self.link = None;
        self.next_start = Instant::now() + RESTART_DELAY;
        self.shared.decoding.store(false, SeqCst);
        if let Some(reason) = reason {
            self.shared.decoder_problem.set(reason);
        }
    }

    /// Whether a message waits. Notices a decoder that has ended.
    pub fn receive(&mut self) -> bool {
        let Some(link) = &mut self.link else { return false };
        if link.taken < link.message.len() {
            return true;
        }
        link.taken = 0;
        match link.queue.receive(&mut link.message) {
            Received::Message => return true,
            Received::Nothing => {}
            Received::Ended => self.give_up(None),
        }
        false
    }

    /// Once the table reader has batched every stamp before the one returned, call [`Self::join`].
    pub fn join_point(&mut self) -> Option<i64> {
        if matches!(self.link.as_ref()?.phase, Phase::CreatingSlot) && self.receive() {
            let end = query(c"SELECT outbox._last_stamp() + 1", &[], |row| row.int(0))[0];
            self.link.as_mut()?.phase = Phase::Joining { stamp_holders: stamp_holders(), end };
        }
        match &mut self.link.as_mut()?.phase {
            Phase::Joining { stamp_holders, end } => stamp_holders.has_passed().then_some(*end),
            _ => None,
        }
    }

    pub fn join(&mut self) {
        if let Some(link) = &mut self.link {
            link.phase = Phase::Decoding;
            self.shared.decoder_problem.set("");
            self.shared.decoding.store(true, SeqCst);
            self.shared.decoder.wake();
        }
    }

    /// Fills the batch with decoded transactions, in the order of their commits.
    pub fn fill(&mut self, stream: &mut Stream) -> Filled {
        while !stream.is_full() && stream.coverage.partial.is_none() {
            let Some(link) = self.receive().then_some(self.link.as_mut()).flatten() else { return Filled::Drained };
            let Some((transaction, rest)) = Decoded::read(&link.message[link.taken..]) else { continue };
            if !stream.coverage.contains(transaction.stamp) {
                if pg::is_in_progress(transaction.xid) {
                    return Filled::NotVisible;
                } else if transaction.entries.is_empty() {
                    stream.coverage.advance(transaction.stamp, 0, false);
                } else {
                    stream.entries.0.extend_from_slice(transaction.entries);
                    stream.count(transaction.events, transaction.stamped_at);
                    stream.coverage.advance(transaction.stamp, transaction.events, true);
                }
            }
            link.taken = link.message.len() - rest.len();
        }
        Filled::More
    }
}

/// The transactions that have a stamp and have not ended: taking a value locks a sequence until then.
pub fn stamp_holders() -> Barrier {
    Barrier::behind_writers_of(catalog::required_relation("_stamp"))
}
