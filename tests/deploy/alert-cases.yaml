# For `promtool test rules`. Each case lists every alert that fires half an hour in.
rule_files: [../../deploy/helm/tidings/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a healthy engine, with one pod down, a brief lag and a few failures
    interval: 1m
    input_series:
      - {series: 'tidings_stage_lag_seconds{job="tidings", stage="sender"}', values: 0+0x25 90 90 90 0+0x10}
      - {series: 'up{job="tidings", component="sender", instance="a"}', values: 1+0x40}
      - {series: 'up{job="tidings", component="sender", instance="b"}', values: 0+0x40}
      - {series: 'tidings_attempts_total{job="tidings", outcome="delivered"}', values: 0+600x40}
      - {series: 'tidings_attempts_total{job="tidings", outcome="timeout"}', values: 0+100x40}
      - {series: 'tidings_retention_headroom_seconds{job="tidings", stage="sender"}', values: 2592000+0x40}
      - {series: 'tidings_oldest_due_seconds{job="tidings"}', values: 1+0x40}
      - {series: 'tidings_rejects_total{job="tidings"}', values: 3+0x40}
      - {series: 'tidings_own_faults_total{job="tidings"}', values: 9+0x40}
      - {series: 'tidings_restarts_total{job="tidings", role="sender"}', values: 1+0x20 2+0x20}
    promql_expr_test:
      - expr: &firing max by (alertname, fault) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: []

  - name: most attempts hang while other receivers answer, which pages nobody
    interval: 1m
    input_series:
      - {series: 'tidings_stage_lag_seconds{job="tidings", stage="sender"}', values: 0+0x40}
      - {series: 'tidings_attempts_total{job="tidings", outcome="delivered"}', values: 0+60x40}
      - {series: 'tidings_attempts_total{job="tidings", outcome="timeout"}', values: 0+600x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="TidingsReceiversFailing", fault="receivers"}', value: 1}

  - name: every receiver refuses, so our network works
    interval: 1m
    input_series:
      - {series: 'tidings_stage_lag_seconds{job="tidings", stage="sender"}', values: 0+0x40}
      - {series: 'tidings_attempts_total{job="tidings", outcome="refused"}', values: 0+600x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="TidingsReceiversFailing", fault="receivers"}', value: 1}

  - name: every receiver stops responding at once
    interval: 1m
    input_series:
      - {series: 'tidings_stage_lag_seconds{job="tidings", stage="sender"}', values: 0+0x40}
      - {series: 'tidings_attempts_total{job="tidings", outcome="delivered"}', values: 0+600x10 6000+0x30}
      - {series: 'tidings_attempts_total{job="tidings", outcome="error"}', values: 0+0x10 0+600x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="TidingsNobodyAnswers", fault="ours"}', value: 1}

  - name: one dead receiver under low traffic
    interval: 1m
    input_series:
      - {series: 'tidings_stage_lag_seconds{job="tidings", stage="sender"}', values: 0+0x40}
      - {series: 'tidings_attempts_total{job="tidings", outcome="error"}', values: 0+2x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples: []

  - name: a role is down
    interval: 1m
    input_series:
      - {series: 'tidings_stage_lag_seconds{job="tidings", stage="sender"}', values: 0+0x40}
      - {series: 'up{job="tidings", component="fanout"}', values: 0+0x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="TidingsRoleDown", fault="ours"}', value: 1}

  - name: nothing is scraped
    interval: 1m
    input_series:
      - {series: 'up{job="other"}', values: 0+0x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="TidingsLagUnknown", fault="ours"}', value: 1}

  - name: a stage has stalled for nearly as long as Kafka keeps records
    interval: 1m
    input_series:
      - {series: 'tidings_stage_lag_seconds{job="tidings", stage="fanout"}', values: 2550000+60x40}
      - {series: 'tidings_retention_headroom_seconds{job="tidings", stage="fanout"}', values: 42000-60x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="TidingsStageBehind", fault="ours"}', value: 1}
          - {labels: '{alertname="TidingsRetentionAtRisk", fault="ours"}', value: 1}

  - name: only history is behind
    interval: 1m
    input_series:
      - {series: 'tidings_stage_lag_seconds{job="tidings", stage="sender"}', values: 0+0x40}
      - {series: 'tidings_stage_lag_seconds{job="tidings", stage="projector"}', values: 0+60x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="TidingsHistoryBehind", fault="ours"}', value: 1}

  - name: retries are late
    interval: 1m
    input_series:
      - {series: 'tidings_stage_lag_seconds{job="tidings", stage="sender"}', values: 0+0x40}
      - {series: 'tidings_oldest_due_seconds{job="tidings"}', values: 0+60x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="TidingsRetriesLate", fault="ours"}', value: 1}

  - name: requests are deferred
    interval: 1m
    input_series:
      - {series: 'tidings_stage_lag_seconds{job="tidings", stage="sender"}', values: 0+0x40}
      - {series: 'tidings_own_faults_total{job="tidings"}', values: 0+60x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="TidingsCannotSend", fault="ours"}', value: 1}

  - name: a process keeps exiting
    interval: 1m
    input_series:
      - {series: 'tidings_stage_lag_seconds{job="tidings", stage="sender"}', values: 0+0x40}
      - {series: 'tidings_restarts_total{job="tidings", role="sender"}', values: 0+2x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="TidingsRestarting", fault="ours"}', value: 1}

  - name: one delivery died
    interval: 1m
    input_series:
      - {series: 'tidings_stage_lag_seconds{job="tidings", stage="sender"}', values: 0+0x40}
      - {series: 'tidings_dead_deliveries_total{job="tidings", profile="payments"}', values: 0+0x25 1+0x15}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="TidingsDeliveriesDead", fault="receivers"}', value: 1}

  - name: deliveries expired during a pause
    interval: 1m
    input_series:
      - {series: 'tidings_stage_lag_seconds{job="tidings", stage="sender"}', values: 0+0x40}
      - {series: 'tidings_unsent_total{job="tidings", state="expired"}', values: 0+0x25 4+0x15}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="TidingsDeliveriesExpired", fault="receivers"}', value: 1}

  - name: one more endpoint keeps failing, across a restart of the housekeeper
    interval: 1m
    input_series:
      - {series: 'tidings_stage_lag_seconds{job="tidings", stage="sender"}', values: 0+0x40}
      - {series: 'tidings_endpoints{job="tidings", profile="messages", state="failing", instance="a"}', values: 3+0x9 4+0x10 stale}
      - {series: 'tidings_endpoints{job="tidings", profile="messages", state="failing", instance="b"}', values: _x21 4+0x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="TidingsEndpointsFailing", fault="receivers"}', value: 1}

  - name: an endpoint was disabled
    interval: 1m
    input_series:
      - {series: 'tidings_stage_lag_seconds{job="tidings", stage="sender"}', values: 0+0x40}
      - {series: 'tidings_endpoints{job="tidings", profile="messages", state="disabled"}', values: 2+0x28 3+0x12}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="TidingsEndpointDisabled", fault="receivers"}', value: 1}

  - name: the backlog grows
    interval: 1m
    input_series:
      - {series: 'tidings_stage_lag_seconds{job="tidings", stage="sender"}', values: 0+0x40}
      - {series: 'tidings_backlog_deliveries{job="tidings"}', values: 0+200x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="TidingsBacklogGrowing", fault="receivers"}', value: 1}

  - name: old failures, a brief failure and a draining backlog
    interval: 1m
    input_series:
      - {series: 'tidings_stage_lag_seconds{job="tidings", stage="sender"}', values: 0+0x40}
      - {series: 'tidings_dead_deliveries_total{job="tidings", profile="payments"}', values: 7+0x40}
      - {series: 'tidings_unsent_total{job="tidings", state="cancelled"}', values: 0+9x40}
      - {series: 'tidings_endpoints{job="tidings", profile="messages", state="failing"}', values: 3+0x24 4+0x15}
      - {series: 'tidings_endpoints{job="tidings", profile="messages", state="disabled"}', values: 2+0x40}
      - {series: 'tidings_backlog_deliveries{job="tidings"}', values: 90000-1000x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples: []

  - name: a small backlog grows
    interval: 1m
    input_series:
      - {series: 'tidings_stage_lag_seconds{job="tidings", stage="sender"}', values: 0+0x40}
      - {series: 'tidings_backlog_deliveries{job="tidings"}', values: 0+10x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples: []

  - name: a producer sent one bad record
    interval: 1m
    input_series:
      - {series: 'tidings_stage_lag_seconds{job="tidings", stage="sender"}', values: 0+0x40}
      - {series: 'tidings_rejects_total{job="tidings"}', values: 0+0x25 1+0x15}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="TidingsRecordsRejected", fault="producers"}', value: 1}

  - name: one source waits and falls behind
    interval: 1m
    input_series:
      - {series: 'tidings_stage_lag_seconds{job="tidings", stage="sender"}', values: 0+0x40}
      - {series: 'tidings_source_waiting{job="tidings", source="orders"}', values: 1+0x40}
      - {series: 'tidings_source_lag_offsets{job="tidings", source="orders"}', values: 0+500x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="TidingsSourceWaiting", fault="ours"}', value: 1}
          - {labels: '{alertname="TidingsSourceBehind", fault="ours"}', value: 1}

  - name: a source catches up after a brief error
    interval: 1m
    input_series:
      - {series: 'tidings_stage_lag_seconds{job="tidings", stage="sender"}', values: 0+0x40}
      - {series: 'tidings_source_waiting{job="tidings", source="users"}', values: 0+0x27 1+0x12}
      - {series: 'tidings_source_lag_offsets{job="tidings", source="users"}', values: 90000-1000x40}
      - {series: 'tidings_source_records_total{job="tidings", source="users", outcome="mapped"}', values: 0+1000x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples: []

  - name: a source's records expired, which a restarted sequencer counts before its first scrape
    interval: 1m
    input_series:
      - {series: 'tidings_stage_lag_seconds{job="tidings", stage="sender"}', values: 0+0x40}
      - {series: 'tidings_source_records_total{job="tidings", source="orders", outcome="expired"}', values: _x25 7+0x15}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="TidingsSourceRecordsExpired", fault="ours"}', value: 1}
