# The label `fault` names the responsible party. docs/how-to/alerts.md has a section for each.
groups:
  - name: tidings.ours
    rules:
      - alert: TidingsRoleDown
        expr: max by (namespace, component) (up{job="tidings"}) == 0
        for: 5m
        labels: {fault: ours, severity: critical}
        annotations:
          summary: "No {{ $labels.component }} pod answers."
      - alert: TidingsLagUnknown
        expr: absent(tidings_stage_lag_seconds{job="tidings"})
        for: 5m
        labels: {fault: ours, severity: critical}
        annotations:
          summary: Nothing reports lag, so a stalled stage would go unnoticed.
      - alert: TidingsStageBehind
        expr: max by (namespace, stage) (tidings_stage_lag_seconds{job="tidings", stage!="projector"}) > 60
        for: 5m
        labels: {fault: ours, severity: critical}
        annotations:
          summary: "The {{ $labels.stage }} is {{ $value | humanizeDuration }} behind, so deliveries are late."
      - alert: TidingsHistoryBehind
        expr: max by (namespace) (tidings_stage_lag_seconds{job="tidings", stage="projector"}) > 300
        for: 10m
        labels: {fault: ours, severity: warning}
        annotations:
          summary: "History is {{ $value | humanizeDuration }} behind."
      - alert: TidingsRetentionAtRisk
        expr: min by (namespace, stage) (tidings_retention_headroom_seconds{job="tidings"}) < 86400
        for: 5m
        labels: {fault: ours, severity: critical}
        annotations:
          summary: "Within a day, Kafka may delete records that the {{ $labels.stage }} has not read."
      - alert: TidingsRetriesLate
        expr: max by (namespace) (tidings_oldest_due_seconds{job="tidings"}) > 120
        for: 10m
        labels: {fault: ours, severity: warning}
        annotations:
          summary: "A delivery has been due for {{ $value | humanizeDuration }}, though its endpoint has room."
      - alert: TidingsCannotSend
        expr: sum by (namespace) (rate(tidings_own_faults_total{job="tidings"}[2m])) > 0
        for: 5m
        labels: {fault: ours, severity: critical}
        annotations:
          summary: Requests are being deferred because of an internal error.
      - alert: TidingsNobodyAnswers
        expr: |
          sum by (namespace) (rate(tidings_attempts_total{job="tidings", outcome=~"timeout|error"}[5m])) > 1
          unless
          sum by (namespace) (rate(tidings_attempts_total{job="tidings", outcome=~"delivered|refused"}[5m])) > 0
        for: 5m
        labels: {fault: ours, severity: critical}
        annotations:
          summary: No receiver answers at all, which points to our own network.
      - alert: TidingsRestarting
        expr: sum by (namespace, role) (increase(tidings_restarts_total{job="tidings"}[15m])) > 5
        for: 15m
        labels: {fault: ours, severity: warning}
        annotations:
          summary: "The {{ $labels.role }} keeps exiting."
      - alert: TidingsSourceWaiting
        expr: max by (namespace, source) (tidings_source_waiting{job="tidings"}) > 0
        for: 5m
        labels: {fault: ours, severity: critical}
        annotations:
          summary: "Source {{ $labels.source }} cannot read its topic."
      - alert: TidingsSourceBehind
        expr: |
          sum by (namespace, source) (tidings_source_lag_offsets{job="tidings"}) > 1000
            > sum by (namespace, source) (tidings_source_lag_offsets{job="tidings"} offset 10m)
        for: 15m
        labels: {fault: ours, severity: warning}
        annotations:
          summary: "Source {{ $labels.source }} is {{ $value | humanize }} offsets behind, and the lag keeps rising."
      # The second operand covers a sequencer that counts expired records at start-up, before its first scrape.
      - alert: TidingsSourceRecordsExpired
        expr: |
          count by (namespace, source) (
            increase(tidings_source_records_total{job="tidings", outcome="expired"}[1h]) > 0
            or
            (tidings_source_records_total{job="tidings", outcome="expired"} > 0
              unless tidings_source_records_total{job="tidings", outcome="expired"} offset 1h)
          )
        labels: {fault: ours, severity: critical}
        annotations:
          summary: "Kafka deleted records that source {{ $labels.source }} had not read."

  - name: tidings.theirs
    rules:
      - alert: TidingsReceiversFailing
        expr: |
          sum by (namespace) (rate(tidings_attempts_total{job="tidings", outcome!="delivered"}[5m]))
            / sum by (namespace) (rate(tidings_attempts_total{job="tidings"}[5m])) > 0.25
          and
          sum by (namespace) (rate(tidings_attempts_total{job="tidings", outcome=~"delivered|refused"}[5m])) > 0.1
        for: 15m
        labels: {fault: receivers, severity: info}
        annotations:
          summary: "{{ $value | humanizePercentage }} of attempts fail."
      - alert: TidingsDeliveriesDead
        expr: sum by (namespace, profile) (increase(tidings_dead_deliveries_total{job="tidings"}[15m])) > 0
        labels: {fault: receivers, severity: warning}
        annotations:
          summary: "Deliveries of {{ $labels.profile }} have failed with no retry left."
      - alert: TidingsDeliveriesExpired
        expr: sum by (namespace) (increase(tidings_unsent_total{job="tidings", state="expired"}[15m])) > 0
        labels: {fault: receivers, severity: warning}
        annotations:
          summary: Deliveries have expired while they waited.
      # The next two rules compare a count with its recent minimum, so an abandoned endpoint does not keep
      # them firing.
      - alert: TidingsEndpointsFailing
        expr: |
          max by (namespace, profile) (tidings_endpoints{job="tidings", state="failing"})
            > min by (namespace, profile) (min_over_time(tidings_endpoints{job="tidings", state="failing"}[6h]))
        for: 15m
        labels: {fault: receivers, severity: warning}
        annotations:
          summary: "The number of failing {{ $labels.profile }} endpoints has risen to {{ $value }}."
      - alert: TidingsEndpointDisabled
        expr: |
          max by (namespace, profile) (tidings_endpoints{job="tidings", state="disabled"})
            > min by (namespace, profile) (min_over_time(tidings_endpoints{job="tidings", state="disabled"}[1h]))
        labels: {fault: receivers, severity: warning}
        annotations:
          summary: "Failures have disabled another {{ $labels.profile }} endpoint, for a total of {{ $value }}."
      - alert: TidingsBacklogGrowing
        expr: |
          max by (namespace) (tidings_backlog_deliveries{job="tidings"}) > 1000
            > max by (namespace) (tidings_backlog_deliveries{job="tidings"} offset 10m)
        for: 15m
        labels: {fault: receivers, severity: warning}
        annotations:
          summary: "{{ $value | humanize }} deliveries are waiting, and the number keeps rising."
      - alert: TidingsRecordsRejected
        expr: sum by (namespace) (increase(tidings_rejects_total{job="tidings"}[15m])) > 0
        labels: {fault: producers, severity: warning}
        annotations:
          summary: A producer is publishing records that cannot be used.
