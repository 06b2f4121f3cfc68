//! Completions and man pages, made from the same definitions as `--help`.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use clap::Command;
use clap_complete::Shell;

pub fn print_completions(shell: Shell, mut command: Command) -> Result<()> {
    // The generator panics when a write fails, as into a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "outbox", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}

pub fn write_man_pages(folder: &Path, command: Command) -> Result<()> {
    std::fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(command, folder))
        .with_context(|| format!("cannot write to {}", folder.display()))
}
