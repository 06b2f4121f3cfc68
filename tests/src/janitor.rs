//! Cleans up after this process, even when Ctrl-C or SIGKILL leaves no destructor to run.
//!
//! All files live in one folder, which also lists the running children. A shell outside our process group waits for
//! our end of a pipe to close, then stops those children and removes the folder.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use tempfile::TempDir;

const SCRIPT: &str = r#"
trap '' HUP INT TERM
read -r _
cd "$1/children" || exit
for pid in $(ls); do kill -s "$(cat "$pid")" "$pid"; kill -s CONT "$pid"; done 2>/dev/null
for pid in $(ls); do
    for _ in $(seq 100); do grep -qs '^State:.[^Z]' "/proc/$pid/status" || break; sleep 0.1; done
done
grep -o "$1/[^ ]*" /proc/mounts | xargs -r umount --lazy
rm -rf "$1"
"#;

struct Janitor {
    folder: PathBuf,
    _shell: Child,
}

static JANITOR: LazyLock<Janitor> = LazyLock::new(|| {
    let folder = reachable_dir("outbox-", std::env::temp_dir()).keep();
    fs::create_dir(folder.join("children")).unwrap();
    let mut shell = Command::new("sh");
    shell.args(["-c", SCRIPT, "janitor"]).arg(&folder).stdin(Stdio::piped()).process_group(0);
    Janitor { folder, _shell: shell.spawn().expect("start sh") }
});

/// The server's user must be able to enter it.
fn reachable_dir(prefix: &str, parent: PathBuf) -> TempDir {
    let dir = TempDir::with_prefix_in(prefix, parent).expect("create a temporary folder");
    fs::set_permissions(&dir, Permissions::from_mode(0o755)).unwrap();
    dir
}

/// A folder that goes when it is dropped or the process ends.
pub fn scratch_dir() -> TempDir {
    reachable_dir("", JANITOR.folder.clone())
}

pub fn folder() -> &'static Path {
    &JANITOR.folder
}

fn entry(pid: u32) -> PathBuf {
    JANITOR.folder.join("children").join(pid.to_string())
}

pub fn watch(pid: u32, stop_signal: &str) {
    fs::write(entry(pid), stop_signal).unwrap();
}

pub fn forget(pid: u32) {
    fs::remove_file(entry(pid)).ok();
}
