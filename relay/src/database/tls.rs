//! TLS as libpq's `ssl*` parameters ask for it. Certificates are read at each handshake, so they can be renewed.

use std::convert::Infallible;
use std::error::Error;
use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use openssl::pkey::PKey;
use openssl::ssl::{
    ConnectConfiguration, SslConnector, SslConnectorBuilder, SslFiletype, SslMethod, SslVerifyMode, SslVersion,
};
use openssl::x509::store::{X509Lookup, X509Store, X509StoreBuilder};
use openssl::x509::verify::X509VerifyFlags;
use postgres_openssl::{TlsConnector, TlsStream};
use tokio_postgres::Socket;
use tokio_postgres::config::SslMode;
use tokio_postgres::tls::{MakeTlsConnect, TlsConnect};

use super::parameters::Parameters;

#[derive(Clone)]
pub struct Tls {
    parameters: Arc<Parameters>,
    host: String,
    /// What to ask of the server, and what to ask next if it refuses.
    pub attempts: &'static [SslMode],
    needs_root: bool,
    checks_name: bool,
}

impl Tls {
    pub fn new(parameters: &Parameters, host: &str) -> Result<Self> {
        // Anybody can have a certificate from a public authority, so only the name in it proves something.
        let trusts_system = parameters.get("sslrootcert") == Some("system");
        let mode = parameters.get("sslmode").unwrap_or(if trusts_system { "verify-full" } else { "prefer" });
        let attempts: &[SslMode] = match mode {
            "disable" => &[SslMode::Disable],
            "allow" => &[SslMode::Disable, SslMode::Prefer],
            "prefer" => &[SslMode::Prefer, SslMode::Disable],
            "require" | "verify-ca" | "verify-full" => &[SslMode::Require],
            _ => bail!("sslmode must be disable, allow, prefer, require, verify-ca or verify-full"),
        };
        let (needs_root, checks_name) = (mode.starts_with("verify"), mode == "verify-full");
        ensure!(checks_name || !trusts_system, "sslrootcert=system needs sslmode=verify-full");
        Ok(Self { parameters: parameters.clone().into(), host: host.into(), attempts, needs_root, checks_name })
    }

    fn configure(&self) -> Result<ConnectConfiguration> {
        let mut builder = SslConnector::builder(SslMethod::tls_client())?;
        builder.set_min_proto_version(self.version("ssl_min_protocol_version")?.or(Some(SslVersion::TLS1_2)))?;
        builder.set_max_proto_version(self.version("ssl_max_protocol_version")?)?;
        postgres_openssl::set_postgresql_alpn(&mut builder)?;
        match self.parameters.file("sslrootcert", ".postgresql/root.crt") {
            Some(root) => builder.set_cert_store(self.trust(&root)?),
            None if self.needs_root => bail!("to verify the server, set sslrootcert to a file, or to \"system\""),
            None => builder.set_verify(SslVerifyMode::NONE),
        }
        if self.parameters.get("sslcertmode") != Some("disable") {
            self.identify(&mut builder)?;
        }
        let sends_name = self.parameters.get("sslsni") != Some("0");
        Ok(builder.build().configure()?.verify_hostname(self.checks_name).use_server_name_indication(sends_name))
    }

    fn version(&self, keyword: &str) -> Result<Option<SslVersion>> {
        Ok(Some(match self.parameters.get(keyword).map(str::to_lowercase).as_deref() {
            None => return Ok(None),
            Some("tlsv1") => SslVersion::TLS1,
            Some("tlsv1.1") => SslVersion::TLS1_1,
            Some("tlsv1.2") => SslVersion::TLS1_2,
            Some("tlsv1.3") => SslVersion::TLS1_3,
            Some(_) => bail!("{keyword} must be TLSv1, TLSv1.1, TLSv1.2 or TLSv1.3"),
        }))
    }

    /// A store of its own, since the connector's would trust the system's authorities as well.
    fn trust(&self, root: &Path) -> Result<X509Store> {
        let mut store = X509StoreBuilder::new()?;
        if root == Path::new("system") {
            store.set_default_paths()?;
        } else {
            load("sslrootcert", root, |_| {
                store.add_lookup(X509Lookup::file())?.load_cert_file(root, SslFiletype::PEM)
            })?;
        }
        let (list, folder) = (self.parameters.file("sslcrl", ".postgresql/root.crl"), self.parameters.get("sslcrldir"));
        if let Some(list) = &list {
            load("sslcrl", list, |_| store.add_lookup(X509Lookup::file())?.load_crl_file(list, SslFiletype::PEM))?;
        }
        if let Some(folder) = folder {
            ensure!(Path::new(folder).is_dir(), "sslcrldir {folder} is not a folder");
            store.add_lookup(X509Lookup::hash_dir())?.add_dir(folder, SslFiletype::PEM)?;
        }
        if list.is_some() || folder.is_some() {
            store.set_flags(X509VerifyFlags::CRL_CHECK | X509VerifyFlags::CRL_CHECK_ALL)?;
        }
        Ok(store.build())
    }

    fn identify(&self, builder: &mut SslConnectorBuilder) -> Result<()> {
        let Some(certificate) = self.parameters.file("sslcert", ".postgresql/postgresql.crt") else { return Ok(()) };
        load("sslcert", &certificate, |_| builder.set_certificate_chain_file(&certificate))?;
        let path = self.parameters.file("sslkey", ".postgresql/postgresql.key").context("sslcert needs sslkey")?;
        // With no passphrase at all, OpenSSL would ask the terminal for one.
        let passphrase = self.parameters.get("sslpassword").unwrap_or_default().replace('\0', "");
        load("sslkey", &path, |bytes| {
            let key = PKey::private_key_from_der(bytes)
                .or_else(|_| PKey::private_key_from_pem_passphrase(bytes, passphrase.as_bytes()))?;
            builder.set_private_key(&key)?;
            builder.check_private_key()
        })
    }
}

/// Reads the file first, because the system says more clearly than OpenSSL why it cannot be read.
fn load<T>(keyword: &str, path: &Path, load: impl FnOnce(&[u8]) -> Result<T, openssl::error::ErrorStack>) -> Result<T> {
    let loaded = std::fs::read(path).map_err(anyhow::Error::from).and_then(|bytes| {
        load(&bytes)
            .map_err(|stack| anyhow!(stack.errors().iter().find_map(|error| error.reason()).unwrap_or("not PEM")))
    });
    loaded.with_context(|| format!("cannot use {keyword} {}", path.display()))
}

impl MakeTlsConnect<Socket> for Tls {
    type Stream = TlsStream<Socket>;
    type TlsConnect = Self;
    type Error = Infallible;

    fn make_tls_connect(&mut self, _host: &str) -> Result<Self, Infallible> {
        Ok(self.clone())
    }
}

/// Nothing is loaded until the server has agreed to TLS.
impl TlsConnect<Socket> for Tls {
    type Stream = TlsStream<Socket>;
    type Error = Box<dyn Error + Send + Sync>;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Stream, Self::Error>> + Send>>;

    fn connect(self, socket: Socket) -> Self::Future {
        Box::pin(async move {
            let configuration = self.configure().map_err(|error| format!("{error:#}"))?;
            TlsConnector::new(configuration, &self.host).connect(socket).await
        })
    }
}
