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

  - name: dead letters pile up, and then stop
    interval: 1m
    input_series:
      - series: 'armstream_piled_dead_letters{job="armstream", instance="a", topic="track", cause="they lack the field unit"}'
        values: _x5 1200x10 stale
    alert_rule_test:
      - { alertname: ArmstreamDeadLettersPilingUp, eval_time: 3m }
      - alertname: ArmstreamDeadLettersPilingUp
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: warning, job: armstream, topic: track }
            exp_annotations:
              summary: 1200 records of track were refused in the last 30 minutes, most often since they lack the field unit.
              next_step: List them with `armstream dead-letters`. Records of another shape need a source.
      - { alertname: ArmstreamDeadLettersPilingUp, eval_time: 17m }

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

  - name: a cut is overdue from the tenth minute, and comes in the fortieth
    interval: 1m
    input_series:
      - { series: 'armstream_cut_deadline_timestamp_seconds{job="armstream", instance="a"}', values: 600x39 9000x10 }
    alert_rule_test:
      - { alertname: ArmstreamRetentionBehind, eval_time: 24m }
      - alertname: ArmstreamRetentionBehind
        eval_time: 27m
        exp_alerts:
          - exp_labels: { severity: warning, job: armstream }
            exp_annotations: { summary: "The logs have not been cut, and hold events that are older than the retention." }
      - { alertname: ArmstreamRetentionBehind, eval_time: 41m }

  - name: a webhook fails for an hour; one failed write to the topic raises nothing
    interval: 1m
    input_series:
      - { series: 'armstream_notifications_total{job="armstream", instance="a", sink="webhook", fate="failed"}', values: 0+1x60 60x20 }
      - { series: 'armstream_notifications_total{job="armstream", instance="a", sink="topic", fate="failed"}', values: 0x9 1x70 }
      - { series: 'armstream_notifications_total{job="armstream", instance="a", sink="topic", fate="delivered"}', values: 0+1x80 }
    alert_rule_test:
      - { alertname: ArmstreamNotificationsFailing, eval_time: 14m }
      - alertname: ArmstreamNotificationsFailing
        eval_time: 27m
        exp_alerts:
          - exp_labels: { severity: warning, job: armstream, sink: webhook }
            exp_annotations: { summary: Notifications to the webhook are failing. }
      - { alertname: ArmstreamNotificationsFailing, eval_time: 72m }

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

  - name: a mismatch, harm and a disabled arm, until the experiment ends
    interval: 1m
    input_series:
      - { series: 'armstream_experiment_state{job="armstream", instance="a", experiment="e", state="running"}', values: 1 1 1 0 }
      - { series: 'armstream_experiment_state{job="armstream", instance="a", experiment="e", state="stopped"}', values: 0 0 0 1 }
      - { series: 'armstream_sample_ratio_mismatch{job="armstream", instance="a", experiment="e"}', values: 0 0 1 1 }
      - { series: 'armstream_harmed{job="armstream", instance="a", experiment="e", metric="m", arm="x"}', values: 0 0 1 1 }
      - { series: 'armstream_arm_disabled{job="armstream", instance="a", experiment="e", arm="x"}', values: 0 0 1 1 }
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
      - { alertname: ArmstreamArmDisabled, eval_time: 1m }
      - alertname: ArmstreamArmDisabled
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: warning, job: armstream, experiment: e, arm: x }
            exp_annotations:
              summary: In e, x is disabled, and its units get the control.
              next_step: Read why in `armstream status`. Once the arm is mended, `armstream experiment enable` gives it back.
      - { alertname: ArmstreamArmDisabled, eval_time: 3m }

  - name: each verdict raises its own alert in its own words, until the experiment ends; being ahead raises none
    interval: 1m
    input_series:
      - { series: 'armstream_experiment_state{job="armstream", instance="a", experiment="Ann''s \"e\"", state="running"}', values: 1x5 0 }
      - { series: 'armstream_verdict{job="armstream", instance="a", experiment="Ann''s \"e\"", kind="ahead", arm="x"}', values: 1 stale }
      - { series: 'armstream_verdict_info{job="armstream", instance="a", experiment="Ann''s \"e\"", headline="x is ahead", next_step="Wait."}', values: 1 stale }
      - { series: 'armstream_verdict{job="armstream", instance="a", experiment="Ann''s \"e\"", kind="ship", arm="x"}', values: _ 1 stale }
      - { series: 'armstream_verdict_info{job="armstream", instance="a", experiment="Ann''s \"e\"", headline="x wins", next_step="Ship x."}', values: _ 1 stale }
      - { series: 'armstream_verdict{job="armstream", instance="a", experiment="Ann''s \"e\"", kind="changed", arm="x"}', values: _ _ 1 stale }
      - { series: 'armstream_verdict_info{job="armstream", instance="a", experiment="Ann''s \"e\"", headline="x has lost its lead", next_step="Do not ship x."}', values: _ _ 1 stale }
      - { series: 'armstream_verdict{job="armstream", instance="a", experiment="Ann''s \"e\"", kind="check_data"}', values: _ _ _ 1 stale }
      - { series: 'armstream_verdict_info{job="armstream", instance="a", experiment="Ann''s \"e\"", headline="Check the data", next_step="Mend it."}', values: _ _ _ 1 stale }
      - { series: 'armstream_verdict{job="armstream", instance="a", experiment="Ann''s \"e\"", kind="trade_off", arm="y"}', values: _ _ _ _ 1 stale }
      - { series: 'armstream_verdict_info{job="armstream", instance="a", experiment="Ann''s \"e\"", headline="y wins at a price", next_step="Weigh it."}', values: _ _ _ _ 1 stale }
      - { series: 'armstream_verdict{job="armstream", instance="a", experiment="Ann''s \"e\"", kind="good_enough", arm="y"}', values: _ _ _ _ _ 1 1 }
      - { series: 'armstream_verdict_info{job="armstream", instance="a", experiment="Ann''s \"e\"", headline="y is good enough", next_step="Ship y."}', values: _ _ _ _ _ 1 1 }
    alert_rule_test:
      - { alertname: ArmstreamWinnerFound, eval_time: 0m }
      - alertname: ArmstreamWinnerFound
        eval_time: 1m
        exp_alerts:
          - exp_labels: { severity: info, job: armstream, experiment: Ann's "e", arm: "x" }
            exp_annotations: { summary: 'Ann''s "e": x wins.', next_step: Ship x. }
      - { alertname: ArmstreamWinnerFound, eval_time: 2m }
      - { alertname: ArmstreamWinnerWithdrawn, eval_time: 1m }
      - alertname: ArmstreamWinnerWithdrawn
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: warning, job: armstream, experiment: Ann's "e", arm: "x" }
            exp_annotations: { summary: 'Ann''s "e": x has lost its lead.', next_step: Do not ship x. }
      - { alertname: ArmstreamWinnerWithdrawn, eval_time: 3m }
      - { alertname: ArmstreamCheckData, eval_time: 2m }
      - alertname: ArmstreamCheckData
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: warning, job: armstream, experiment: Ann's "e" }
            exp_annotations: { summary: 'Ann''s "e": Check the data.', next_step: Mend it. }
      - { alertname: ArmstreamCheckData, eval_time: 4m }
      - { alertname: ArmstreamTradeOff, eval_time: 3m }
      - alertname: ArmstreamTradeOff
        eval_time: 4m
        exp_alerts:
          - exp_labels: { severity: warning, job: armstream, experiment: Ann's "e", arm: "y" }
            exp_annotations: { summary: 'Ann''s "e": y wins at a price.', next_step: Weigh it. }
      - { alertname: ArmstreamTradeOff, eval_time: 5m }
      - { alertname: ArmstreamGoodEnough, eval_time: 4m }
      - alertname: ArmstreamGoodEnough
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: info, job: armstream, experiment: Ann's "e", arm: "y" }
            exp_annotations: { summary: 'Ann''s "e": y is good enough.', next_step: Ship y. }
      - { alertname: ArmstreamGoodEnough, eval_time: 6m }
      - { alertname: ArmstreamWinnerFound, eval_time: 4m }

  - name: segments that disagree, and segments past the bound on series, until a pause
    interval: 1m
    input_series:
      - { series: 'armstream_experiment_state{job="armstream", instance="a", experiment="e", state="running"}', values: 1 1 0 }
      - { series: 'armstream_dissenting_segments{job="armstream", instance="a", experiment="e"}', values: 0 2 2 }
      - { series: 'armstream_segments_left_out{job="armstream", instance="a", experiment="e", series="all"}', values: 0 3 3 }
      - { series: 'armstream_segments_left_out{job="armstream", instance="a", experiment="e", series="watched"}', values: 0 4 4 }
    alert_rule_test:
      - { alertname: ArmstreamSegmentsDisagree, eval_time: 0m }
      - alertname: ArmstreamSegmentsDisagree
        eval_time: 1m
        exp_alerts:
          - exp_labels: { severity: info, job: armstream, experiment: e }
            exp_annotations:
              summary: In e, another arm than the overall leader is proven to be better for some segments.
              next_step: Read which in `armstream status`, before you ship one arm to all.
      - { alertname: ArmstreamSegmentsDisagree, eval_time: 2m }
      - { alertname: ArmstreamSegmentsLeftOut, eval_time: 0m }
      - alertname: ArmstreamSegmentsLeftOut
        eval_time: 1m
        exp_alerts:
          - exp_labels: { severity: info, job: armstream, experiment: e }
            exp_annotations: { summary: "Past the bound on series, 7 of the segments of e lack some or all of theirs." }
      - { alertname: ArmstreamSegmentsLeftOut, eval_time: 2m }
