# promtool test rules deploy/prometheus/rules_test.yml
rule_files: [rules.yml]
evaluation_interval: 1m

tests:
  - name: a healthy idle deployment raises nothing, even after busy hours
    interval: 1m
    input_series:
      - { series: 'up{job="armstream", instance="a"}', values: 1x240 }
      - { series: 'process_start_time_seconds{job="armstream", instance="a"}', values: 0x240 }
      - { series: 'armstream_ready{job="armstream", instance="a"}', values: 1x240 }
      - { series: 'armstream_learner{job="armstream", instance="a"}', values: 1x240 }
      # A whole idle interval and a whole scrape interval old.
      - { series: 'armstream_watermark_timestamp_seconds{job="armstream", instance="a", shard="0"}', values: -90+60x240 }
      - { series: 'armstream_next_close_timestamp_seconds{job="armstream", instance="a"}', values: 86400x240 }
      - { series: 'armstream_dead_letters_total{job="armstream", instance="a", reason="invalid"}', values: 0x240 }
      - { series: 'armstream_expired_records_total{job="armstream", instance="a"}', values: 0x240 }
      - { series: 'armstream_events_total{job="armstream", instance="a", kind="exposure"}', values: 0+1000x60 60000x179 }
      - { series: 'armstream_events_total{job="armstream", instance="a", kind="outcome"}', values: 0+100x60 6000x179 }
      - { series: 'armstream_experiment_state{job="armstream", instance="a", experiment="e", state="running"}', values: 1x240 }
      - { series: 'armstream_units_total{job="armstream", instance="a", experiment="e", arm="x"}', values: 0+1000x60 60000x179 }
      - { series: 'armstream_closed_units_total{job="armstream", instance="a", experiment="e", arm="x"}', values: 0+1000x60 60000x179 }
      - { series: 'armstream_conversions_total{job="armstream", instance="a", experiment="e", metric="m"}', values: 0+100x60 6000x179 }
    promql_expr_test:
      - { expr: "count_over_time(ALERTS[4h])", eval_time: 4h, exp_samples: [] }

  - name: a worker that cannot be scraped
    interval: 1m
    input_series:
      - { series: 'up{job="armstream", instance="a"}', values: 1 0x10 }
    alert_rule_test:
      - { alertname: ArmstreamWorkerDown, eval_time: 5m }
      - alertname: ArmstreamWorkerDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: warning, job: armstream, instance: a }
            exp_annotations: { summary: Prometheus cannot scrape a. }

  - name: no worker at all
    interval: 1m
    input_series:
      - { series: 'up{job="other", instance="a"}', values: 1x10 }
    alert_rule_test:
      - { alertname: ArmstreamWorkerDown, eval_time: 4m }
      - alertname: ArmstreamWorkerDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations: { summary: Prometheus cannot scrape any worker. }

  - name: one shard's watermark stops
    interval: 1m
    input_series:
      - { series: 'armstream_watermark_timestamp_seconds{job="armstream", instance="a", shard="0"}', values: 0+60x20 }
      - { series: 'armstream_watermark_timestamp_seconds{job="armstream", instance="b", shard="1"}', values: 0x20 }
    alert_rule_test:
      - { alertname: ArmstreamPipelineStalled, eval_time: 8m }
      - alertname: ArmstreamPipelineStalled
        eval_time: 9m
        exp_alerts:
          - &assign-stalled
            exp_labels: { severity: critical, job: armstream, stage: assign }
            exp_annotations: { summary: "The assign stage is minutes behind or not running, so results are not moving." }

  - name: workers are up but own nothing
    interval: 1m
    input_series:
      - { series: 'armstream_ready{job="armstream", instance="a"}', values: 0x10 }
      - { series: 'armstream_learner{job="armstream", instance="a"}', values: 0x10 }
    alert_rule_test:
      - { alertname: ArmstreamPipelineStalled, eval_time: 4m }
      - alertname: ArmstreamPipelineStalled
        eval_time: 5m
        exp_alerts:
          - *assign-stalled
          - &learn-stalled
            exp_labels: { severity: critical, job: armstream, stage: learn }
            exp_annotations: { summary: "The learn stage is minutes behind or not running, so results are not moving." }

  - name: learn never hears of a window that is due
    interval: 1m
    input_series:
      - { series: 'armstream_learner{job="armstream", instance="a"}', values: 1x20 }
      - { series: 'armstream_next_close_timestamp_seconds{job="armstream", instance="a"}', values: 0x20 }
    alert_rule_test:
      - { alertname: ArmstreamPipelineStalled, eval_time: 10m }
      - { alertname: ArmstreamPipelineStalled, eval_time: 11m, exp_alerts: [*learn-stalled] }

  - name: one dead letter and one expired record, on an old worker
    interval: 1m
    input_series:
      - { series: 'process_start_time_seconds{job="armstream", instance="a"}', values: -9000x90 }
      - { series: 'armstream_dead_letters_total{job="armstream", instance="a", reason="invalid"}', values: 7x9 8x80 }
      - { series: 'armstream_expired_records_total{job="armstream", instance="a"}', values: 7x9 8x80 }
    alert_rule_test:
      - { alertname: ArmstreamDeadLetters, eval_time: 9m }
      - alertname: ArmstreamDeadLetters
        eval_time: 10m
        exp_alerts: &dead-letters
          - exp_labels: { severity: warning, job: armstream, reason: invalid }
            exp_annotations: { summary: Events were refused as invalid in the last 15 minutes. }
      - { alertname: ArmstreamDeadLetters, eval_time: 26m }
      - { alertname: ArmstreamInputExpired, eval_time: 9m }
      - alertname: ArmstreamInputExpired
        eval_time: 10m
        exp_alerts: &expired
          - exp_labels: { severity: critical, job: armstream }
            exp_annotations: { summary: Kafka's retention removed events before they were read. }
      - { alertname: ArmstreamInputExpired, eval_time: 71m }

  - name: the same, before a new worker's first scrape
    interval: 1m
    input_series:
      - { series: 'process_start_time_seconds{job="armstream", instance="a"}', values: 0x70 }
      - { series: 'armstream_dead_letters_total{job="armstream", instance="a", reason="invalid"}', values: 1x70 }
      - { series: 'armstream_expired_records_total{job="armstream", instance="a"}', values: 1x70 }
    alert_rule_test:
      - { alertname: ArmstreamDeadLetters, eval_time: 1m, exp_alerts: *dead-letters }
      - { alertname: ArmstreamDeadLetters, eval_time: 15m }
      - { alertname: ArmstreamInputExpired, eval_time: 1m, exp_alerts: *expired }
      - { alertname: ArmstreamInputExpired, eval_time: 60m }

  - name: outcomes stop while units enter, until the experiment is stopped; rare outcomes raise nothing
    interval: 1m
    input_series:
      - { series: 'armstream_events_total{job="armstream", instance="a", kind="exposure"}', values: 0+100x130 }
      - { series: 'armstream_events_total{job="armstream", instance="a", kind="outcome"}', values: 0+10x60 600x69 }
      - { series: 'armstream_units_total{job="armstream", instance="a", experiment="e", arm="x"}', values: 0+100x130 }
      - { series: 'armstream_experiment_state{job="armstream", instance="a", experiment="e", state="running"}', values: 1x119 0x10 }
      - { series: 'armstream_events_total{job="armstream-rare", instance="b", kind="exposure"}', values: 0+100x130 }
      - { series: 'armstream_events_total{job="armstream-rare", instance="b", kind="outcome"}', values: 0x9 3x120 }
      - { series: 'armstream_units_total{job="armstream-rare", instance="b", experiment="e", arm="x"}', values: 0+100x130 }
      - { series: 'armstream_experiment_state{job="armstream-rare", instance="b", experiment="e", state="running"}', values: 1x130 }
    alert_rule_test:
      - { alertname: ArmstreamOutcomesStopped, eval_time: 93m }
      - alertname: ArmstreamOutcomesStopped
        eval_time: 95m
        exp_alerts:
          - exp_labels: { severity: critical, job: armstream }
            exp_annotations: { summary: "Units keep entering, but no outcome has arrived for 30 minutes." }
      - { alertname: ArmstreamOutcomesStopped, eval_time: 120m }

  - name: one metric's conversions stop, and learn moves meanwhile; a rare one and a live one raise nothing
    interval: 1m
    input_series:
      - { series: 'armstream_closed_units_total{job="armstream", instance="a", experiment="e", arm="x"}', values: 0+100x89 stale }
      - { series: 'armstream_closed_units_total{job="armstream", instance="b", experiment="e", arm="x"}', values: _x90 9000+100x60 }
      - { series: 'armstream_conversions_total{job="armstream", instance="a", experiment="e", metric="m"}', values: 0+10x60 600x28 stale }
      - { series: 'armstream_conversions_total{job="armstream", instance="b", experiment="e", metric="m"}', values: _x90 600x60 }
      - { series: 'armstream_conversions_total{job="armstream", instance="b", experiment="e", metric="rare"}', values: 0x9 3x140 }
      - { series: 'armstream_conversions_total{job="armstream", instance="b", experiment="e", metric="live"}', values: 0+10x150 }
      - { series: 'armstream_experiment_state{job="armstream", instance="b", experiment="e", state="running"}', values: 1x139 0x10 }
    alert_rule_test:
      - { alertname: ArmstreamConversionsStopped, eval_time: 124m }
      - alertname: ArmstreamConversionsStopped
        eval_time: 125m
        exp_alerts:
          - exp_labels: { severity: warning, job: armstream, experiment: e, metric: m }
            exp_annotations: { summary: "Units of e keep closing, but none had m for an hour." }
      - { alertname: ArmstreamConversionsStopped, eval_time: 140m }

  - name: a mismatch and harm, until the experiment ends; the mismatch hides the winner
    interval: 1m
    input_series:
      - { series: 'armstream_experiment_state{job="armstream", instance="a", experiment="e", state="running"}', values: 1 1 1 0 }
      - { series: 'armstream_experiment_state{job="armstream", instance="a", experiment="e", state="stopped"}', values: 0 0 0 1 }
      - { series: 'armstream_sample_ratio_mismatch{job="armstream", instance="a", experiment="e"}', values: 0 0 1 1 }
      - { series: 'armstream_harmed{job="armstream", instance="a", experiment="e", metric="m", arm="x"}', values: 0 0 1 1 }
      - { series: 'armstream_winner{job="armstream", instance="a", experiment="e", arm="x"}', values: 0 0 1 1 }
    alert_rule_test:
      - { alertname: ArmstreamSampleRatioMismatch, eval_time: 1m }
      - alertname: ArmstreamSampleRatioMismatch
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: critical, job: armstream, experiment: e }
            exp_annotations: { summary: The arms of e did not get the units that their propensities promise. }
      - { alertname: ArmstreamSampleRatioMismatch, eval_time: 3m }
      - { alertname: ArmstreamWatchedMetricHarmed, eval_time: 1m }
      - alertname: ArmstreamWatchedMetricHarmed
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: warning, job: armstream, experiment: e, metric: m, arm: x }
            exp_annotations: { summary: "In e, x is worse than the control on m." }
      - { alertname: ArmstreamWatchedMetricHarmed, eval_time: 3m }
      - { alertname: ArmstreamWinnerFound, eval_time: 2m }

  - name: a winner, except while it is beaten and once it is shipped
    interval: 1m
    input_series:
      - { series: 'armstream_experiment_state{job="armstream", instance="a", experiment="e", state="running"}', values: 1 1 1 1 0 }
      - { series: 'armstream_winner{job="armstream", instance="a", experiment="e", arm="x"}', values: 0 1 1 1 1 }
      - { series: 'armstream_winner_beaten{job="armstream", instance="a", experiment="e"}', values: 0 0 1 0 0 }
    alert_rule_test:
      - { alertname: ArmstreamWinnerFound, eval_time: 0m }
      - alertname: ArmstreamWinnerFound
        eval_time: 1m
        exp_alerts: &winner
          - exp_labels: { severity: info, job: armstream, experiment: e, arm: x }
            exp_annotations: { summary: x has won e. }
      - { alertname: ArmstreamWinnerFound, eval_time: 2m }
      - { alertname: ArmstreamWinnerFound, eval_time: 3m, exp_alerts: *winner }
      - { alertname: ArmstreamWinnerFound, eval_time: 4m }
