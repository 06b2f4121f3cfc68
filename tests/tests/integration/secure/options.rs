//! Flags, `OUTBOX_*` variables and the config file.

use outbox_tests::{Finished, Port, Stack, outbox, run, scratch_dir};

use super::{SECRET, assert_says};

async fn configured(file: impl AsRef<[u8]>, variables: &[(&str, &str)], arguments: &[&str]) -> Finished {
    let folder = scratch_dir();
    std::fs::write(folder.path().join("outbox.toml"), file).unwrap();
    let mut command = outbox(arguments);
    command.current_dir(folder.path()).env("OUTBOX_CONFIG", "outbox.toml").envs(variables.iter().copied());
    run(command).await
}

#[tokio::test]
async fn a_flag_wins_over_a_variable_and_that_over_the_file() {
    let ports: [Port; 3] = std::array::from_fn(|_| Port::reserve());
    let [in_file, in_variable, in_flag] = ports.each_ref().map(|port| format!("postgres://u:{SECRET}@{port}/d"));
    let file = format!("database-url = '{in_file}'");
    let variable = [("OUTBOX_DATABASE_URL", in_variable.as_str())];
    for command in [&["dead-letters"][..], &["dead-letters", "retry", "--all"], &["module", "list"]] {
        let with_flag = [command, &["--database-url", &in_flag]].concat();
        for (variables, arguments, port) in [(&[][..], command, 0), (&variable, command, 1), (&variable, &with_flag, 2)]
        {
            let complaint = configured(&file, variables, arguments).await.failure();
            assert_says(&complaint, &format!("port {}:", ports[port].number));
        }
    }
}

#[tokio::test]
async fn a_file_is_read_as_editors_save_it() {
    let closed = Port::reserve();
    let file = format!("\u{feff}# relay\r\n\r\nDATABASE_URL = \"postgres://{closed}\"\r\nBrokers = ['{closed}']\r\n");
    let utf16: Vec<u8> = file.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [file.into_bytes(), utf16] {
        let complaint = configured(bytes, &[], &["relay", "--startup-timeout", "1ms"]).await.failure();
        assert_says(&complaint, &format!("port {}:", closed.number));
    }
}

#[tokio::test]
async fn kafka_properties_add_up_over_the_three_sources() {
    let closed = Port::reserve();
    let file = format!(
        "database-url = 'postgres://{closed}'\nbrokers = '{closed}'\nstartup-timeout = '1ms'\n\
         [kafka]\nacks = 1\nenable.idempotence = false\n'partitioner' = 'random'\n"
    );
    let variable = [("OUTBOX_KAFKA", "acks=all\nenable.idempotence=0\n")];
    let complaint = async |flags: &[&str]| configured(&file, &variable, &[&["relay"], flags].concat()).await.failure();
    assert_says(&complaint(&[]).await, "-X enable.idempotence is refused");
    assert_says(&complaint(&["-X", "enable.idempotence=true"]).await, "-X partitioner is refused");
    let all_mended = complaint(&["-X", "enable.idempotence=true", "-X", "partitioner=murmur2"]).await;
    assert_says(&all_mended, "cannot connect to PostgreSQL");
}

#[tokio::test]
async fn routing_pairs_add_up_from_lines_and_from_commas() {
    let closed = Port::reserve();
    let file = format!("database-url = 'postgres://{closed}'\nbrokers = '{closed}'\nstartup-timeout = '1ms'");
    let variables = [("OUTBOX_TOPIC_FOR", "A=a\r\nB=b\n"), ("OUTBOX_RENAME_HEADER", "id=a,eventType=b")];
    for (renaming, complaint) in
        [("id=c", "cannot connect to PostgreSQL"), ("id=b", "two headers would have the name b")]
    {
        assert_says(&configured(&file, &variables, &["relay", "--rename-header", renaming]).await.failure(), complaint);
    }
}

#[tokio::test]
async fn a_fault_in_the_file_is_named_and_no_secret_is() {
    for (file, complaint) in [
        ("brokerz = 'hunter2'", "did you mean \"brokers\"?"),
        ("databse_url = 'hunter2'", "did you mean \"database-url\"?"),
        ("[relay]\nbrokers = 'hunter2'", "the key \"relay\" is not known"),
        ("[module.upload]\nstpe = 1", "did you mean \"module.upload.step\"?"),
        ("log = 'a'\ndatabase-url = postgres://u:hunter2@h", "line 2"),
        ("database-url = 'hunter2'\ndatabase_url = 'hunter2'", "set twice"),
        ("database-url = ['hunter2', 'b']", "takes one value"),
        ("[database-url]\npassword = 'hunter2'", "takes no table"),
        ("delivery = 'twice'", "invalid value 'twice' for '--delivery"),
    ] {
        assert_says(&configured(file, &[], &["relay"]).await.failure(), complaint);
    }
}

#[tokio::test]
async fn help_and_usage_errors_show_no_secret() {
    let url = format!("postgres://u:{SECRET}@{}/d", Port::reserve());
    let (file, property) = (format!("database-url = '{url}'\nkafka.sasl.password = '{SECRET}'"), format!("a={SECRET}"));
    for variables in [&[][..], &[("OUTBOX_DATABASE_URL", url.as_str()), ("OUTBOX_KAFKA", &property)]] {
        assert_says(&configured(&file, variables, &["relay", "--help"]).await.success(), "OUTBOX_DATABASE_URL");
        assert_says(&configured(&file, variables, &["relay"]).await.failure(), "--brokers");
    }
    for arguments in [&["relay", &url][..], &["dead-letters", &url], &[&url], &["relay", "-X", "sasl.password", SECRET]]
    {
        assert_says(&run(outbox(arguments)).await.failure(), "<word ");
    }
    assert_says(&run(outbox(&["dead-letters"])).await.failure(), "give --database-url");
}

#[tokio::test]
async fn only_a_commands_own_variable_or_key_picks_what_it_deletes() {
    let stack = Stack::start().await;
    stack.kafka.create_topic(&stack.topic("Order"), 1, &[("max.message.bytes", "1000")]).await;
    let _relay = stack.relay().spawn();
    stack.db.run("SELECT outbox.emit('Order', 1, 'Placed', to_json(repeat('x', 2000)), id => 'big')").await;
    stack.db.wait_for("SELECT dead_letters = 1 FROM outbox.status").await;
    let (file, discard) = (format!("database-url = '{}'\n", stack.db.url), ["dead-letters", "discard"]);

    for variable in [("OUTBOX_ALL", "true"), ("OUTBOX_ID", "big"), ("OUTBOX_DEAD_LETTERS_RETRY_ALL", "true")] {
        assert_says(&configured(&file, &[variable], &discard).await.failure(), "required arguments");
    }
    assert_says(&configured(format!("{file}all = true"), &[], &discard).await.failure(), "is not known");
    assert!(stack.db.holds("SELECT dead_letters = 1 FROM outbox.status").await);

    let own = [("OUTBOX_DEAD_LETTERS_DISCARD_ID", "big")];
    assert_says(&configured(&file, &own, &discard).await.success(), "Discarded: 1");
}
