//! Backups and standbys of a server.

use super::Postgres;
use crate::run;

impl Postgres {
    /// A base backup: a server with the same data and settings on a port of its own, not running yet.
    pub async fn backup(&self) -> Self {
        self.base_backup(&[]).await
    }

    /// A running standby that streams from this server, under a name for `synchronous_standby_names`.
    pub async fn standby(&self, name: &str) -> Self {
        let mut standby = self.base_backup(&["--write-recovery-conf"]).await;
        standby.configure("cluster_name", name);
        standby.start_again().await;
        let streams = format!("SELECT state = 'streaming' FROM pg_stat_replication WHERE application_name = '{name}'");
        self.db().wait_for(&streams).await;
        standby
    }

    /// A [standby](Self::standby) that has every commit so far, and that later ones wait for.
    pub async fn synchronous_standby(&self, name: &str) -> Self {
        let standby = self.standby(name).await;
        self.set("synchronous_standby_names", name).await;
        let written = self.db().text("SELECT pg_current_wal_flush_lsn()").await;
        let in_sync = format!("SELECT sync_state = 'sync' AND flush_lsn >= '{written}' FROM pg_stat_replication");
        self.db().wait_for(&in_sync).await;
        standby
    }

    async fn base_backup(&self, arguments: &[&str]) -> Self {
        let copy = Self::empty(self.major);
        let mut command = self.tool("pg_basebackup");
        command.args(["--checkpoint=fast", "--no-sync", "--pgdata"]).arg(copy.data_dir()).args(arguments);
        run(command).await.success();
        copy
    }

    pub async fn promote(&self) {
        assert!(self.db().one::<bool>("SELECT pg_promote(wait_seconds => 120)").await, "the promotion timed out");
    }
}
