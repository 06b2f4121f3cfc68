//! The same rows through Debezium and through `adopt()` and the relay.

use std::fs::read_to_string;

use outbox_tests::{Isolation, Port, Postgres, Record, Stack, eventually, scratch_dir};
use serde_json::{Value, json};

use self::Likeness::*;
use super::{Imported, connector, fixture, worker};

/// How our value compares with Debezium's.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Likeness {
    Bytes,
    /// It is spaced or escaped differently.
    Json,
    /// Debezium's expansion dropped null and `[]` members.
    KeepsMembers,
    /// Debezium's expansion gave up and sent a string.
    StaysJson,
}

/// A fixture's folder, the table that it was recorded from, and what to expect of each row.
type Recorded = (&'static str, &'static str, [Likeness; 4]);

const RECORDED: [Recorded; 7] = [
    ("strings", "default.sql", [Bytes; 4]),
    ("binary", "bytes.sql", [Bytes; 4]),
    ("json", "default.sql", [Bytes; 4]),
    ("json-with-schemas", "default.sql", [Bytes; 4]),
    ("columns-as-headers", "extra-columns.sql", [Bytes; 4]),
    ("json-expanded", "default.sql", [Json, KeepsMembers, StaysJson, Bytes]),
    ("envelope", "extra-columns.sql", [Json, KeepsMembers, StaysJson, Bytes]),
];

struct Case {
    name: String,
    /// A CREATE TABLE, then its INSERTs. The ids sort in that order.
    sql: String,
    settings: Value,
    flags: Vec<&'static str>,
    expected: Vec<Likeness>,
}

impl Case {
    fn recorded((name, table, expected): Recorded) -> Self {
        let read = |folder, file| read_to_string(fixture(folder, file)).unwrap();
        let settings = serde_json::from_str::<Value>(&read(name, "connector.json")).unwrap()["config"].take();
        Self {
            name: format!("with_{}", name.replace('-', "_")),
            sql: read("tables", table),
            settings,
            flags: Vec::new(),
            expected: expected.into(),
        }
    }

    fn prefix(&self, stack: &Stack, sender: &str) -> String {
        stack.topic(&format!("{sender}.{}.", self.name))
    }

    fn config(&self, stack: &Stack, sender: &str) -> Value {
        let mut config = connector(stack, &self.settings, &self.prefix(stack, sender));
        config["table.include.list"] = format!("{}.outbox.*", self.name).into();
        for setting in ["slot.name", "publication.name", "topic.prefix"] {
            config[setting] = self.name.clone().into();
        }
        config
    }

    async fn create_table(&self, stack: &Stack) {
        let (name, (table, _)) = (&self.name, self.sql.split_once(';').unwrap());
        stack.db.run(&format!("CREATE SCHEMA \"{name}\"; SET search_path = \"{name}\"; {table}")).await;
    }

    async fn deliver(&self, stack: &Stack) -> Vec<Record> {
        let imported = Imported::from(&self.config(stack, "ours"), &self.flags).await;
        stack.db.run(&imported.sql).await;
        stack.db.run(&format!("SET search_path = \"{}\"; {}", self.name, self.sql.split_once(';').unwrap().1)).await;
        let relay = imported.relay(stack);
        stack.drained().await;
        relay.terminate().await;
        self.records(stack, "ours").await
    }

    async fn records(&self, stack: &Stack, sender: &str) -> Vec<Record> {
        let prefix = self.prefix(stack, sender);
        let mut records = stack.kafka.read_matching(|topic| topic.starts_with(&prefix), Isolation::ReadCommitted).await;
        records.iter_mut().for_each(|record| record.topic = record.topic.split_off(prefix.len()));
        records.sort_by(|a, b| a.id().cmp(b.id()));
        records
    }

