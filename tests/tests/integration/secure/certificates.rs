//! Throw-away certificate authorities.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use outbox_tests::{run, scratch_dir};
use tempfile::TempDir;

use super::SECRET;

/// A folder with `NAME.crt` and `NAME.key` for each of these:
///
/// | Name | Signed by | For |
/// |---|---|---|
/// | `ca`, `other-ca` | themselves | |
/// | `server` | `ca` | the address 127.0.0.1 |
/// | `client`, `stranger` | `ca`, `other-ca` | the user `certified` |
///
/// `locked.key` is the client's key under the passphrase [`SECRET`], and `revoked.crl` revokes the server's.
pub struct Certificates(TempDir);

impl Certificates {
    pub async fn generate() -> Self {
        let certificates = Self(scratch_dir());
        let leaf = "-addext basicConstraints=CA:false";
        for (name, subject, more) in [
            ("ca", "ca", String::new()),
            ("other-ca", "other-ca", String::new()),
            ("server", "server", format!("-CA ca.crt -CAkey ca.key {leaf} -addext subjectAltName=IP:127.0.0.1")),
            ("client", "certified", format!("-CA ca.crt -CAkey ca.key {leaf}")),
            ("stranger", "certified", format!("-CA other-ca.crt -CAkey other-ca.key {leaf}")),
        ] {
            let key = format!("-newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -keyout {name}.key");
            certificates.openssl(&format!("req -x509 -days 2 -subj /CN={subject} {key} -out {name}.crt {more}")).await;
        }
        certificates.openssl(&format!("pkey -in client.key -aes256 -passout pass:{SECRET} -out locked.key")).await;
        certificates.write("index", "");
        certificates.write("ca.cnf", "[ca]\ndefault_ca = own\n[own]\ndatabase = index\ndefault_md = sha256\n");
        for step in ["-revoke server.crt", "-gencrl -crldays 2 -out revoked.crl"] {
            certificates.openssl(&format!("ca -config ca.cnf -cert ca.crt -keyfile ca.key {step}")).await;
        }
        certificates
    }

    async fn openssl(&self, arguments: &str) {
        let mut command = Command::new("openssl");
        command.current_dir(self.0.path()).args(arguments.split_whitespace());
        run(command).await.success();
    }

    pub fn folder(&self) -> &std::path::Path {
        self.0.path()
    }

    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Adds a private file, and returns its path.
    pub fn write(&self, name: &str, text: &str) -> String {
        fs::write(self.path(name), text).unwrap();
        fs::set_permissions(self.path(name), fs::Permissions::from_mode(0o600)).unwrap();
        self.path(name)
    }
}
