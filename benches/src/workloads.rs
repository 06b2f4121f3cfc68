//! One run of a plan, from a new server to the check of what Kafka holds.

use std::time::Duration;

use outbox_tests::{Database, Kafka};
use tokio::time::sleep;

use crate::claims::{self, Inbox};
use crate::meter::{Meter, megabytes};
use crate::metric::{Metric, Sample, percentile};
use crate::plan::{Plan, System, Workload};
use crate::rig::{Rig, partitions};
use crate::tap::{Tap, now};
use crate::{features, readback};

/// Time for the clean-up that follows delivery to write its WAL.
const AFTERMATH: Duration = Duration::from_secs(2);
const WARM_UP_RATE: f64 = 1500.0;
const WARM_UP_SECONDS: f64 = 5.0;

/// What runs share. Each part is made when the first run needs it.
#[derive(Default)]
pub struct Shared {
    kafka: Option<Kafka>,
    inbox: Option<Inbox>,
}

impl Shared {
    pub async fn run(&mut self, plan: &Plan, scale: f64) -> Sample {
        let plan = plan.scaled(scale);
        if let Workload::Claims { random_ids } = plan.workload {
            return claims::run(&plan, random_ids, &mut self.inbox).await;
        }
        self.inbox = None;
        let kafka = match &self.kafka {
            Some(kafka) => kafka,
            None => self.kafka.insert(warm_broker(scale.min(1.0)).await),
        };
        run(&plan, kafka).await
    }
}

async fn warm_broker(scale: f64) -> Kafka {
    eprintln!("==> Starting Kafka and warming it up");
    let kafka = Kafka::private()
        .newest()
        .jvm(&["-Xms1g", "-Xmx1g", "-XX:+UseParallelGC"])
        .set("log.message.timestamp.type", "LogAppendTime")
        .set("log.segment.delete.delay.ms", "0")
        .set("log.initial.task.delay.ms", "0")
        .start()
        .await;
    for plan in Plan::broker_warm_up() {
        run(&plan.scaled(scale), &kafka).await;
    }
    kafka
}

async fn run(plan: &Plan, kafka: &Kafka) -> Sample {
    let mut rig = Rig::start(plan, kafka).await;
    let mut sample = match plan.workload {
        Workload::Backlog | Workload::Bulk | Workload::Live => throughput(&mut rig).await,
        Workload::Paced(rate) => latency(&mut rig, rate).await,
        Workload::Orders => orders(&mut rig).await,
        Workload::Idle => idle(&rig).await,
        Workload::StartUp => start_up(&mut rig).await,
        Workload::Feature(feature) => features::measure(&rig, feature).await,
        Workload::Claims { .. } => unreachable!("claims need no rig"),
    };
    sample.insert(Metric::Memory, megabytes(rig.deliverer().pid(), "VmHWM"));
    rig.dismantle().await;
    sample
}

fn meter(rig: &Rig) -> Meter {
    Meter::start(rig.deliverer().pid(), rig.stack.postgres.postmaster().pid())
}

async fn throughput(rig: &mut Rig) -> Sample {
    let Plan { workload, count, writers, per_transaction, .. } = rig.plan;
    let (first, is_live) = (rig.writers.written, matches!(workload, Workload::Live));
    if matches!(workload, Workload::Bulk) {
        rig.writers.stage(count).await;
    }
    if !is_live {
        rig.hold(true).await;
    }
    let (wal_before, meter, began) = (rig.wal_bytes().await, meter(rig), now());
    match workload {
        Workload::Bulk => rig.writers.bulk().await,
        _ => rig.writers.flat_out(count, writers, per_transaction).await,
    }
    let writing = now() - began;
    rig.writers.mark().await;
    if !is_live {
        rig.hold(false).await;
    }
    let marker_arrived = rig.caught_up().await;
    let cpu = meter.cpu_seconds();
    sleep(AFTERMATH).await;
    let wal = rig.wal_bytes().await - wal_before;

    let stored = readback::check(rig, first).await;
    let delivering = marker_arrived.max(stored.last) - if is_live { began } else { stored.first };
    let count = count as f64;
    Sample::from([
        (Metric::Delivered, count / delivering),
        (Metric::Written, count / writing),
        (Metric::Cpu, cpu * 1e6 / count),
        (Metric::Wal, wal / count),
    ])
}