    fn compare(&self, ours: &[Record], theirs: &[Record]) {
        assert_eq!(ours.len(), theirs.len(), "{}", self.name);
        for (ours, theirs) in ours.iter().zip(theirs) {
            let both = format!("{}:\n{ours:?}\n{theirs:?}", self.name);
            assert_eq!(
                (&ours.topic, ours.partition, &ours.key),
                (&theirs.topic, theirs.partition, &theirs.key),
                "{both}"
            );
            for header in theirs.headers.iter().filter(|(name, _)| !name.starts_with("__debezium")) {
                assert!(ours.headers.iter().filter(|(name, _)| *name == header.0).eq([header]), "{}: {both}", header.0);
            }
            if self.settings["transforms.outbox.table.field.event.timestamp"].is_string() {
                assert_eq!(ours.timestamp, theirs.timestamp, "{both}");
            }
        }
        let found: Vec<_> = ours.iter().zip(theirs).map(|(ours, theirs)| likeness(ours, theirs)).collect();
        assert_eq!(found, self.expected, "{}:\n{ours:#?}\n{theirs:#?}", self.name);
    }
}

fn likeness(ours: &Record, theirs: &Record) -> Likeness {
    if ours.value == theirs.value {
        return Bytes;
    }
    let (mut our_json, their_json) = (ours.json(), theirs.json());
    if our_json == their_json {
        return Json;
    }
    let place = if our_json.get("payload").is_some() { "/payload" } else { "" };
    let payload = our_json.pointer_mut(place).unwrap();
    let likeness = match their_json.pointer(place).unwrap() {
        Value::String(text) if serde_json::from_str::<Value>(text).is_ok_and(|json| json == *payload) => {
            *payload = text.as_str().into();
            StaysJson
        }
        _ => {
            payload
                .as_object_mut()
                .into_iter()
                .for_each(|members| members.retain(|_, value| !value.is_null() && *value != json!([])));
            KeepsMembers
        }
    };
    assert_eq!(our_json, their_json, "{ours:?}");
    likeness
}

