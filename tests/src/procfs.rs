//! What Linux tells of processes.

use std::fs;
use std::os::unix::fs::MetadataExt;

pub(crate) fn is_root() -> bool {
    fs::metadata("/proc/self").expect("the harness needs Linux").uid() == 0
}

/// A line of /proc/PID/status, such as `VmRSS`. `None` once the process is gone.
pub fn status_field(pid: u32, name: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim().to_owned()))
}

pub(crate) fn state(pid: u32) -> Option<char> {
    status_field(pid, "State")?.chars().next()
}

pub fn children_of(parent: u32) -> Vec<u32> {
    let parent = parent.to_string();
    let pids = fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    pids.filter(|&pid| status_field(pid, "PPid").as_ref() == Some(&parent)).collect()
}
