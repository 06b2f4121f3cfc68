//! Connection strings, against a server that demands TLS, passwords and certificates.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::process::Command;

use outbox_tests::{Kafka, Link, Port, Postgres, Proxy, Stack, environment, outbox, run};

use super::certificates::Certificates;
use super::{SECRET, assert_says, refusal};

const PASSWORD: &str = "hunter2 @:/'%";
const IN_URL: &str = "hunter2%20%40:%2F'%25";

/// Each user can come in by one way only, so to connect at all shows which was taken.
const HBA: &str = "
    local     all local     trust
    host      all postgres  127.0.0.1/32 trust
    hostssl   all scram     127.0.0.1/32 scram-sha-256
    hostssl   all certified 127.0.0.1/32 cert
    hostnossl all plain     127.0.0.1/32 trust
";

async fn guarded_server(certificates: &Certificates) -> Postgres {
    let mut postgres = Postgres::options().set("ssl", "on").set("ssl_ca_file", "ca.crt").init().await;
    let owner = fs::metadata(postgres.data_dir()).unwrap();
    for name in ["ca.crt", "server.crt", "server.key"] {
        fs::copy(certificates.path(name), postgres.data_dir().join(name)).unwrap();
        chown(postgres.data_dir().join(name), Some(owner.uid()), Some(owner.gid())).unwrap();
    }
    fs::write(postgres.data_dir().join("pg_hba.conf"), HBA).unwrap();
    postgres.configure("unix_socket_directories", &postgres.dir().to_string_lossy());
    postgres.start_again().await;
    postgres.db().run("CREATE EXTENSION outbox").await;
    for user in ["scram", "certified", "plain", "local"] {
        let create = format!("CREATE ROLE {user} LOGIN PASSWORD $${PASSWORD}$$ IN ROLE outbox_admin, outbox_relay");
        postgres.db().run(&create).await;
    }
    postgres
}