async fn latency(rig: &mut Rig, rate: f64) -> Sample {
    // Small batches take other paths through a JVM than a flood does.
    rig.writers.paced(rate.max(WARM_UP_RATE), WARM_UP_SECONDS).await;
    rig.writers.mark().await;
    rig.caught_up().await;
    let first = rig.writers.written;
    let mut tap = Tap::on(&rig.stack.kafka, &rig.stack.topic("Order"), partitions(&rig.plan));
    let footprints = tokio::spawn(peaks(rig.stack.db.clone(), rig.deliverer().pid(), rig.plan.seconds));
    let (meter, began) = (meter(rig), now());
    let (mut delays, mut commits): (Vec<f64>, Vec<f64>) = (rig.writers.paced(rate, rig.plan.seconds).await.into_iter())
        .map(|transaction| (transaction.start, (transaction.end - transaction.start) * 1000.0))
        .unzip();
    let (count, writing) = (delays.len(), now() - began);
    for _ in 0..count {
        let (n, arrival) = tap.next().await;
        let sent = &mut delays[(n - first) as usize];
        *sent = (arrival - *sent) * 1000.0;
    }
    let cpu = meter.cpu_seconds();
    let [early, late] = footprints.await.unwrap();
    readback::check(rig, first).await;

    let tenth = count.div_ceil(10);
    let lag_growth = percentile(&mut delays[count - tenth..], 50.0) - percentile(&mut delays[..tenth], 50.0);
    Sample::from([
        (Metric::P50, percentile(&mut delays, 50.0)),
        (Metric::P99, percentile(&mut delays, 99.0)),
        (Metric::CommitP50, percentile(&mut commits, 50.0)),
        (Metric::CommitP99, percentile(&mut commits, 99.0)),
        (Metric::Written, count as f64 / writing),
        (Metric::Cpu, cpu * 1e6 / count as f64),
        (Metric::LagGrowth, lag_growth),
        (Metric::MemoryGrowth, late.memory - early.memory),
        (Metric::DiskGrowth, late.disk - early.disk),
    ])
}

#[derive(Clone, Copy, Default)]
struct Megabytes {
    memory: f64,
    disk: f64,
}

/// The peaks in each half of a run.
async fn peaks(db: Database, deliverer: u32, seconds: f64) -> [Megabytes; 2] {
    let session = db.connect().await;
    let mut halves = [Megabytes::default(); 2];
    for peak in &mut halves {
        for _ in 0..(seconds / 2.0).ceil() as u64 {
            sleep(Duration::from_secs(1)).await;
            peak.memory = peak.memory.max(megabytes(deliverer, "VmRSS"));
            peak.disk = peak.disk.max(session.one("SELECT pg_database_size('postgres')::float8 / 1e6").await);
        }
    }
    halves
}

async fn orders(rig: &mut Rig) -> Sample {
    let rate = rig.writers.orders(&rig.stack.postgres).await;
    rig.writers.mark().await;
    rig.caught_up().await;
    readback::check(rig, 0).await;
    Sample::from([(Metric::Orders, rate)])
}

async fn idle(rig: &Rig) -> Sample {
    sleep(AFTERMATH).await;
    let (seconds, wal_before, meter) = (rig.plan.seconds, rig.wal_bytes().await, meter(rig));
    sleep(Duration::from_secs_f64(seconds)).await;
    let (cpu, wal) = (meter.cpu_seconds(), rig.wal_bytes().await - wal_before);
    readback::check(rig, 0).await;
    Sample::from([(Metric::IdleCpu, cpu * 100.0 / seconds), (Metric::IdleWal, wal / 1e6 * 60.0 / seconds)])
}

async fn start_up(rig: &mut Rig) -> Sample {
    if rig.plan.system == System::Outbox {
        rig.stack.drained().await;
    }
    rig.deliverer().terminate().await;
    rig.writers.mark().await;
    let began = now();
    rig.start_deliverer().await;
    let arrival = rig.caught_up().await;
    readback::check(rig, 0).await;
    Sample::from([(Metric::StartUp, (arrival - began) * 1000.0)])
}
