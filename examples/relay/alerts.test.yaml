# promtool test rules alerts.test.yaml
# Each alert has a half hour in which it must stay quiet, and one at whose end it must fire.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="relay",instance="a"}', values: 1x30 }
    alert_rule_test:
      - { eval_time: 30m, alertname: RelayDown, exp_alerts: [] }
  - interval: 1m
    input_series:
      - { series: 'up{job="relay",instance="a"}', values: 0x30 }
    alert_rule_test:
      - eval_time: 30m
        alertname: RelayDown
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: "No member of the relay can be scraped." }

  - interval: 1m
    input_series:
      - { series: 'kafka_retry_oldest_unfinished_seconds{group="g"}', values: 600x30 }
    alert_rule_test:
      - { eval_time: 30m, alertname: RelayRecordStuck, exp_alerts: [] }
  - interval: 1m
    input_series:
      - { series: 'kafka_retry_oldest_unfinished_seconds{group="g"}', values: 0+60x30 }
    alert_rule_test:
      - eval_time: 30m
        alertname: RelayRecordStuck
        exp_alerts:
          - exp_labels: { group: g, severity: critical }
            exp_annotations: { summary: "A record has been unfinished for over 15 minutes." }

  - interval: 1m
    input_series:
      - { series: 'kafka_retry_backlog_records{group="g"}', values: 90000-1000x30 }
    alert_rule_test:
      - { eval_time: 30m, alertname: RelayBacklogGrowing, exp_alerts: [] }
  - interval: 1m
    input_series:
      - { series: 'kafka_retry_backlog_records{group="g"}', values: 20000+1000x30 }
    alert_rule_test:
      - eval_time: 30m
        alertname: RelayBacklogGrowing
        exp_alerts:
          - exp_labels: { group: g, severity: warning }
            exp_annotations: { summary: "The relay is slower than its topics." }

  - interval: 1m
    input_series:
      - { series: 'kafka_retry_breaker_open{group="g"}', values: 0x27 1x3 }
    alert_rule_test:
      - { eval_time: 30m, alertname: RelayServiceFailing, exp_alerts: [] }
  - interval: 1m
    input_series:
      - { series: 'kafka_retry_breaker_open{group="g"}', values: 0x30 }
      - { series: 'kafka_retry_held_records{group="g"}', values: 4x30 }
    alert_rule_test:
      - eval_time: 30m
        alertname: RelayServiceFailing
        exp_alerts:
          - exp_labels: { group: g, severity: critical }
            exp_annotations: { summary: "No call succeeds, so records wait." }

  - interval: 1m
    input_series:
      - { series: 'kafka_retry_records_total{group="g",outcome="handled"}', values: 0+9x30 }
      - { series: 'kafka_retry_records_total{group="g",outcome="dead_lettered"}', values: 3x30 }
    alert_rule_test:
      - { eval_time: 30m, alertname: RelayDeadLettering, exp_alerts: [] }
  - interval: 1m
    input_series:
      - { series: 'kafka_retry_records_total{group="g",outcome="dead_lettered"}', values: 0x25 1x5 }
    alert_rule_test:
      - eval_time: 30m
        alertname: RelayDeadLettering
        exp_alerts:
          - exp_labels: { group: g, severity: warning }
            exp_annotations: { summary: "There are new records for retry-lab dead-letters list." }

  - interval: 1m
    input_series:
      - { series: 'kafka_retry_dead_letter_failures_total{group="g"}', values: 0 2x29 }
    alert_rule_test:
      - { eval_time: 30m, alertname: RelayCannotDeadLetter, exp_alerts: [] }
  - interval: 1m
    input_series:
      - { series: 'kafka_retry_dead_letter_failures_total{group="g"}', values: 0+60x30 }
    alert_rule_test:
      - eval_time: 30m
        alertname: RelayCannotDeadLetter
        exp_alerts:
          - exp_labels: { group: g, severity: critical }
            exp_annotations: { summary: "A key is stuck until the dead-letter topic takes its record." }

  - interval: 1m
    input_series:
      - { series: 'kafka_retry_expired_offsets_total{group="g"}', values: 0x30 }
    alert_rule_test:
      - { eval_time: 30m, alertname: RelayRecordsExpired, exp_alerts: [] }
  - interval: 1m
    input_series:
      - { series: 'kafka_retry_expired_offsets_total{group="g"}', values: 0x10 7x20 }
    alert_rule_test:
      - eval_time: 30m
        alertname: RelayRecordsExpired
        exp_alerts:
          - exp_labels: { group: g, severity: critical }
            exp_annotations: { summary: "Retention has deleted records that were waiting." }

  - interval: 1m
    input_series:
      - { series: 'kafka_retry_unsaved_records{group="g"}', values: 0x27 50x3 }
    alert_rule_test:
      - { eval_time: 30m, alertname: RelayProgressUnsaved, exp_alerts: [] }
  - interval: 1m
    input_series:
      - { series: 'kafka_retry_unsaved_records{group="g"}', values: 50x30 }
    alert_rule_test:
      - eval_time: 30m
        alertname: RelayProgressUnsaved
        exp_alerts:
          - exp_labels: { group: g, severity: warning }
            exp_annotations: { summary: "A restart would repeat records, as the progress topic cannot be written." }

  - interval: 1m
    input_series:
      - { series: 'relay_failed_calls_total{job="relay",cause="500"}', values: 0+9x30 }
    alert_rule_test:
      - { eval_time: 30m, alertname: RelayLoginFailing, exp_alerts: [] }
  - interval: 1m
    input_series:
      - { series: 'relay_failed_calls_total{job="relay",cause="token"}', values: 0+9x30 }
    alert_rule_test:
      - eval_time: 30m
        alertname: RelayLoginFailing
        exp_alerts:
          - exp_labels: { job: relay, cause: token, severity: critical }
            exp_annotations: { summary: "The token or a certificate is wrong." }

  - interval: 1m
    input_series:
      - { series: 'relay_certificate_unusable{job="relay"}', values: 0x27 1x3 }
    alert_rule_test:
      - { eval_time: 30m, alertname: RelaySecretUnreadable, exp_alerts: [] }
  - interval: 1m
    input_series:
      - { series: 'relay_certificate_unusable{job="relay"}', values: 1x30 }
    alert_rule_test:
      - eval_time: 30m
        alertname: RelaySecretUnreadable
        exp_alerts:
          - exp_labels: { job: relay, severity: warning }
            exp_annotations: { summary: "The file of a header or of the certificate is unusable, and its last value may expire." }

  - interval: 1m
    input_series:
      - { series: 'relay_call_duration_seconds_bucket{job="relay",le="2.5"}', values: 0+100x30 }
      - { series: 'relay_call_duration_seconds_bucket{job="relay",le="5"}', values: 0+100x30 }
      - { series: 'relay_call_duration_seconds_bucket{job="relay",le="+Inf"}', values: 0+100x30 }
    alert_rule_test:
      - { eval_time: 30m, alertname: RelayCallsSlow, exp_alerts: [] }
  - interval: 1m
    input_series:
      - { series: 'relay_call_duration_seconds_bucket{job="relay",le="2.5"}', values: 0+90x30 }
      - { series: 'relay_call_duration_seconds_bucket{job="relay",le="5"}', values: 0+100x30 }
      - { series: 'relay_call_duration_seconds_bucket{job="relay",le="+Inf"}', values: 0+100x30 }
    alert_rule_test:
      - eval_time: 30m
        alertname: RelayCallsSlow
        exp_alerts:
          - exp_labels: { job: relay, severity: warning }
            exp_annotations: { summary: "One call in a hundred takes over half of the default SERVICE_TIMEOUT_MS." }