#[tokio::test]
async fn what_connects_in_psql_connects_here_and_nothing_else_does() {
    let certificates = Certificates::generate().await;
    let postgres = guarded_server(&certificates).await;
    let (port, closed, socket) = (postgres.port.number, Port::reserve(), postgres.dir().display());
    let scram = format!("postgresql://scram:{IN_URL}@127.0.0.1:{port}/postgres");
    let at = format!("host=127.0.0.1 port={port} dbname=postgres");
    let certified = format!("{at} user=certified sslmode=verify-full sslrootcert=ca.crt");
    let misnamed =
        format!("host=wrong.invalid hostaddr=127.0.0.1 port={port} dbname=postgres user=scram sslrootcert=ca.crt");
    certificates.write("passfile", &format!("# hosts\r\n*:1:*:*:no\r\n127.0.0.1:{port}:*:scram:hunter2 @\\:/'%\r\n"));
    let service =
        format!("[other]\nuser=x\n\n[shop]\r\n# main\r\n{}\nuser=plain\n[last]\nuser=y\n", at.replace(' ', "\r\n"));
    certificates.write("services", &service);
    let port = port.to_string();
    let password = [("PGPASSWORD", PASSWORD)];
    let variables = [
        ("PGHOST", "127.0.0.1"),
        ("PGPORT", port.as_str()),
        ("PGDATABASE", "postgres"),
        ("PGUSER", "certified"),
        ("PGSSLMODE", "verify-full"),
        ("PGSSLROOTCERT", "ca.crt"),
        ("PGSSLCERT", "client.crt"),
        ("PGSSLKEY", "client.key"),
    ];

    // The last is the complaint, if there is one.
    type Variables<'a> = &'a [(&'a str, &'a str)];
    let cases: &[(String, Variables, &str)] = &[
        (scram.clone(), &[], ""),
        (format!("{scram}?sslmode=allow"), &[], ""),
        (format!("{scram}?ssl=true&channel_binding=require&keepalives_count=3&client_encoding=UTF8"), &[], ""),
        (format!("{scram}?sslmode=verify-full&sslrootcert=ca.crt&target_session_attrs=primary"), &[], ""),
        (format!("{scram}?ssl_max_protocol_version=TLSv1.2&options=-c%20work_mem%3D8MB"), &[], ""),
        (format!(r"{at} user = scram password='hunter2 @:/\'%'"), &[("PGPASSWORD", "wrong")], ""),
        (format!("{misnamed} sslmode=verify-ca"), &password, ""),
        (format!("{at} user=scram passfile=passfile"), &[], ""),
        (format!("{certified} sslcert=client.crt sslkey=client.key"), &[], ""),
        (format!("{certified} sslcert=client.crt sslkey=locked.key sslpassword={SECRET}"), &[], ""),
        (format!("{at} user=plain"), &[], ""),
        (format!("host={socket} port={port} user=local dbname=postgres sslmode=require"), &[], ""),
        (format!("postgres://plain@{closed},127.0.0.1:{port}/postgres"), &[], ""),
        ("service=shop".into(), &[("PGSERVICEFILE", "services"), ("PGUSER", "nobody")], ""),
        (String::new(), &variables, ""),
        ("postgres".into(), &variables, ""),
        ("missing".into(), &variables, "database \"missing\" does not exist"),
        (format!("{at} user=scram password={SECRET}"), &[], "password authentication failed"),
        (format!("{at} user=scram"), &[], "password missing"),
        (format!("{scram}?sslmode=disable"), &[], "no pg_hba.conf entry"),
        (format!("{at} user=plain sslmode=require"), &[], "no pg_hba.conf entry"),
        (format!("{at} user=plain channel_binding=require"), &[], "channel binding"),
        (format!("{scram}?sslmode=verify-full"), &[], "set sslrootcert"),
        (
            format!("{scram}?sslmode=verify-ca&sslrootcert=other-ca.crt"),
            &[("SSL_CERT_FILE", "ca.crt")],
            "verify failed",
        ),
        (format!("{scram}?sslmode=require&sslrootcert=other-ca.crt"), &[], "certificate verify failed"),
        (format!("{scram}?sslmode=verify-ca&sslrootcert=absent.crt"), &[], "absent.crt: No such file"),
        (format!("{scram}?sslmode=verify-ca&sslrootcert=ca.crt&sslcrl=revoked.crl"), &[], "certificate revoked"),
        (format!("{misnamed} sslmode=verify-full"), &password, "hostname mismatch"),
        (certified.clone(), &[], "requires a valid client certificate"),
        (format!("{certified} sslcert=stranger.crt sslkey=stranger.key"), &[], "refusing the client certificate"),
        (format!("{certified} sslcert=client.crt sslkey=stranger.key"), &[], "cannot use sslkey"),
        (format!("{certified} sslcert=client.crt sslkey=locked.key sslpassword=wrong"), &[], "cannot use sslkey"),
        (format!("{scram}?target_session_attrs=standby"), &[], "not a standby"),
        (format!("{scram}?sslmod=require"), &[], "did you mean sslmode?"),
        (format!("{scram}?gssencmode=require"), &[], "gssencmode is not supported"),
        (format!("{at} password=my {SECRET}"), &[], "single quotes"),
        (format!("{at} password=my {SECRET}=x"), &[], "not one of libpq's"),
    ];
    let prepare = |mut command: Command, variables: &[(&str, &str)]| {
        command.env_clear().current_dir(certificates.folder()).env("HOME", certificates.folder());
        command.envs(variables.iter().copied());
        command
    };
    for (string, variables, complaint) in cases {
        let mut psql = Command::new(environment::postgres_bin(postgres.major).join("psql"));
        psql.args(["-Xw", "-c", "SELECT", "-d", string]);
        let psql = run(prepare(psql, variables)).await;
        assert_eq!(psql.status.success(), complaint.is_empty(), "{string}: {psql:?}");
        let own = run(prepare(outbox(&["dead-letters", "--database-url", string]), variables)).await;
        assert_eq!(own.status.success(), complaint.is_empty(), "{string}: {own:?}");
        assert_says(&own.stderr, complaint);
    }

    // Only newer versions of psql take this.
    let system = || outbox(&["dead-letters", "--database-url", &format!("{scram}?sslrootcert=system")]);
    run(prepare(system(), &[("SSL_CERT_FILE", "ca.crt")])).await.success();
    assert_says(&run(prepare(system(), &[])).await.failure(), "certificate verify failed");
}

