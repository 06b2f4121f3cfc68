//! The settings of the inbox and the sagas. Their SQL reads them through these functions, which load the library,
//! so that the defaults also hold on a server that does not preload it.

use pgrx::guc::{GucFlags, GucSetting};
use pgrx::pg_extern;

use crate::settings::{MAX_EVENT_BYTES, define_for_workers};

/// Well past the default retention of events followed by that of a Kafka topic.
const THIRTY_DAYS: i32 = 30 * 24 * 60 * 60;

static CLAIM_RETENTION_SECONDS: GucSetting<i32> = GucSetting::<i32>::new(THIRTY_DAYS);
static SAGA_RETENTION_SECONDS: GucSetting<i32> = GucSetting::<i32>::new(THIRTY_DAYS);

pub fn define_settings() {
    for (name, help, setting) in [
        (c"outbox.claim_retention", c"How long claim() remembers an id.", &CLAIM_RETENTION_SECONDS),
        (c"outbox.saga_retention", c"How long finished sagas stay.", &SAGA_RETENTION_SECONDS),
    ] {
        define_for_workers(name, help, setting, 1, GucFlags::UNIT_S);
    }
}

#[pg_extern(sql = false)]
fn claim_retention_seconds() -> i32 {
    CLAIM_RETENTION_SECONDS.get()
}

#[pg_extern(sql = false)]
fn saga_retention_seconds() -> i32 {
    SAGA_RETENTION_SECONDS.get()
}

/// A saga's data goes into each of its events, so it must leave room for whatever those add.
#[pg_extern(sql = false)]
fn max_saga_data_bytes() -> i32 {
    MAX_EVENT_BYTES.get() / 2
}
