//! Joins a module's function to the WIT world. Only the code that the attribute writes calls this.

use std::cell::RefCell;
use std::fmt::Display;

use serde::de::DeserializeOwned;

use crate::Event;

pub mod bindings {
    wit_bindgen::generate!({ path: "wit", pub_export_macro: true, additional_derives: [Clone, PartialEq] });
}

pub use bindings::exports::outbox::module::transformer as wit;

type Outputs = Result<Vec<wit::Output>, String>;
type Transform = Box<dyn Fn(Event) -> Outputs>;

thread_local! {
    static MODULE: RefCell<Option<Transform>> = const { RefCell::new(None) };
}

#[diagnostic::on_unimplemented(
    message = "a module cannot return `{Self}`",
    note = "return an `Event`, an `Option<Event>` or a `Vec<Event>`, or a `Result` of one of those"
)]
pub trait Returned {
    fn into_outputs(self) -> Outputs;
}

impl Returned for Event {
    fn into_outputs(self) -> Outputs {
        Some(self).into_outputs()
    }
}

impl Returned for Option<Event> {
    fn into_outputs(self) -> Outputs {
        Ok(self.into_iter().map(Event::into_output).collect())
    }
}

impl Returned for Vec<Event> {
    fn into_outputs(self) -> Outputs {
        Ok(self.into_iter().map(Event::into_output).collect())
    }
}

impl<T: Returned, E: Display> Returned for Result<T, E> {
    fn into_outputs(self) -> Outputs {
        self.map_err(|error| format!("{error:#}"))?.into_outputs()
    }
}

pub fn install<R: Returned>(module: impl Fn(Event) -> R + 'static) -> Result<(), String> {
    report_panics();
    MODULE.set(Some(Box::new(move |event| module(event).into_outputs())));
    Ok(())
}

pub fn install_with_config<C: DeserializeOwned + 'static, R: Returned>(
    module: impl Fn(Event, &C) -> R + 'static,
    config: &str,
) -> Result<(), String> {
    report_panics();
    let config: C = serde_json::from_str(config).map_err(|error| error.to_string())?;
    install(move |event| module(event, &config))
}

pub fn transform(input: wit::Event) -> Outputs {
    MODULE.with_borrow(|module| module.as_ref().expect("the relay configures a module first")(Event::received(input)))
}

/// Without this, a panic would reach the relay as a bare `unreachable`.
fn report_panics() {
    #[cfg(target_arch = "wasm32")]
    std::panic::set_hook(Box::new(|panic| {
        bindings::outbox::module::host::abort(&panic.to_string().replacen(":\n", ": ", 1));
    }));
}
