# For "promtool test rules". Each alert is checked just short of its threshold and its time, and past them.
rule_files: [alerts.yml]
evaluation_interval: 15s
tests:
  - name: a relay is down only when no other is up
    interval: 15s
    input_series:
      - {series: 'up{job="outbox", instance="a"}', values: 1 0x10}
      - {series: 'up{job="outbox", instance="b"}', values: 1x3 0x10}
      - {series: 'up{job="other", instance="c"}', values: 0x10}
    promql_expr_test:
      - {eval_time: 75s, expr: &firing 'count by (alertname) (ALERTS{alertstate="firing"})', exp_samples: []}
      - {eval_time: 90s, expr: *firing, exp_samples: [{labels: '{alertname="OutboxRelayDown"}', value: 1}]}

  - name: the monitor sees no relay
    interval: 15s
    input_series:
      - {series: 'up{job="outbox"}', values: 1x10}
      - {series: 'outbox_state{job="outbox", state="no_relay", cause="no_relay"}', values: 1x10}
    promql_expr_test:
      - {eval_time: 15s, expr: *firing, exp_samples: []}
      - {eval_time: 2m, expr: *firing, exp_samples: [{labels: '{alertname="OutboxRelayDown"}', value: 1}]}

  - name: a stall names its cause
    interval: 15s
    input_series:
      - {series: 'outbox_state{job="outbox", state="stalled", cause="kafka"}', values: 1x10}
      - {series: 'outbox_state{job="outbox-well", state="ok", cause="none"}', values: 1x10}
    alert_rule_test:
      - {eval_time: 45s, alertname: OutboxStalled, exp_alerts: []}
      - eval_time: 1m
        alertname: OutboxStalled
        exp_alerts:
          - exp_labels: {job: outbox, cause: kafka, severity: critical}
            exp_annotations: {summary: Events do not flow (kafka). Run outbox status.}

  - name: emitting and not publishing, and not an idle database
    interval: 15s
    input_series:
      - {series: 'outbox_events_emitted_total{job="outbox"}', values: 0+10x30}
      - {series: 'outbox_events_delivered_total{job="outbox"}', values: 0+10x8 80x22}
      - {series: 'outbox_events_emitted_total{job="outbox-idle"}', values: 5x30}
      - {series: 'outbox_events_delivered_total{job="outbox-idle"}', values: 5x30}
    promql_expr_test:
      - {eval_time: 4m, expr: *firing, exp_samples: []}
      - {eval_time: 5m, expr: *firing, exp_samples: [{labels: '{alertname="OutboxNotPublishing"}', value: 1}]}

  - name: pending events must last
    interval: 1m
    input_series:
      - {series: 'outbox_pending_events{job="outbox"}', values: 1000x2 1001x3}
    promql_expr_test:
      - {eval_time: 4m45s, expr: *firing, exp_samples: []}
      - {eval_time: 5m, expr: *firing, exp_samples: [{labels: '{alertname="OutboxPendingHigh"}', value: 1}]}

  - name: the rest fire at once, and once however many relays report them
    interval: 1m
    input_series:
      - {series: 'outbox_oldest_pending_age_seconds{job="outbox"}', values: 300 301}
      - {series: 'outbox_dead_letters{job="outbox", instance="a"}', values: 0 1}
      - {series: 'outbox_dead_letters{job="outbox", instance="b"}', values: 0 1}
      - {series: 'outbox_stuck_sagas{job="outbox"}', values: 0 1}
      - {series: 'outbox_backlog_bytes{job="outbox"}', values: 10000000000 10000000001}
      - {series: 'outbox_retained_wal_bytes{job="outbox"}', values: 10000000000 10000000001}
    promql_expr_test:
      - {eval_time: 45s, expr: *firing, exp_samples: []}
      - eval_time: 1m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="OutboxLagging"}', value: 1}
          - {labels: '{alertname="OutboxDeadLetters"}', value: 1}
          - {labels: '{alertname="OutboxSagasStuck"}', value: 1}
          - {labels: '{alertname="OutboxBacklogLarge"}', value: 1}
          - {labels: '{alertname="OutboxSlotLarge"}', value: 1}
