//! One running copy of a module.

use std::sync::Arc;

use wasmtime::Store;

use super::bindings::{Input, Level, Module, Output};
use super::compiler::Compiled;
use super::fault::Fault;
use super::limits::in_bytes;
use super::sandbox::{Sandbox, Surroundings};

/// Room beside the records' bytes for the lists that describe them.
const OUTPUT_OVERHEAD_BYTES: usize = 1 << 20;

/// After a fault other than a rejection, an instance must not be called again.
pub struct Instance {
    store: Store<Sandbox>,
    exports: Module,
}

impl Instance {
    pub fn start(compiled: &Compiled, config: &str, surroundings: Arc<Surroundings>) -> Result<Self, String> {
        let output_bytes = in_bytes(surroundings.limits.module_output);
        let mut store = Store::new(compiled.engine(), Sandbox::new(surroundings));
        store.limiter(|sandbox| sandbox);
        store.epoch_deadline_callback(|mut store| store.data_mut().tick());
        // Bounds what is copied out before it can be counted: many records can point at the same large bytes.
        store.set_hostcall_fuel(output_bytes.saturating_add(OUTPUT_OVERHEAD_BYTES));

        let exports = metered(&mut store, |store| compiled.instantiate(store)).map_err(|fault| fault.to_string())?;
        metered(&mut store, |store| exports.outbox_module_transformer().call_configure(store, config))
            .map_err(|fault| fault.to_string())?
            .map_err(|reason| format!("it refused its config: {reason}"))?;
        Ok(Self { store, exports })
    }

    pub fn transform(&mut self, input: Input) -> Result<Vec<Output>, Fault> {
        metered(&mut self.store, |store| self.exports.outbox_module_transformer().call_transform(store, input))?
            .map_err(Fault::Rejected)
    }
}

fn metered<T>(
    store: &mut Store<Sandbox>,
    call: impl FnOnce(&mut Store<Sandbox>) -> wasmtime::Result<T>,
) -> Result<T, Fault> {
    store.data_mut().begin_call();
    store.set_epoch_deadline(1);
    let result = call(store);
    let sandbox = store.data();
    match (result.map_err(explain), sandbox.wasi.take_printed()) {
        // Python and JavaScript print an uncaught exception and then trap.
        (Err(Fault::Crashed(reason)), Some(printed)) => Err(Fault::Crashed(format!("{reason}; it printed: {printed}"))),
        (result, printed) => {
            printed
                .iter()
                .flat_map(|text| text.lines())
                .for_each(|line| sandbox.surroundings.log.write(Level::Info, line));
            result
        }
    }
}

fn explain(error: wasmtime::Error) -> Fault {
    error.downcast().unwrap_or_else(|error| {
        let reason = format!("{error:#}");
        // Wasmtime does not export this error's type.
        if reason.contains("fuel allocated for hostcalls") {
            return Fault::Crashed("handed over more bytes than --module-output allows".into());
        }
        Fault::Crashed(reason)
    })
}
