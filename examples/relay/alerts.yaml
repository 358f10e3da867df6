# Prometheus rules for the relay. docs/on-call.md says what each alert means.
groups:
  - name: relay
    rules:
      - alert: RelayDown
        expr: absent(up{job="relay"} == 1)
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "No member of the relay can be scraped." }
      - alert: RelayRecordStuck
        expr: max by (group) (kafka_retry_oldest_unfinished_seconds) > 900
        labels: { severity: critical }
        annotations: { summary: "A record has been unfinished for over 15 minutes." }
      - alert: RelayBacklogGrowing
        expr: >-
          sum by (group) (kafka_retry_backlog_records) > 10000
          and sum by (group) (deriv(kafka_retry_backlog_records[10m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations: { summary: "The relay is slower than its topics." }
      - alert: RelayServiceFailing
        expr: >-
          max by (group) (kafka_retry_breaker_open) == 1
          or sum by (group) (kafka_retry_held_records) > 0
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "No call succeeds, so records wait." }
      - alert: RelayDeadLettering
        expr: sum by (group) (increase(kafka_retry_records_total{outcome="dead_lettered"}[15m])) > 0
        labels: { severity: warning }
        annotations: { summary: "There are new records for retry-lab dead-letters list." }
      - alert: RelayCannotDeadLetter
        expr: sum by (group) (increase(kafka_retry_dead_letter_failures_total[5m])) > 0
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "A key is stuck until the dead-letter topic takes its record." }
      - alert: RelayRecordsExpired
        expr: sum by (group) (increase(kafka_retry_expired_offsets_total[1h])) > 0
        labels: { severity: critical }
        annotations: { summary: "Retention has deleted records that were waiting." }
      - alert: RelayProgressUnsaved
        expr: sum by (group) (kafka_retry_unsaved_records) > 0
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "A restart would repeat records, as the progress topic cannot be written." }
      - alert: RelayLoginFailing
        expr: sum by (job, cause) (increase(relay_failed_calls_total{cause=~"401|token|tls"}[5m])) > 0
        for: 10m
        labels: { severity: critical }
        annotations: { summary: "The token or a certificate is wrong." }
      - alert: RelaySecretUnreadable
        expr: max by (job) (relay_header_file_unreadable or relay_certificate_unusable) == 1
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "The file of a header or of the certificate is unusable, and its last value may expire." }
      - alert: RelayCallsSlow
        expr: histogram_quantile(0.99, sum by (job, le) (rate(relay_call_duration_seconds_bucket[5m]))) > 2.5
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "One call in a hundred takes over half of the default SERVICE_TIMEOUT_MS." }
