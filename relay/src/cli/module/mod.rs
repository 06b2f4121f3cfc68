//! `outbox module`: from a new project to a module in the chain.

mod chain;
mod project;
mod samples;
mod test;

use std::path::PathBuf;

use anyhow::Result;
use serde_json::value::RawValue;

use crate::database::Database;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a Rust project with a working module and its test
    New {
        /// The folder to make; its name is the module's
        folder: PathBuf,
    },
    /// Build a project into <name>.wasm
    Build {
        #[arg(default_value = ".")]
        folder: PathBuf,
    },
    /// Run a module on sample events, and show its records, logs and time
    Test(Box<test::Test>),
    /// Check a module, store it as a new version and enable it
    Upload(Box<chain::Upload>),
    /// Show the modules and the chain
    List {
        #[command(flatten)]
        database: Database,
    },
    /// Put a stored version of a module in the chain
    Enable(Box<chain::Enable>),
    /// Take a module out of the chain
    Disable {
        #[arg(value_name = "NAME")]
        module: String,
        #[command(flatten)]
        database: Database,
    },
}

impl Command {
    pub async fn run(self) -> Result<()> {
        match self {
            Self::New { folder } => project::create(&folder),
            Self::Build { folder } => project::build(&folder).map(|wasm| println!("{}", wasm.display())),
            Self::Test(test) => test.run().await,
            Self::Upload(upload) => upload.run().await,
            Self::List { database } => chain::list(&database).await,
            Self::Enable(enable) => enable.run().await,
            Self::Disable { module, database } => chain::disable(&database, &module).await,
        }
    }
}

fn parse_json(text: &str) -> serde_json::Result<String> {
    serde_json::from_str::<&RawValue>(text).map(|json| json.get().to_owned())
}
