//! One broker with a listener for each way to log in, and with ACLs.

use std::time::Instant;

use outbox_tests::{Endpoint, Kafka, Port, Postgres, RelayOptions, Stack, eventually, outbox, run};

use super::certificates::Certificates;
use super::doctor::{assert_finding, examine};
use super::{SECRET, assert_says, refusal};

const ACL_TOOL: &str = "org.apache.kafka.tools.AclCommand";
const USERS: &str = "--allow-principal User:certified --allow-principal User:plain --allow-principal User:scram";

struct Guarded {
    stack: Stack,
    certificates: Certificates,
    tls: Port,
    mutual: Port,
    sasl: Port,
}

impl Guarded {
    /// No ACL exists yet. Those who show no name, as the harness does, may do anything.
    async fn start() -> Self {
        let certificates = Certificates::generate().await;
        let [tls, mutual, sasl] = std::array::from_fn(|_| Port::reserve());
        let keys =
            certificates.write("server.pem", &(certificates.read("server.key") + &certificates.read("server.crt")));
        let plain =
            format!("org.apache.kafka.common.security.plain.PlainLoginModule required user_plain=\"{SECRET}\";");
        let scram = "org.apache.kafka.common.security.scram.ScramLoginModule required;";
        let kafka = Kafka::private()
            .listener("TLS", "SSL", &tls)
            .listener("MUTUAL", "SSL", &mutual)
            .listener("SASL", "SASL_SSL", &sasl)
            .set("ssl.keystore.type", "PEM")
            .set("ssl.keystore.location", &keys)
            .set("ssl.truststore.type", "PEM")
            .set("ssl.truststore.location", &certificates.path("ca.crt"))
            .set("ssl.principal.mapping.rules", "RULE:^CN=(.*)$/$1/")
            .set("listener.name.mutual.ssl.client.auth", "required")
            .set("sasl.enabled.mechanisms", "PLAIN,SCRAM-SHA-512")
            .set("listener.name.sasl.plain.sasl.jaas.config", &plain)
            .set("listener.name.sasl.scram-sha-512.sasl.jaas.config", scram)
            .set("authorizer.class.name", "org.apache.kafka.metadata.authorizer.StandardAuthorizer")
            .set("super.users", "User:ANONYMOUS");
        let (postgres, kafka) = tokio::join!(Postgres::start(), kafka.start());
        let credential = format!("SCRAM-SHA-512=[password={SECRET}]");
        kafka
            .run_tool(
                "org.apache.kafka.tools.ConfigCommand",
                &["--alter", "--user", "scram", "--add-config", &credential],
            )
            .await;
        Self { stack: Stack::on(postgres, kafka).await, certificates, tls, mutual, sasl }
    }

    async fn acl(&self, arguments: &str) {
        self.stack.kafka.run_tool(ACL_TOOL, &arguments.split(' ').collect::<Vec<_>>()).await;
    }

    async fn allow(&self, what: &str) {
        self.acl(&format!("--add {USERS} --resource-pattern-type prefixed {what}")).await;
    }

    fn relay(&self, port: &Port, root: &str, settings: &[&str]) -> RelayOptions {
        let root = format!("ssl.ca.location={}", self.certificates.path(root));
        let flags: Vec<&str> =
            [&["security.protocol=ssl", &root], settings].concat().into_iter().flat_map(|pair| ["-X", pair]).collect();
        self.stack.relay().brokers(&port.to_string()).args(&flags)
    }

    fn with_certificate(&self, certificate: &str, key: &str) -> RelayOptions {
        let certificate = format!("ssl.certificate.location={}", self.certificates.path(certificate));
        let key = format!("ssl.key.location={}", self.certificates.path(key));
        self.relay(&self.mutual, "ca.crt", &[&certificate, &key, &format!("ssl.key.password={SECRET}")])
    }

    fn with_password(&self, mechanism: &str, user: &str, password: &str) -> RelayOptions {
        let file = self.certificates.write(&format!("{user}-{}", password.len()), &format!("{password}\r\n"));
        let (mechanism, user) = (format!("sasl.mechanism={mechanism}"), format!("sasl.username={user}"));
        self.relay(&self.sasl, "ca.crt", &["security.protocol=sasl_ssl", &mechanism, &user])
            .args(&["--kafka-secret", &format!("sasl.password={file}")])
    }

    fn plain(&self) -> RelayOptions {
        self.with_password("PLAIN", "plain", SECRET)
    }

    async fn emit(&self, aggregate_type: &str) {
        let count = "(SELECT count(*) + 1 FROM outbox.events)::text";
        self.stack.db.run(&format!("SELECT outbox.emit('{aggregate_type}', 1, 'Changed', {count})")).await;
    }