fn recorded_record(line: &str) -> Record {
    let json: Value = serde_json::from_str(line).unwrap();
    let bytes = |value: &Value| value.as_str().map(Vec::from);
    let unhex =
        |hex: &str| (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect();
    Record {
        topic: json["topic"].as_str().unwrap().to_owned(),
        partition: json["partition"].as_i64().unwrap() as i32,
        offset: 0,
        timestamp: json["timestamp"].as_i64().unwrap_or(0),
        key: bytes(&json["key"]),
        value: bytes(&json["value"]).or(json["value_hex"].as_str().map(unhex)),
        headers: json["headers"]
            .as_object()
            .unwrap()
            .iter()
            .map(|(name, value)| (name.clone(), bytes(value)))
            .collect(),
    }
}

#[tokio::test]
async fn records_match_those_recorded_from_debezium() {
    let stack = Stack::start().await;
    for recorded in RECORDED {
        let case = Case::recorded(recorded);
        case.create_table(&stack).await;
        let theirs: Vec<_> =
            read_to_string(fixture(recorded.0, "records.jsonl")).unwrap().lines().map(recorded_record).collect();
        case.compare(&case.deliver(&stack).await, &theirs);
    }
}

/// Types and characters that the recorded cases lack.
fn further_cases() -> [Case; 5] {
    const JSON: &str = "org.apache.kafka.connect.json.JsonConverter";
    let case = |name: &str, columns: &str, rows: &str, settings, flags: &[&'static str], expected: &[Likeness]| {
        Case {
        name: name.to_owned(),
        sql: format!(
            "CREATE TABLE outboxevent (id bigint PRIMARY KEY, {columns}, aggregatetype text DEFAULT 'A', type text DEFAULT 'E');
             INSERT INTO outboxevent VALUES {rows}"
        ),
        settings,
        flags: flags.into(),
        expected: expected.into(),
    }
    };
    [
        case(
            "odd_text",
            "aggregateid text NOT NULL, payload text",
            r#"(1, E'😀/\x1f\x7f\t\b\f\r\n"\\', '{}'), (2, 'é', '<a>😀</a>'), (3, 'k', '{broken'), (4, 'k', E' \n'), (5, 'k', '12')"#,
            json!({
                "key.converter": JSON, "key.converter.schemas.enable": "false",
                "value.converter": JSON, "value.converter.schemas.enable": "false",
                "transforms.outbox.table.expand.json.payload": "true",
                "transforms.outbox.route.tombstone.on.empty.payload": "true",
            }),
            &[],
            &[Bytes, Json, Bytes, Bytes, Bytes],
        ),
        case(
            "typed_headers",
            "aggregateid uuid, payload text, a timestamptz, b timestamp(3), c date, d boolean, e char(4), f jsonb, g timestamptz(3), h timestamp(0), i timestamptz(0)",
            r#"(1, '00000000-0000-4000-8000-00000000000a', '<a/>', '2026-05-01 09:00:00.12Z', '2026-05-01 09:00:00.123', '2026-05-01', true, 'ab', '{"a":1}', '2026-05-01 09:00:00.12Z', '2026-05-01 09:00', '2026-05-01 09:00Z'),
               (2, '00000000-0000-4000-8000-00000000000b', '', '2026-05-01 09:00Z', NULL, NULL, NULL, NULL, NULL, '2026-05-01 09:00Z', NULL, NULL)"#,
            json!({"transforms.outbox.table.fields.additional.placement":
                "a:header:createdAt,b:header,c:header,d:header,e:header,f:header,g:header,h:header,i:header,type:header:eventType"}),
            &["--key-converter", "string", "--value-converter", "string"],
            &[Bytes; 2],
        ),
        case(
            "number_key",
            "aggregateid bigint NOT NULL, payload bytea",
            "(1, 9007199254740993, decode(repeat('fe', 100), 'hex')), (2, -1, NULL)",
            json!({"key.converter": JSON, "value.converter": JSON}),
            &["--key-schema", r#"{"type":"int64","optional":false}"#],
            &[Bytes; 2],
        ),
        case(
            "uuid_key",
            "aggregateid uuid, payload text NOT NULL",
            "(1, '00000000-0000-4000-8000-00000000000a', 'x')",
            json!({"key.converter": JSON, "value.converter": JSON}),
            &["--key-schema", r#"{"type":"string","optional":true,"name":"io.debezium.data.Uuid","version":1}"#],
            &[Bytes],
        ),
        case(
            "bytes_key",
            "aggregateid bytea, payload json, at timestamp",
            r#"(1, '\x00ff', '{"a": 1}', '2026-05-01 09:00')"#,
            json!({
                "key.converter": "io.debezium.converters.BinaryDataConverter",
                "value.converter": JSON, "value.converter.schemas.enable": "false",
                "transforms.outbox.table.fields.additional.placement": "at:envelope,id:envelope:eventId",
            }),
            &[],
            &[Bytes],
        ),
    ]
}

#[tokio::test]
#[ignore = "make test-full"]
async fn records_match_those_of_a_running_debezium() {
    let stack = Stack::with(Postgres::options().set("max_replication_slots", "20").set("max_wal_senders", "20")).await;
    let cases: Vec<Case> = RECORDED.map(Case::recorded).into_iter().chain(further_cases()).collect();
    let mut connectors = Vec::new();
    for case in &cases {
        case.create_table(&stack).await;
        connectors.push(json!({"name": case.name, "config": case.config(&stack, "theirs")}));
    }
    let (brokers, rest, dir) = (stack.kafka.address(), Port::reserve(), scratch_dir());
    let _debezium = worker(&brokers, &rest, &dir).start(&connectors, &stack.db).await;

    let mut ours = Vec::new();
    for case in &cases {
        ours.push(case.deliver(&stack).await);
    }
    for (case, ours) in cases.iter().zip(ours) {
        let what = format!("Debezium has sent the rows of {}", case.name);
        eventually(&what, async || case.records(&stack, "theirs").await.len() >= case.expected.len()).await;
        case.compare(&ours, &case.records(&stack, "theirs").await);
    }
}