#[tokio::test]
async fn a_slip_in_a_url_shows_no_password() {
    let closed = Port::reserve();
    for (url, complaint) in [
        (format!("postgres://u:a@{SECRET}@{closed}/d"), "stray '@'"),
        (format!("postgres://u:{SECRET}/a@{closed}/d"), "stray '@'"),
        (format!("postgres://u:{SECRET}%@{closed}/d"), "stray '%'"),
        (format!("postgres://{closed}{SECRET}/d"), "port is not a number"),
        (format!("postgre://u:{SECRET}@{closed}/d"), "must begin with postgresql://"),
        (format!("jdbc:postgresql://{closed}/d?password={SECRET}"), "must begin with postgresql://"),
    ] {
        assert_says(&run(outbox(&["dead-letters", "--database-url", &url])).await.failure(), complaint);
    }
}

#[tokio::test]
async fn a_relay_delivers_over_tls_and_follows_its_password_file() {
    let certificates = Certificates::generate().await;
    let stack = Stack::on(guarded_server(&certificates).await, Kafka::shared().await).await;
    let url = |root: &str| {
        format!(
            "postgres://scram@{}/postgres?sslmode=verify-full&sslrootcert={}",
            stack.postgres.port,
            certificates.path(root)
        )
    };
    let file = certificates.write("password", SECRET);
    let options = stack.relay().database_url(&url("ca.crt")).args(&["--database-password-file", &file]);
    assert_says(&refusal(options.clone()).await, "password authentication failed for user \"scram\"");
    certificates.write("password", &format!("\u{feff}{PASSWORD}\r\n"));
    assert_says(&refusal(options.clone().database_url(&url("other-ca.crt"))).await, "certificate verify failed");

    let relay = options.args(&["--log", "debug"]).spawn();
    stack.db.run("SELECT outbox.emit('Order', 1, 'Placed', '1')").await;
    stack.drained().await;

    stack.db.run(&format!("ALTER ROLE scram PASSWORD 'new {SECRET}'")).await;
    stack.db.run("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'scram'").await;
    relay.wait_for_log("password authentication failed").await;
    certificates.write("password", &format!("new {SECRET}\n"));
    stack.db.run("SELECT outbox.emit('Order', 1, 'Paid', '2')").await;
    assert_eq!(stack.delivered().await.len(), 2);
    assert_says(&relay.log(), "delivering the stream");
}

#[tokio::test]
async fn silent_and_read_only_hosts_do_not_keep_a_relay_from_the_primary() {
    let stack = Stack::start().await;
    let standby = stack.postgres.standby("first").await;
    let silent = Proxy::to(&stack.postgres.port).await;
    silent.set(Link::BlackHole);
    let url = |hosts: String, seconds: u32| format!("postgres://relay@{hosts}/postgres?connect_timeout={seconds}");

    // To sit out the silent host's time-out would outlast the test's patience.
    let all = url(format!("{},{},{}", silent.port, standby.port, stack.postgres.port), 3600);
    let _relay = stack.relay().database_url(&all).spawn();
    stack.db.run("SELECT outbox.emit('Order', 1, 'Placed', '1')").await;
    assert_eq!(stack.delivered().await.len(), 1);

    let no_primary = url(format!("{},{}", silent.port, standby.port), 5);
    let complaint = run(outbox(&["dead-letters", "--database-url", &no_primary])).await.failure();
    assert_says(&complaint, &format!("port {}: it is read-only", standby.port.number));
    assert_says(&complaint, &format!("port {}: no answer in 5s", silent.port.number));
}
