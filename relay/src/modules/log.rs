//! A module's log, which all of its instances share so that its rate does not grow with the cores.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::bindings::Level;
use super::fault::bounded;

type Sink = Box<dyn Fn(Level, &str) + Send + Sync>;

pub struct Log {
    lines_a_second: u32,
    /// When the current second began, and the lines offered since.
    window: Mutex<(Instant, u64)>,
    sink: Sink,
}

impl Log {
    pub fn new(lines_a_second: u32, sink: impl Fn(Level, &str) + Send + Sync + 'static) -> Self {
        Self { lines_a_second, window: Mutex::new((Instant::now(), 0)), sink: Box::new(sink) }
    }

    pub fn to_tracing(lines_a_second: u32, module: String, version: i32) -> Self {
        Self::new(lines_a_second, move |level, line| match level {
            Level::Debug => tracing::debug!(module, version, "{line}"),
            Level::Info => tracing::info!(module, version, "{line}"),
            Level::Warn => tracing::warn!(module, version, "{line}"),
            Level::Error => tracing::error!(module, version, "{line}"),
        })
    }

    pub fn write(&self, level: Level, line: &str) {
        let rate = u64::from(self.lines_a_second);
        let offered = {
            let mut window = self.window.lock().expect("nothing panics while it holds the window");
            if window.0.elapsed() >= Duration::from_secs(1) {
                *window = (Instant::now(), 0);
            }
            window.1 += 1;
            window.1
        };
        if offered <= rate {
            (self.sink)(level, &bounded(line));
        } else if offered == rate + 1 && rate > 0 {
            (self.sink)(Level::Warn, &format!("lines past {rate} a second are left out (--module-log-rate)"));
        }
    }
}
