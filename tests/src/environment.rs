//! Where `make` has left what the harness starts, and what it asked for.

use std::env;
use std::path::PathBuf;

fn from_make(variable: &str) -> String {
    env::var(variable).unwrap_or_else(|_| {
        panic!("this needs PostgreSQL and Kafka, which make provides: run `make test`, or `make test T=<filter>`")
    })
}

fn made(path: &str, remedy: &str) -> PathBuf {
    let path = PathBuf::from(from_make("HARNESS_TARGET")).join(path);
    path.canonicalize().unwrap_or_else(|_| panic!("{} is missing: run `{remedy}`", path.display()))
}

/// `quick` under `make test`, `full` under `make test-full`.
pub fn scale<T>(quick: T, full: T) -> T {
    if env::var_os("HARNESS_FULL").is_some() { full } else { quick }
}

/// The major of PostgreSQL under test.
pub fn major() -> u32 {
    from_make("HARNESS_PG").parse().expect("PG is a major version, such as 18")
}

/// The cargo profile that the extension and the relay were built with.
pub fn profile() -> String {
    from_make("HARNESS_PROFILE")
}

pub fn postgres_bin(major: u32) -> PathBuf {
    made(&format!("stack/postgresql-{major}-{}", profile()), &format!("make postgres-{major}"))
}

pub fn relay_binary() -> PathBuf {
    let profile = profile();
    made(&format!("{}/outbox", if profile == "dev" { "debug" } else { &profile }), "make stack")
}

/// The folder of jars of `kafka` or `debezium`.
pub fn jars(name: &str) -> PathBuf {
    made(&format!("stack/{name}"), &format!("scripts/need-jars {name}"))
}

/// The folder of `prometheus` and `promtool`.
pub fn prometheus_bin() -> PathBuf {
    made("stack/prometheus", "scripts/need-prometheus")
}

/// An example module's file.
pub fn module(name: &str) -> PathBuf {
    made(&format!("modules/{name}.wasm"), "scripts/build-modules")
}

/// The folder in which a language's recipe was built.
pub fn driver(language: &str) -> PathBuf {
    made(&format!("drivers/{language}"), "scripts/build-drivers")
}

pub fn in_checkout(path: &str) -> PathBuf {
    PathBuf::from(concat!(env!("CARGO_MANIFEST_DIR"), "/..")).join(path)
}
