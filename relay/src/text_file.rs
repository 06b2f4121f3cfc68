//! Reads the files that people write by hand.

use std::path::Path;

use anyhow::{Context, Result, ensure};

/// UTF-8, or what a byte order mark says.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!malformed, "{} is not UTF-8 text", path.display());
    Ok(text.into_owned())
}

/// The line break that an editor or `echo` adds is no part of the secret. Spaces are.
pub fn read_secret(path: &Path) -> Result<String> {
    let secret = read_text(path)?.trim_matches(['\r', '\n']).to_owned();
    ensure!(!secret.is_empty(), "{} is empty", path.display());
    Ok(secret)
}
