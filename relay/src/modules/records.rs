//! Shows a record to a module, and applies the changes that come back.

use std::borrow::Cow;

use outbox_batch::{Event, illegal_topic};
use uuid::Uuid;

use super::bindings::{Change, HeaderParam, Input, Output};
use super::fault::Fault;
use crate::record::Record;

const ID: &str = "id";

/// The headers that a module sees as fields of the event.
const FIELDS: [&str; 4] = [ID, "eventType", "createdAt", "schemaVersion"];

/// Never to be changed: the ids of a fan-out must be the same when a later release replays it.
const FAN_OUT_NAMESPACE: Uuid = Uuid::from_u128(0x6f75_7462_6f78_4a1d_9c3e_52b7_0d84_f6a1);

pub fn with_input<T>(event: &Event, record: &Record, call: impl FnOnce(Input) -> T) -> T {
    let headers = record.headers.iter().filter(|(name, _)| !FIELDS.contains(&&**name));
    let headers: Vec<_> = headers.map(|(name, value)| HeaderParam { name, value: value.as_deref() }).collect();
    call(Input {
        id: id(record),
        aggregate_type: event.aggregate_type,
        aggregate_id: event.aggregate_id,
        event_type: event.event_type,
        created_at: event.created_at.try_into().unwrap_or(0),
        schema_version: event.schema_version,
        topic: &record.topic,
        partition: record.partition.map(i32::cast_unsigned),
        key: record.key.as_deref(),
        value: record.value.as_deref(),
        headers: &headers,
    })
}

fn id<'r>(record: &'r Record) -> &'r str {
    let value = record.headers.iter().find(|(name, _)| name == ID).and_then(|(_, value)| value.as_deref());
    value.and_then(|bytes| str::from_utf8(bytes).ok()).expect("every record has its id, which no module can change")
}

/// A further record of a fan-out. Its id is a UUID, since consumers of UUID ids may parse them.
pub fn sibling<'a>(record: &Record<'a>, module: &str, index: usize) -> Record<'a> {
    let id = Uuid::new_v5(&FAN_OUT_NAMESPACE, format!("{module}/{index}/{}", id(record)).as_bytes());
    let mut sibling = record.clone();
    for (_, value) in sibling.headers.iter_mut().filter(|(name, _)| name == ID) {
        *value = Some(id.to_string().into_bytes().into());
    }
    sibling
}

pub fn apply(output: Output, record: &mut Record) -> Result<(), Fault> {
    for name in output.remove_headers.iter().chain(output.add_headers.iter().map(|header| &header.name)) {
        if name == ID {
            return Err(Fault::Crashed("changed the id header, which the relay sets".into()));
        }
        if name.is_empty() || name.contains('\0') {
            return Err(Fault::Crashed(format!("used the header name {name:?}, which is empty or holds a NUL")));
        }
    }
    if let Some(topic) = output.topic {
        if let Some(reason) = illegal_topic(&topic) {
            return Err(Fault::Crashed(format!("chose {topic:.300?}, which is not a legal topic name: {reason}")));
        }
        record.topic = topic.into();
    }
    if let Some(partition) = output.partition {
        let too_large = |_| Fault::Crashed(format!("chose partition {partition}, which no topic can have"));
        record.partition = Some(partition.try_into().map_err(too_large)?);
    }
    change(output.key, &mut record.key);
    change(output.value, &mut record.value);
    // Sorted, so that long lists of both do not take their product in time, which no limit would count.
    let mut removed = output.remove_headers;
    removed.sort_unstable();
    record.headers.retain(|(name, _)| removed.binary_search_by(|other| other.as_str().cmp(name)).is_err());
    record
        .headers
        .extend(output.add_headers.into_iter().map(|header| (header.name.into(), header.value.map(Cow::Owned))));
    Ok(())
}

fn change(change: Change, bytes: &mut Option<Cow<[u8]>>) {
    match change {
        Change::Keep => {}
        Change::Clear => *bytes = None,
        Change::Set(new) => *bytes = Some(new.into()),
    }
}