    /// The stall is named everywhere, and stays so while the relay tries again and again.
    async fn names_denial(&self, endpoint: &Endpoint, words: &str) {
        let began = Instant::now();
        let named = format!("state = 'stalled' AND cause = 'kafka_denied' AND problem LIKE '%{words}%'");
        self.stack.db.wait_for(&format!("SELECT {named} FROM outbox.status")).await;
        eventually("/readyz names the denial", async || {
            let (code, body) = endpoint.get("/readyz").await;
            code == 503 && body.contains("kafka_denied") && body.contains(words)
        })
        .await;
        endpoint.wait_for_metric(r#"outbox_state{state="stalled",cause="kafka_denied"}"#, 1.0).await;
        println!(
            "named after {:?}: {}",
            began.elapsed(),
            self.stack.db.text("SELECT problem FROM outbox.status").await
        );
        assert!(began.elapsed().as_secs() < 10, "the denial was named only after {:?}", began.elapsed());
    }

    /// Adds the ACLs that the manual lists, one at a time.
    async fn each_missing_acl_is_named(&self) {
        let endpoint = Endpoint::reserve();
        let relay = self.plain().args(&["--listen", &endpoint.address()]).spawn();
        self.emit("Order").await;
        relay.wait_for_log("cannot use the topic outbox.state.").await;
        self.names_denial(&endpoint, "outbox.state.").await;
        let report = examine(&self.plain()).await.stdout;
        assert_finding(&report, "FAIL  transactions", "--operation Write --transactional-id outbox.state.");
        assert_finding(&report, "FAIL  state topic", "--operation Create --operation Write --topic 'outbox.state.");
        assert_finding(&report, "FAIL  new topics", "--topic outbox.event. --resource-pattern-type prefixed");

        self.allow("--operation Create --operation Write --operation DescribeConfigs --topic outbox.event. --topic outbox.state.")
            .await;
        relay.wait_for_log("start transactions").await;
        self.names_denial(&endpoint, "ransactional").await;

        self.allow("--operation Write --transactional-id outbox.state.").await;
        self.stack.drained().await;
        relay.terminate().await;
        let relay = self.plain().args(&["--listen", &endpoint.address()]).spawn();
        relay.wait_for_log("cannot read outbox.state.").await;
        self.names_denial(&endpoint, "cannot read outbox.state.").await;
        assert_finding(
            &examine(&self.plain()).await.stdout,
            "FAIL  state topic",
            "--operation Read --topic outbox.state.",
        );

        self.allow("--operation Read --topic outbox.state.").await;
        self.emit("Order").await;
        self.stack.drained().await;
        examine(&self.plain()).await.success();

        let denial = "--deny-principal User:plain --operation Write --topic outbox.event.Order";
        self.acl(&format!("--add {denial}")).await;
        assert_finding(
            &examine(&self.plain()).await.stdout,
            "FAIL  event topics",
            "--operation Write --topic outbox.event.Order",
        );
        self.emit("Order").await;
        self.names_denial(&endpoint, "outbox.event.Order").await;
        self.acl(&format!("--remove --force {denial}")).await;
        self.stack.drained().await;
        self.stack.db.wait_for("SELECT state = 'ok' AND dead_letters = 0 FROM outbox.status").await;
        relay.terminate().await;
    }

    async fn verify_names_the_acl_that_it_lacks(&self) {
        let mut verify = outbox(&["verify", "--since", "1h"]);
        let relay = self.plain().command();
        let arguments: Vec<_> = relay.get_args().skip(1).collect();
        verify.args(arguments.chunks(2).filter(|option| option[0] != "--startup-timeout").flatten());
        self.stack.db.run("GRANT outbox_admin TO relay").await;
        assert_says(&run(verify).await.failure(), "an ACL that allows Read on it");
    }

    async fn each_login_delivers(&self) {
        for options in [
            self.relay(&self.tls, "ca.crt", &[]),
            self.with_certificate("client.crt", "locked.key"),
            self.with_password("SCRAM-SHA-512", "scram", SECRET),
            self.plain().args(&["--delivery", "at-least-once"]),
        ] {
            let relay = options.args(&["--log", "debug", "-X", "debug=conf,security"]).spawn();
            self.emit("Login").await;
            self.stack.drained().await;
            assert!(relay.terminate().await.success());
            assert_says(&relay.log(), "delivering the stream");
        }
    }

    async fn each_wrong_credential_ends_the_relay(&self) {
        let wrong = format!("not-{SECRET}");
        for (options, complaint) in [
            (self.relay(&self.tls, "other-ca.crt", &[]), "certificate verify failed"),
            (self.relay(&self.tls, "absent.crt", &[]), "ssl.ca.location"),
            (self.with_certificate("stranger.crt", "stranger.key"), "certificate"),
            (self.with_password("PLAIN", "plain", &wrong), "Invalid username or password"),
            (self.with_password("SCRAM-SHA-512", "scram", &wrong), "invalid credentials"),
        ] {
            assert_says(&refusal(options).await, complaint);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn logins_and_acls() {
    let guarded = Guarded::start().await;
    guarded.each_wrong_credential_ends_the_relay().await;
    guarded.each_missing_acl_is_named().await;
    guarded.verify_names_the_acl_that_it_lacks().await;
    guarded.each_login_delivers().await;

    let mut numbers: Vec<_> =
        guarded.stack.delivered().await.iter().map(|record| record.json().as_u64().unwrap()).collect();
    numbers.sort();
    assert_eq!(numbers, [1, 2, 3, 4, 5, 6, 7]);
}
