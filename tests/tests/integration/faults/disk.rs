//! PostgreSQL's disk fills.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use outbox_tests::run;

use super::*;

struct SmallDisk(PathBuf);

impl SmallDisk {
    /// Moves a stopped server's data onto it.
    async fn under(postgres: &Postgres) -> Self {
        let script = "mv data moved && mkdir data && mount -t tmpfs -o size=256m tmpfs data && cp -a moved/. data";
        let mut mount = Command::new("sh");
        mount.args(["-c", script]).current_dir(postgres.dir());
        let mounted = run(mount).await;
        assert!(mounted.status.success(), "this test mounts a tmpfs, which takes root: {}", mounted.stderr);
        Self(postgres.data_dir())
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        Command::new("umount").arg("--lazy").arg(&self.0).status().ok();
    }
}

#[tokio::test]
#[ignore = "make test-full"]
async fn the_disk_fills() {
    let mut postgres = Postgres::options().set("max_wal_size", "64MB").init().await;
    let disk = SmallDisk::under(&postgres).await;
    postgres.start_again().await;
    let mut stack = Stack::on(postgres, Kafka::shared().await).await;
    let _disk = disk;
    let _relay = stack.relay().spawn();
    let ballast = stack.postgres.data_dir().join("ballast");
    for wal_fills in [false, true] {
        let writers = stack.load().pause(Duration::from_millis(30)).start().await;
        stack.caught_up().await;
        let session = stack.db.connect().await;
        assert!(fs::write(&ballast, vec![1; 256 << 20]).is_err());
        let error =
            session.error("SELECT outbox.emit('Order', n, 'Changed', '{}') FROM generate_series(1, 100000) n").await;
        assert_eq!(error.code().code(), "53100", "{error:?}");
        if wal_fills {
            // Without room for WAL, PostgreSQL panics, and cannot recover until there is some.
            while session.batch_execute("SELECT pg_logical_emit_message(false, '', ''), pg_switch_wal()").await.is_ok()
            {
                fs::write(ballast.with_extension("more"), vec![1; 32 << 20]).ok();
            }
            stack.postgres.wait_for_log("PANIC").await;
            stack.postgres.postmaster().signal("QUIT");
            stack.postgres.postmaster().exited().await;
            fs::remove_file(ballast.with_extension("more")).ok();
        }
        fs::remove_file(&ballast).unwrap();
        if wal_fills {
            stack.postgres.start_again().await;
        }
        stack.caught_up().await;
        writers.stop().await;
    }
    assert_exactly_once(&stack).await;
}
