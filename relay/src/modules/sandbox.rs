//! What one instance of a module can reach, and the meters on it.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::time::{ClockId, clock_gettime};
use wasmtime::{ResourceLimiter, Result, UpdateDeadline};
use wasmtime_wasi::{WasiCtxView, WasiView};

use super::bindings::{Level, host};
use super::fault::Fault;
use super::limits::{Limits, in_bytes};
use super::log::Log;
use super::lookups::Lookups;
use super::wasi::Wasi;

/// The most core instances, memories or tables in a component. One made by componentize-py has some dozens.
const MAX_PARTS: usize = 500;

/// What the instances of one module share.
pub struct Surroundings {
    pub limits: Limits,
    pub log: Log,
    pub lookups: Arc<dyn Lookups>,
}

pub struct Sandbox {
    pub surroundings: Arc<Surroundings>,
    pub wasi: Wasi,
    memory_bytes: usize,
    /// The thread's processor time at the call's first tick. Few calls see a tick, so few pay for reading it.
    first_tick: Option<Duration>,
    lookups_made: u32,
}

impl Sandbox {
    pub fn new(surroundings: Arc<Surroundings>) -> Self {
        Self { surroundings, wasi: Wasi::new(), memory_bytes: 0, first_tick: None, lookups_made: 0 }
    }

    pub fn begin_call(&mut self) {
        self.first_tick = None;
        self.lookups_made = 0;
    }

    /// Counts processor time, so that a frozen or starved relay, or a slow lookup, is not held against an event.
    pub fn tick(&mut self) -> Result<UpdateDeadline> {
        let now = Duration::try_from(clock_gettime(ClockId::ThreadCPUTime))?;
        let limit = self.surroundings.limits.module_time;
        if now - *self.first_tick.get_or_insert(now) >= limit {
            return crash(format!("ran for more than {} (--module-time)", humantime::format_duration(limit)));
        }
        Ok(UpdateDeadline::Continue(1))
    }

    fn grow(&mut self, bytes: usize) -> Result<bool> {
        let limit = self.surroundings.limits.module_memory;
        self.memory_bytes = self.memory_bytes.saturating_add(bytes);
        if self.memory_bytes > in_bytes(limit) {
            return crash(format!("needed more than {limit} of memory (--module-memory)"));
        }
        Ok(true)
    }
}

fn crash<T>(reason: String) -> Result<T> {
    Err(Fault::Crashed(reason).into())
}

/// All of an instance's memories and tables count towards one limit.
impl ResourceLimiter for Sandbox {
    fn memory_growing(&mut self, current: usize, desired: usize, _: Option<usize>) -> Result<bool> {
        self.grow(desired - current)
    }

    fn table_growing(&mut self, current: usize, desired: usize, _: Option<usize>) -> Result<bool> {
        self.grow((desired - current).saturating_mul(size_of::<usize>()))
    }

    fn instances(&self) -> usize {
        MAX_PARTS
    }

    fn tables(&self) -> usize {
        MAX_PARTS
    }

    fn memories(&self) -> usize {
        MAX_PARTS
    }
}

impl host::Host for Sandbox {
    fn log(&mut self, level: Level, message: String) -> Result<()> {
        self.surroundings.log.write(level, &message);
        Ok(())
    }

    fn now(&mut self) -> Result<u64> {
        Ok(SystemTime::now().duration_since(UNIX_EPOCH)?.as_micros().try_into()?)
    }

    fn lookup(&mut self, name: String, key: String) -> Result<Option<String>> {
        let limit = self.surroundings.limits.module_lookups;
        if self.lookups_made == limit {
            return crash(format!("made more than {limit} lookups (--module-lookups)"));
        }
        self.lookups_made += 1;
        Ok(self.surroundings.lookups.row(name, key)?)
    }

    fn abort(&mut self, message: String) -> Result<()> {
        crash(message)
    }
}

impl WasiView for Sandbox {
    fn ctx(&mut self) -> WasiCtxView<'_> {
        self.wasi.view()
    }
}
