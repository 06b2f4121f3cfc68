//! The keeper is the only writer of a database's batches.
//!
//! Each batch is stored in one transaction with the coverage that it leads to, and that is all the
//! state there is. On any error the keeper exits, the launcher starts another, and that one begins
//! with the table reader as every keeper does.

mod chores;
mod coverage;
mod feed;
mod stream;
mod table_reader;
mod upkeep;

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use pgrx::pg_sys::Oid;

use self::feed::{Feed, Filled};
use self::stream::Stream;
use self::table_reader::TableReader;
use self::upkeep::Upkeep;
use crate::pace::Pace;
use crate::pg::{catalog, lock, query, wal, worker};
use crate::registry::Database;
use crate::settings;

const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);
/// Commits wake the keeper. This is for watching the slot.
const IDLE_WAIT: Duration = Duration::from_millis(200);

pub fn run(shared: &'static Database) {
    let extension = Extension::find(shared);
    while !extension.transaction(|| query(c"SELECT outbox._settle()", &[], |row| row.int(0) != 0))[0] {
        wait(IDLE_WAIT);
    }
    let stream = extension.transaction(Stream::load);
    let mut keeper = Keeper { shared, extension, stream, feed: Feed::new(shared), reader: TableReader::default() };
    let mut upkeep = Upkeep::default();
    let mut next_upkeep = Instant::now();
    let mut last_progress = Instant::now();
    let (mut pace, mut round_start) = (Pace::new(Instant::now()), keeper.stream.end_position);
    loop {
        keeper.feed.supervise();
        let filled = keeper.store_next_batch();
        if matches!(filled, Filled::Drained) {
            let events = keeper.stream.end_position - std::mem::replace(&mut round_start, keeper.stream.end_position);
            // The decoder rests for both.
            if !keeper.feed.is_decoding() {
                std::thread::sleep(pace.rest_after(events, Instant::now()));
            }
        }
        if Instant::now() >= next_upkeep {
            keeper.extension.transaction(|| exit_if_restoring(&keeper.stream));
            upkeep.run(&keeper.extension, &mut keeper.stream.coverage);
            next_upkeep = Instant::now() + UPKEEP_INTERVAL;
            shared.keeper_problem.set("");
        }
        wait(match filled {
            Filled::More => Duration::ZERO,
            Filled::Drained => IDLE_WAIT,
            Filled::NotVisible => (last_progress.elapsed() / 4).clamp(Duration::from_millis(1), IDLE_WAIT),
        });
        if !matches!(filled, Filled::NotVisible) {
            last_progress = Instant::now();
        }
    }
}

fn wait(timeout: Duration) {
    worker::wait(timeout);
    if !settings::WORKERS.get() {
        worker::exit();
    }
}

/// A restore follows `CREATE EXTENSION`, so it can only meet a keeper that has stored nothing yet.
/// The next keeper waits for its end.
fn exit_if_restoring(stream: &Stream) {
    if stream.end_position == 0 && !query(c"SELECT FROM outbox._foreign_markers()", &[], |_| ()).is_empty() {
        worker::exit();
    }
}

struct Keeper {
    shared: &'static Database,
    extension: Extension,
    stream: Stream,
    feed: Feed,
    reader: TableReader,
}

impl Keeper {
    fn store_next_batch(&mut self) -> Filled {
        let Self { shared, extension, stream, feed, reader } = self;
        let from_decoder = feed.is_decoding() && stream.coverage.partial.is_none();
        if from_decoder && !feed.receive() {
            return if feed.is_decoding() { Filled::Drained } else { Filled::More };
        }
        let fill_and_store = || {
            let filled = if feed.heed_erasure() {
                Filled::More
            } else if from_decoder {
                feed.fill(stream)
            } else {
                let join_point = feed.join_point();
                if reader.read(stream, join_point.unwrap_or(i64::MAX)) {
                    Filled::More
                } else if join_point.is_some() {
                    feed.join();
                    Filled::More
                } else {
                    Filled::Drained
                }
            };
            exit_if_restoring(stream);
            stream.store_batch();
            filled
        };
        // Decoded transactions are on disk already. The table may show some that are not, and this commit flushes them.
        let filled = match from_decoder {
            true => wal::unflushed(|| extension.transaction(fill_and_store)),
            false => extension.transaction(fill_and_store),
        };
        if shared.end_position.swap(stream.end_position, SeqCst) != stream.end_position {
            shared.batch_stored.notify();
        }
        filled
    }
}

/// The installation that this keeper serves. The keeper exits when that is gone.
struct Extension {
    shared: &'static Database,
    oid: Oid,
}

impl Extension {
    fn find(shared: &'static Database) -> Self {
        match worker::transaction(catalog::extension) {
            Some(oid) => Self { shared, oid },
            None => {
                shared.lacks_extension.store(true, SeqCst);
                worker::exit()
            }
        }
    }

    /// `DROP EXTENSION` takes the same lock first, so the two cannot deadlock.
    fn transaction<T>(&self, work: impl FnOnce() -> T) -> T {
        worker::transaction(|| {
            lock::lock_extension(self.oid);
            if catalog::extension() != Some(self.oid) {
                self.shared.end_position.store(0, SeqCst);
                worker::exit();
            }
            work()
        })
    }
}
