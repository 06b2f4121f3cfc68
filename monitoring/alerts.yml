# Prometheus alert rules. They expect one scrape job for each database, with a name that begins with "outbox".
# docs/runbook.md says what to do about each.
groups:
  - name: outbox
    rules:
      - alert: OutboxRelayDown
        expr: max by (job) (up{job=~"outbox.*"}) == 0 or max by (job) (outbox_state{state="no_relay"})
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: No relay is running. Start one; events wait in PostgreSQL meanwhile.
      - alert: OutboxStalled
        expr: max by (job, cause) (outbox_state{state!~"ok|no_relay"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Events do not flow ({{ $labels.cause }}). Run outbox status.
      - alert: OutboxNotPublishing
        expr: >-
          max by (job) (increase(outbox_events_emitted_total[2m])) > 0
          and max by (job) (increase(outbox_events_delivered_total[2m])) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Events are emitted and none is delivered. Run outbox status.
      - alert: OutboxLagging
        expr: max by (job) (outbox_oldest_pending_age_seconds) > 300
        labels: {severity: critical}
        annotations:
          summary: An event has been pending for over 5 minutes. Run outbox status.
      - alert: OutboxPendingHigh
        expr: max by (job) (outbox_pending_events) > 1000
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Over 1,000 events are pending. Run outbox status.
      - alert: OutboxDeadLetters
        expr: max by (job) (outbox_dead_letters) > 0
        labels: {severity: warning}
        annotations:
          summary: Events have failed and hold up their aggregates. Run outbox dead-letters.
      - alert: OutboxSagasStuck
        expr: max by (job) (outbox_stuck_sagas) > 0
        labels: {severity: warning}
        annotations:
          summary: Sagas cannot go on without an operator. Read outbox.sagas.
      - alert: OutboxBacklogLarge
        expr: max by (job) (outbox_backlog_bytes) > 10e9
        labels: {severity: critical}
        annotations:
          summary: Pending events take over 10 GB. Check the database's disk.
      - alert: OutboxSlotLarge
        expr: max by (job) (outbox_retained_wal_bytes) > 10e9
        labels: {severity: critical}
        annotations:
          summary: The decoder's slot holds over 10 GB of WAL. Run outbox status.
