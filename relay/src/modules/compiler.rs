//! Turns a module's bytes into machine code.

use std::num::NonZeroUsize;
use std::thread;
use std::time::Duration;

use wasmtime::component::{Component, HasSelf, Linker};
use wasmtime::{Config, Engine};

use super::bindings::{ModulePre, host};
use super::sandbox::Sandbox;
use super::wasi::Wasi;

/// How often a running call has its time checked.
const TICK: Duration = Duration::from_millis(50);

pub type Compiled = ModulePre<Sandbox>;

pub struct Compiler(Linker<Sandbox>);

impl Compiler {
    pub fn new() -> wasmtime::Result<Self> {
        let engine =
            Engine::new(Config::new().epoch_interruption(true).wasm_backtrace_max_frames(None::<NonZeroUsize>))?;
        let weak = engine.weak();
        thread::Builder::new().name("module-clock".into()).spawn(move || {
            while weak.upgrade().inspect(Engine::increment_epoch).is_some() {
                thread::sleep(TICK);
            }
        })?;
        let mut linker = Linker::new(&engine);
        host::add_to_linker::<_, HasSelf<_>>(&mut linker, |sandbox: &mut Sandbox| sandbox)?;
        Wasi::link(&mut linker, |sandbox| &mut sandbox.wasi)?;
        Ok(Self(linker))
    }

    pub fn compile(&self, wasm: &[u8]) -> wasmtime::Result<Compiled> {
        let component = outbox_component::to_component(wasm).map_err(|error| wasmtime::format_err!("{error:#}"))?;
        ModulePre::new(self.0.instantiate_pre(&Component::new(self.0.engine(), component)?)?)
    }
}
