//! Hands the schema to `cargo pgrx install`, which takes the extension's script from the built library.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=../sql");
    let mut files = fs::read_dir("../sql")?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<PathBuf>>>()?;
    files.retain(|file| file.extension().is_some_and(|extension| extension == "sql"));
    files.sort();
    let script = files.iter().map(fs::read_to_string).collect::<io::Result<String>>()?;
    let out_dir = env::var("OUT_DIR").map_err(io::Error::other)?;
    fs::write(Path::new(&out_dir).join("schema.rs"), format!("pgrx::extension_sql!({script:?}, name = \"schema\");"))
}
