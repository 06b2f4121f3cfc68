//! Running Kafka's jars.

use std::ffi::OsStr;
use std::process::Command;

use crate::process::isolated;
use crate::{environment, janitor};

pub const NEWEST: &str = "kafka";
/// For brokers that may be killed. The newest drops a transaction's markers for a partition that has no leader
/// (KAFKA-20734), and no client can mend that.
pub const STURDY: &str = "kafka-4.1";

/// Trades peak speed for a quick start.
pub const QUICK_JVM: &[&str] = &["-Xmx1g", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"];

/// A `java` command with Kafka's jars on its class path, which logs at `level` to its output.
pub fn java(program: impl AsRef<OsStr>, level: &str) -> Command {
    java_with(NEWEST, program, level)
}

pub fn java_with(jars: &str, program: impl AsRef<OsStr>, level: &str) -> Command {
    let mut command = isolated(program);
    command.arg("-cp").arg(environment::jars(jars).join("*"));
    // Its compression libraries unpack themselves there, and a killed JVM leaves them behind.
    command.arg(format!("-Djava.io.tmpdir={}", janitor::folder().display()));
    command.args(["-XX:-UsePerfData", &format!("-Dlog4j2.level={level}")]);
    command
}

/// The text of a Java properties file. Of two lines with one name, the later wins.
pub fn properties<'a>(settings: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    settings.into_iter().map(|(name, value)| format!("{name}={value}\n")).collect()
}
