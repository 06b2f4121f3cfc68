//! libpq's parameters, from the connection string, then its service, then the `PG*` variables.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

use super::{files, syntax};

/// Each keyword and its variable, if it has one.
const KEYWORDS: &[(&str, &str)] = &[
    ("application_name", "PGAPPNAME"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("dbname", "PGDATABASE"),
    ("fallback_application_name", ""),
    ("gssencmode", "PGGSSENCMODE"),
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("keepalives", ""),
    ("keepalives_count", ""),
    ("keepalives_idle", ""),
    ("keepalives_interval", ""),
    ("options", "PGOPTIONS"),
    ("passfile", "PGPASSFILE"),
    ("password", "PGPASSWORD"),
    ("port", "PGPORT"),
    ("replication", ""),
    ("require_auth", "PGREQUIREAUTH"),
    ("requirepeer", "PGREQUIREPEER"),
    ("service", "PGSERVICE"),
    ("ssl_max_protocol_version", "PGSSLMAXPROTOCOLVERSION"),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION"),
    ("sslcert", "PGSSLCERT"),
    ("sslcertmode", "PGSSLCERTMODE"),
    ("sslcrl", "PGSSLCRL"),
    ("sslcrldir", "PGSSLCRLDIR"),
    ("sslkey", "PGSSLKEY"),
    ("sslmode", "PGSSLMODE"),
    ("sslnegotiation", "PGSSLNEGOTIATION"),
    ("sslpassword", ""),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslsni", "PGSSLSNI"),
    ("target_session_attrs", "PGTARGETSESSIONATTRS"),
    ("tcp_user_timeout", ""),
    ("user", "PGUSER"),
];

/// These change nothing for a client that speaks UTF-8, has no GSSAPI and looks for the one primary.
const WITHOUT_EFFECT: &[&str] = &[
    "client_encoding",
    "gssdelegation",
    "gsslib",
    "krbsrvname",
    "load_balance_hosts",
    "max_protocol_version",
    "min_protocol_version",
    "sslcompression",
];

/// Demands that the driver cannot meet, each with the values that demand nothing. To ignore one would be unsafe.
const UNSUPPORTED: &[(&str, &[&str])] = &[
    ("gssencmode", &["disable", "prefer"]),
    ("replication", &["0", "false", "no", "off"]),
    ("require_auth", &[]),
    ("requirepeer", &[]),
    ("sslcertmode", &["allow", "disable"]),
];

#[derive(Clone, Default)]
pub struct Parameters(BTreeMap<&'static str, String>);

impl Parameters {
    pub fn resolve(connection_string: &str) -> Result<Self> {
        let mut parameters = Self::default();
        syntax::parse(connection_string)
            .and_then(|pairs| parameters.fill(pairs.into_iter().rev()))
            .context("the connection string is not valid")?;
        if let Some(name) = parameters.0.get("service").cloned().or(variable("PGSERVICE")) {
            files::service(&name)
                .and_then(|pairs| parameters.fill(pairs))
                .with_context(|| format!("cannot use the service {name:?}"))?;
        }
        parameters.fill(KEYWORDS.iter().filter_map(|&(keyword, name)| Some((keyword.into(), variable(name)?))))?;

        // psql would go on with its defaults, but a command that changes data should not guess where.
        ensure!(
            ["host", "hostaddr", "dbname", "service"].iter().any(|keyword| parameters.get(keyword).is_some())
                || !connection_string.trim().is_empty(),
            "no database is named; give --database-url, or set PGHOST, PGDATABASE or PGSERVICE"
        );
        for (keyword, harmless) in UNSUPPORTED {
            ensure!(
                parameters.get(keyword).is_none_or(|value| harmless.contains(&value)),
                "this value of {keyword} is not supported; to be sure of the server, use sslmode=verify-full or \
                 channel_binding=require"
            );
        }
        Ok(parameters)
    }

    /// What is set already stays.
    fn fill(&mut self, pairs: impl IntoIterator<Item = (String, String)>) -> Result<()> {
        let known = || KEYWORDS.iter().map(|&(keyword, _)| keyword).chain(WITHOUT_EFFECT.iter().copied());
        for (keyword, value) in pairs {
            let distance = |candidate: &&str| strsim::damerau_levenshtein(candidate, &keyword.to_lowercase());
            match known().min_by_key(distance).filter(|nearest| distance(nearest) <= 2) {
                Some(nearest) if nearest == keyword => _ = self.0.entry(nearest).or_insert(value),
                Some(nearest) => bail!("a keyword is not known; did you mean {nearest}?"),
                None => bail!("a keyword is not one of libpq's (it is not shown, as it may be a part of a password)"),
            }
        }
        Ok(())
    }

    pub fn set(&mut self, keyword: &'static str, value: String) {
        self.0.insert(keyword, value);
    }

    /// An empty value stands for the default.
    pub fn get(&self, keyword: &str) -> Option<&str> {
        self.0.get(keyword).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub fn list(&self, keyword: &str) -> Vec<&str> {
        self.get(keyword).into_iter().flat_map(|list| list.split(',')).map(str::trim).collect()
    }

    /// The file that is named, or else the one in the home folder if that exists.
    pub fn file(&self, keyword: &str, in_home: &str) -> Option<PathBuf> {
        self.get(keyword).map(PathBuf::from).or_else(|| files::in_home(in_home))
    }
}

pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}
