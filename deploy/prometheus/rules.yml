# One scrape job is one deployment. Each alert has a paragraph in docs/monitoring.md.
# An experiment's series move between workers, so its alerts drop the labels that name one.
groups:
  - name: armstream-pipeline
    rules:
      - alert: ArmstreamWorkerDown
        expr: up{job=~"armstream.*"} == 0 or absent(up{job=~"armstream.*"})
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Prometheus cannot scrape {{ or $labels.instance "any worker" }}.

      # An idle deployment moves its watermarks every 30 s.
      - alert: ArmstreamPipelineStalled
        expr: |
          label_replace(
            time() - min by (job) (armstream_watermark_timestamp_seconds) > 180
              or (count by (job) (armstream_ready) unless on (job) armstream_watermark_timestamp_seconds),
            "stage", "assign", "", "")
          or label_replace(
            time() - min by (job) (armstream_next_close_timestamp_seconds) > 300
              or sum by (job) (armstream_learner) == 0,
            "stage", "learn", "", "")
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: The {{ $labels.stage }} stage is minutes behind or not running, so results are not moving.

      # The second half sees what a new worker counted before its first scrape.
      - alert: ArmstreamDeadLetters
        expr: |
          sum by (job, reason) (
            increase(armstream_dead_letters_total[15m]) > 0
              or armstream_dead_letters_total > 0 and on (job, instance) time() - process_start_time_seconds < 900
          )
        labels: { severity: warning }
        annotations:
          summary: Events were refused as {{ $labels.reason }} in the last 15 minutes.

      # The cause is looked up and not kept as a label, so that a change of it does not fire this again.
      - alert: ArmstreamDeadLettersPilingUp
        expr: max by (job, topic) (armstream_piled_dead_letters)
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ printf "%.0f" $value }} records of {{ $labels.topic }} were refused in the last 30 minutes, most often since
            {{ with printf "armstream_piled_dead_letters{job=%q, topic=%q}" $labels.job $labels.topic | query -}}
            {{ . | first | label "cause" }}{{ end }}.
          next_step: List them with `armstream dead-letters`. Records of another shape need a source.

      - alert: ArmstreamInputExpired
        expr: |
          sum by (job) (
            increase(armstream_expired_records_total[1h]) > 0
              or armstream_expired_records_total > 0 and on (job, instance) time() - process_start_time_seconds < 3600
          )
        labels: { severity: critical }
        annotations:
          summary: Kafka's retention removed events before they were read.

      - alert: ArmstreamRetentionBehind
        expr: time() > min by (job) (armstream_cut_deadline_timestamp_seconds)
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The logs have not been cut, and hold events that are older than the retention.

      - alert: ArmstreamNotificationsFailing
        expr: sum by (job, sink) (increase(armstream_notifications_total{fate!="delivered"}[10m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Notifications to the {{ $labels.sink }} are failing.

      # New units, times the last day's outcomes per exposure, say how many outcomes were due.
      - alert: ArmstreamOutcomesStopped
        expr: |
          sum by (job) (increase(armstream_events_total{kind="outcome"}[30m])) == 0
          and
            sum by (job) (
              increase(armstream_units_total[30m])
                and on (job, experiment) armstream_experiment_state{state="running"} == 1
            )
            * sum by (job) (increase(armstream_events_total{kind="outcome"}[1d]))
            / (sum by (job) (increase(armstream_events_total{kind="exposure"}[1d])) > 0)
          >= 20
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Units keep entering, but no outcome has arrived for 30 minutes.

  - name: armstream-experiments
    rules:
      # Closed units, times the rate until an hour ago, say how many conversions were due.
      - alert: ArmstreamConversionsStopped
        expr: |
          max by (job, experiment, metric) (armstream_conversions_total)
            == max by (job, experiment, metric) (armstream_conversions_total offset 1h)
          and
            max by (job, experiment, metric) (armstream_conversions_total)
            * on (job, experiment) group_left () (
              sum by (job, experiment) (max by (job, experiment, arm) (armstream_closed_units_total))
              / sum by (job, experiment) (max by (job, experiment, arm) (armstream_closed_units_total offset 1h))
              - 1
            ) >= 20
          and on (job, experiment) armstream_experiment_state{state="running"} == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Units of {{ $labels.experiment }} keep closing, but none had {{ $labels.metric }} for an hour.

      # These two rest on tests that stay valid however often they are read, so they need no `for`.
      - alert: ArmstreamSampleRatioMismatch
        expr: |
          max by (job, experiment) (armstream_sample_ratio_mismatch) == 1
          and on (job, experiment) armstream_experiment_state{state="running"} == 1
        labels: { severity: critical }
        annotations:
          summary: The arms of {{ $labels.experiment }} did not get the units that their propensities promise.

      - alert: ArmstreamWatchedMetricHarmed
        expr: |
          max by (job, experiment, metric, arm) (armstream_harmed) == 1
          and on (job, experiment) armstream_experiment_state{state=~"running|shipping"} == 1
        labels: { severity: warning }
        annotations:
          summary: In {{ $labels.experiment }}, {{ $labels.arm }} is worse than the control on {{ $labels.metric }}.

      - alert: ArmstreamArmDisabled
        expr: |
          max by (job, experiment, arm) (armstream_arm_disabled) == 1
          and on (job, experiment) armstream_experiment_state{state="running"} == 1
        labels: { severity: warning }
        annotations:
          summary: In {{ $labels.experiment }}, {{ $labels.arm }} is disabled, and its units get the control.
          next_step: Read why in `armstream status`. Once the arm is mended, `armstream experiment enable` gives it back.

      - alert: ArmstreamSegmentsDisagree
        expr: |
          max by (job, experiment) (armstream_dissenting_segments) > 0
          and on (job, experiment) armstream_experiment_state{state="running"} == 1
        labels: { severity: info }
        annotations:
          summary: In {{ $labels.experiment }}, another arm than the overall leader is proven to be better for some segments.
          next_step: Read which in `armstream status`, before you ship one arm to all.

      - alert: ArmstreamSegmentsLeftOut
        expr: |
          sum by (job, experiment) (max by (job, experiment, series) (armstream_segments_left_out)) > 0
          and on (job, experiment) armstream_experiment_state{state="running"} == 1
        labels: { severity: info }
        annotations:
          summary: Past the bound on series, {{ $value }} of the segments of {{ $labels.experiment }} lack some or all of theirs.

  # One alert for each verdict that needs a decision, in the verdict's own words.
  # Those are looked up and not kept as labels, so that a change of wording does not fire it again.
  - name: armstream-verdicts
    rules:
      - alert: ArmstreamWinnerFound
        expr: |
          max by (job, experiment, arm) (armstream_verdict{kind="ship"})
          and on (job, experiment) armstream_experiment_state{state="running"} == 1
        labels: { severity: info }
        annotations: &verdict
          summary: >-
            {{ $labels.experiment }}:
            {{ with printf "armstream_verdict_info{job=%q, experiment=%q}" $labels.job $labels.experiment | query -}}
            {{ . | first | label "headline" }}{{ end }}.
          next_step: >-
            {{ with printf "armstream_verdict_info{job=%q, experiment=%q}" $labels.job $labels.experiment | query -}}
            {{ . | first | label "next_step" }}{{ end }}

      - alert: ArmstreamGoodEnough
        expr: |
          max by (job, experiment, arm) (armstream_verdict{kind="good_enough"})
          and on (job, experiment) armstream_experiment_state{state="running"} == 1
        labels: { severity: info }
        annotations: *verdict

      - alert: ArmstreamTradeOff
        expr: |
          max by (job, experiment, arm) (armstream_verdict{kind="trade_off"})
          and on (job, experiment) armstream_experiment_state{state="running"} == 1
        labels: { severity: warning }
        annotations: *verdict

      - alert: ArmstreamWinnerWithdrawn
        expr: |
          max by (job, experiment, arm) (armstream_verdict{kind="changed"})
          and on (job, experiment) armstream_experiment_state{state=~"running|shipping"} == 1
        labels: { severity: warning }
        annotations: *verdict

      - alert: ArmstreamCheckData
        expr: |
          max by (job, experiment, arm) (armstream_verdict{kind="check_data"})
          and on (job, experiment) armstream_experiment_state{state="running"} == 1
        labels: { severity: warning }
        annotations: *verdict
