//! A module's Rust project.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

macro_rules! guest_sdk {
    ($path:literal) => {
        include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/../guest-sdk/", $path))
    };
}

/// A project carries its own copy of the SDK, so it builds anywhere and matches the relay that made it.
const FILES: [(&str, &str); 13] = [
    ("Cargo.toml", guest_sdk!("template/Cargo.toml.in")),
    (".gitignore", guest_sdk!("template/gitignore")),
    ("events.jsonl", guest_sdk!("template/events.jsonl")),
    ("src/lib.rs", guest_sdk!("template/src/lib.rs")),
    ("sdk/rust/wit/module.wit", guest_sdk!("wit/module.wit")),
    ("sdk/macros/Cargo.toml", guest_sdk!("macros/Cargo.toml")),
    ("sdk/macros/src/lib.rs", guest_sdk!("macros/src/lib.rs")),
    ("sdk/rust/Cargo.toml", guest_sdk!("rust/Cargo.toml")),
    ("sdk/rust/src/lib.rs", guest_sdk!("rust/src/lib.rs")),
    ("sdk/rust/src/event.rs", guest_sdk!("rust/src/event.rs")),
    ("sdk/rust/src/glue.rs", guest_sdk!("rust/src/glue.rs")),
    ("sdk/rust/src/host.rs", guest_sdk!("rust/src/host.rs")),
    ("sdk/rust/src/object.rs", guest_sdk!("rust/src/object.rs")),
];

pub fn create(folder: &Path) -> Result<()> {
    let name = folder.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    ensure!(
        name.len() <= 63
            && name.starts_with(|first: char| first.is_ascii_alphabetic())
            && name.chars().all(|other| other.is_ascii_alphanumeric() || "_-".contains(other)),
        "{name:?} cannot name a module: use up to 63 ASCII letters, digits, '_' and '-', and begin with a letter"
    );
    ensure!(!folder.exists(), "{} already exists", folder.display());
    for (path, text) in FILES {
        let path = folder.join(path);
        fs::create_dir_all(path.parent().unwrap_or(folder))
            .and_then(|()| fs::write(&path, text.replace("{{name}}", name)))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    println!("Made {0}. Edit {0}/src/lib.rs, then in that folder:", folder.display());
    println!("  cargo test              runs its unit test");
    println!("  outbox module test      runs it on events.jsonl");
    println!("  outbox module upload    puts it on live events");
    Ok(())
}

/// The part of cargo's JSON messages that says what it built.
#[derive(serde::Deserialize)]
struct Artifact {
    manifest_path: PathBuf,
    filenames: Vec<PathBuf>,
}

/// Returns the path of the module, which is left in the project's folder under the package's name.
pub fn build(folder: &Path) -> Result<PathBuf> {
    let manifest = folder
        .join("Cargo.toml")
        .canonicalize()
        .with_context(|| format!("{} has no Cargo.toml; name a project's folder or a .wasm file", folder.display()))?;
    let package: toml::Table = fs::read_to_string(&manifest)?.parse().context("cannot read Cargo.toml")?;
    let name = package.get("package").and_then(|package| package.get("name")?.as_str());
    let name = name.context("Cargo.toml names no package")?;

    let cargo = Command::new("sh")
        .args(["-c", guest_sdk!("wasm-cargo"), "wasm-cargo", "build", "--release"])
        .args(["--target", "wasm32-unknown-unknown", "--message-format", "json-render-diagnostics"])
        .current_dir(folder)
        .stderr(Stdio::inherit())
        .output()
        .context("cannot run cargo")?;
    ensure!(cargo.status.success(), "the build failed");
    let built = (cargo.stdout.split(|&byte| byte == b'\n'))
        .filter_map(|line| serde_json::from_slice::<Artifact>(line).ok())
        .filter(|artifact| artifact.manifest_path == manifest)
        .flat_map(|artifact| artifact.filenames)
        .find(|file| file.extension().is_some_and(|extension| extension == "wasm"))
        .context("the build made no .wasm file; Cargo.toml needs crate-type = [\"cdylib\"] under [lib]")?;

    let wasm = fs::read(&built)?;
    outbox_component::to_component(&wasm)
        .context("the build is not a module; is #[outbox_sdk::module] on a function?")?;
    let module = folder.join(format!("{name}.wasm"));
    fs::write(&module, wasm).with_context(|| format!("cannot write {}", module.display()))?;
    Ok(module)
}

/// A module to test or upload.
#[derive(clap::Args)]
pub struct Source {
    /// A .wasm file, or a project's folder to build first
    #[arg(default_value = ".", value_name = "MODULE")]
    pub path: PathBuf,

    /// The module's name [default: that of its file]
    #[arg(long, value_name = "NAME")]
    module_name: Option<String>,
}

impl Source {
    /// The name and the bytes.
    pub fn load(&self) -> Result<(String, Vec<u8>)> {
        let file = if self.path.is_dir() { build(&self.path)? } else { self.path.clone() };
        let wasm = fs::read(&file).with_context(|| format!("cannot read {}", file.display()))?;
        let stem = file.file_stem().unwrap_or_default().to_string_lossy();
        Ok((self.module_name.clone().unwrap_or_else(|| stem.into_owned()), wasm))
    }
}
