//! What `outbox import-debezium` reads, prints and refuses.

use outbox_tests::{Finished, outbox, run, scratch_dir};
use serde_json::{Value, json};

use super::{Imported, fixture};
use crate::emit::bare;

fn config(changes: Value) -> Value {
    let posted = std::fs::read_to_string(fixture("strings", "connector.json")).unwrap();
    let mut config = serde_json::from_str::<Value>(&posted).unwrap()["config"].take();
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

/// The first file is the connector's.
async fn import(files: &[(&str, &str)], flags: &[&str]) -> Finished {
    let dir = scratch_dir();
    files.iter().for_each(|(name, text)| std::fs::write(dir.path().join(name), text).unwrap());
    let mut command = outbox(&["import-debezium", files[0].0]);
    command.args(flags).current_dir(dir.path());
    run(command).await
}

async fn import_json(changes: Value, flags: &[&str]) -> Finished {
    import(&[("connector.json", &config(changes).to_string())], flags).await
}

#[tokio::test]
async fn every_form_of_a_config_gives_the_same_result() {
    let config = config(json!({"database.port": 5433, "transforms.outbox.route.tombstone.on.empty.payload": "TRUE"}));
    let line = |(name, value): (&String, &Value)| {
        format!("{name} : \\\r\n   {} \r\n\r\n", value.to_string().trim_matches('"'))
    };
    let properties = format!("\u{feff}# é\r\n{}", config.as_object().unwrap().iter().map(line).collect::<String>());
    let bare = import(&[("bare", &config.to_string())], &[]).await.success();
    assert!(bare.contains("port=5433") && bare.contains("tombstone_on_empty => true"), "{bare}");
    for text in [format!("\u{feff}\r\n{:#}", json!({"name": "x", "config": config})), properties] {
        assert_eq!(import(&[("other", &text)], &[]).await.success(), bare);
    }
    for (file, cause) in [
        (("cut", "{\n\"a\": "), "line 2"),
        (("commented.json", "// Orders\n{}"), "not valid JSON"),
        (("empty", "\r\n"), "is empty"),
        (("quoted", "transforms=\"outbox\""), "holds quotes"),
        (("other", "name=sink"), "not an outbox connector"),
    ] {
        let complaint = import(&[file], &[]).await.failure();
        assert!(complaint.contains(cause), "{complaint}");
    }
}

#[tokio::test]
async fn an_inherited_converter_is_never_guessed() {
    let inheriting = config(json!({"key.converter": null, "key.converter.schemas.enable": "true"})).to_string();
    let worker = "bootstrap.servers=a:1, b:2\nkey.converter=org.apache.kafka.connect.json.JsonConverter\nkey.converter.schemas.enable=false";
    let files = [("connector.json", &*inheriting), ("worker.properties", worker)];
    assert!(import(&files, &[]).await.failure().contains("key.converter: it is inherited"));
    for flags in [["--worker-config", "worker.properties"], ["--key-converter", "json"]] {
        let printed = import(&files, &flags).await.success();
        assert!(printed.contains("key = \"{aggregate_id:json}\""), "{printed}");
        assert_eq!(printed.contains(r#"brokers = ["a:1", "b:2"]"#), flags[0] == "--worker-config");
    }
}

#[tokio::test]
async fn references_are_resolved_and_no_password_is_printed() {
    for password in ["hunter2", "${file:secrets:password}"] {
        let changes = json!({"database.hostname": "${file:secrets:host}", "database.user": "${file:absent:user}", "database.password": password});
        let files =
            [("connector.json", &*config(changes).to_string()), ("secrets", "host=db.example\npassword=hunter2")];
        let Finished { stdout, stderr, .. } = import(&files, &[]).await;
        assert!(
            stdout.contains("host=db.example") && stderr.contains("cannot resolve database.user"),
            "{stdout}{stderr}"
        );
        assert!(stderr.contains("PGPASSWORD") && !(stdout + &stderr).contains("hunter2"));
    }
}

#[tokio::test]
async fn obsolete_keys_count_as_in_the_connectors_version() {
    let mut changes = json!({"transforms.outbox.table.field.event.payload.id": "order_id"});
    let ignored = import_json(changes.clone(), &[]).await;
    assert!(ignored.stdout.contains("'aggregateid'") && ignored.stderr.contains("is ignored"), "{ignored:?}");
    (changes["topic.prefix"], changes["table.include.list"]) = (Value::Null, Value::Null);
    changes["table.whitelist"] = "shop.events".into();
    assert!(import_json(changes, &[]).await.success().contains("debezium_key('shop.events', 'order_id'"));
}

#[tokio::test]
async fn what_cannot_be_reproduced_is_refused_by_name() {
    let changes = json!({
        "transforms": "outbox, tidy", "transforms.tidy.type": "com.example.Tidy",
        "key.converter": "io.confluent.connect.avro.AvroConverter",
        "header.converter": "org.apache.kafka.connect.json.JsonConverter",
        "transforms.outbox.route.topic.regex": "(.*)-events",
        "transforms.outbox.table.fields.additional.placement": "shard:partition",
        "transforms.outbox.table.expand.json.payload": "true",
        "transforms.outbox.table.field.event.keys": "id",
        "transforms.outbox.predicate": "isOutbox",
        "column.mask.with.8.chars": "public.outboxevent.payload",
        "producer.override.partitioner.class": "com.example.Partitioner",
        "time.precision.mode": "connect",
    });
    let refused = import_json(changes.clone(), &[]).await;
    assert_eq!(refused.stdout, "");
    let complaint = refused.failure();
    for name in changes.as_object().unwrap().keys().filter(|name| *name != "transforms") {
        assert!(complaint.contains(&format!("refused: {}: ", name.trim_end_matches(".type"))), "{name}: {complaint}");
    }
}

#[tokio::test]
async fn what_the_connectors_filters_hide_is_not_published() {
    let tables = |pattern| json!({"schema.include.list": "shop", "table.include.list": pattern});
    assert!(import_json(tables(".*outbox"), &[]).await.failure().contains("refused: schema.include.list"));
    import_json(tables(r"shop\.outbox.*"), &[]).await.success();

    let mut columns = json!({"column.exclude.list": "public.outboxevent.secret"});
    import_json(columns.clone(), &[]).await.success();
    columns["transforms.outbox.table.fields.additional.placement"] = "secret:header".into();
    columns["transforms.outbox.table.fields.additional.error.on.missing"] = false.into();
    assert!(import_json(columns, &[]).await.failure().contains("refused: column.exclude.list"));
}

#[tokio::test]
async fn the_sql_refuses_columns_that_would_give_other_bytes() {
    let (_postgres, db) = bare("UTF8").await;
    db.run("CREATE TABLE outboxevent (id uuid, aggregatetype text, aggregateid int, type text, payload text, price numeric)").await;
    let json_key = json!({"key.converter": "JsonConverter", "key.converter.schemas.enable": false});
    for (changes, cause) in [
        (json_key.clone(), r#"--key-schema '{"type":"int32"}'"#),
        (json!({"value.converter": "io.debezium.converters.BinaryDataConverter"}), "takes bytea"),
        (json!({"transforms.outbox.table.fields.additional.placement": "price:header"}), "of type numeric"),
        (json!({"table.include.list": "public\\.it's.*"}), r"public\\.it's.*"),
    ] {
        let error =
            format!("{:?}", db.error(&Imported::from(&config(changes), &[]).await.sql).await).replace("\\\"", "\"");
        assert!(error.replace("\\'", "'").contains(cause), "{error}");
    }
    db.run(&Imported::from(&config(json_key), &["--key-schema", r#"{"type":"int32"}"#]).await.sql).await;
}
