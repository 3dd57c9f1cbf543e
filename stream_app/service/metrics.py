"""The experiments' Prometheus series. Only the worker that runs learn exports them."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import get_args

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from stream_app.engine.log.records import NEVER_MS
from stream_app.engine.log.rows import Checkpoint, ExperimentRow
from stream_app.model.config import ExperimentConfig
from stream_app.model.reasons import FINAL_STATES, State
from stream_app.model.status import Status, WarningCode
from stream_app.service import segment_series
from stream_app.service.backend import Backend
from stream_app.service.segment_series import Reading
from stream_app.service.statuses import StatusCache
from stream_app.views.effects import against_control, finding
from stream_app.views.piles import Pile, with_piles

# With more arms times metrics, only the optimised metric has series by arm, apart from proven harm.
MAX_ARM_METRICS = 200
# Long enough for the last results to be scraped and looked at. After it an experiment costs nothing.
KEEP_FINISHED_S = 24 * 3600

FAMILIES = {
    "experiment_state": "1 for the state that the experiment is in.",
    "run": "The number of the experiment's run. Its counters start again when this changes.",
    "traffic": "The share of units that take part.",
    "metric_info": "An experiment's metric, whether it is optimised or watched, and which way is better.",
    "pair_info": "A pair of arms that has effect series.",
    "epoch": "The number of the policy's latest epoch.",
    "last_epoch_timestamp_seconds": "When the latest epoch started.",
    "units_total": "Units drawn into the arm.",
    "appended_metric_units_total": "Units drawn into the arm since the metric was appended.",
    "closed_units_total": "Units of the arm whose window has closed.",
    "propensity": "The chance that a new unit is drawn into the arm.",
    "arm_active": "1 while the arm is still in the race.",
    "arm_disabled": "1 while the arm is disabled, by a guardrail or a command.",
    "so_far": "The metric's total over all of the arm's units, open windows included. Not yet evidence.",
    "first_results_timestamp_seconds": "When the first unit closes, or closed.",
    "verdict": "1, with the present verdict's kind and arm.",
    "verdict_info": "1, with the present verdict's headline and next step.",
    "warning": "1 while the experiment's data has a warning with this code.",
    "piled_dead_letters": "A topic's recent dead letters, with their commonest cause, while they pile up.",
    "winner": "1 for the winner, while the claim stands.",
    "winner_beaten": "1 from the withdrawal of a winner until there is a new one.",
    "effect_estimate": "The effect of arm over versus.",
    "effect_lower": "The lower limit of the effect's always-valid interval.",
    "effect_upper": "The upper limit of the effect's always-valid interval.",
    "recent_effect_estimate": "The effect of arm over versus in the latest period alone.",
    "recent_effect_lower": "The lower limit of the recent effect's interval.",
    "recent_effect_upper": "The upper limit of the recent effect's interval.",
    "lift_estimate": "The effect over the control, as a share of the control's mean.",
    "lift_lower": "The lower limit of the lift's always-valid interval.",
    "lift_upper": "The upper limit of the lift's always-valid interval.",
    "harmed": "1 if the arm is significantly worse than the control on this watched metric.",
    "regret_estimate": "Estimated reward lost to arms other than the best.",
    "regret_lower": "The lower limit of the regret.",
    "regret_upper": "The upper limit of the regret.",
    "regret_even_split": "Estimated regret of an even split of the same units.",
    "sample_ratio_p_value": "Always-valid p-value that arms get the units that their propensities promise.",
    "sample_ratio_mismatch": "1 if that p-value is too low for the results to be trusted.",
    "conversions_total": "Closed units that converted.",
    "capped_units_total": "Closed units whose total was capped to the metric's range.",
    "units_in_two_arms_total": "Units of an external experiment that were shown more than one arm.",
    "late_outcomes_total": "Outcomes that arrived after their unit had closed.",
    "outside_window_outcomes_total": "Outcomes that came on time, with a ts outside their unit's window.",
    "unmatched_outcomes_total": "Outcomes whose unit was in no experiment that has their metric.",
    "next_close_timestamp_seconds": "When the next window is due to close, as far as learn knows.",
    **segment_series.FAMILIES,
}

_NAMES = {name: f"armstream_{name}" for name in FAMILIES}

Samples = dict[str, list[Sample]]  # by family


class ExperimentCollector(Collector):
    def __init__(self, backend: Backend, statuses: StatusCache) -> None:
        self._backend, self._statuses = backend, statuses

    def collect(self) -> Iterator[Metric]:
        backend, learns = self._backend, self._backend.learns
        yield GaugeMetricFamily("armstream_ready", "1 while this worker can decide.", backend.ready)
        yield GaugeMetricFamily("armstream_learner", "1 on the worker that runs learn.", learns)
        if not learns:
            return
        table, kept_since_ms = backend.table, (time.time() - KEEP_FINISHED_S) * 1000
        rows = {
            name: row
            for name, row in table.experiments.copy().items()
            if row.state not in FINAL_STATES or row.epoch_ms > kept_since_ms
        }
        samples: Samples = defaultdict(list)
        piles = backend.health.piles
        _add(samples, _deployment_readings(table.checkpoint, piles))
        statuses = self._statuses.overview(rows.values())
        for name, status in statuses.items():
            _add(samples, _readings(rows[name], with_piles(status, piles)), experiment=name)
        configs = {name: row.config for name, row in rows.items()}
        for name, allowance in segment_series.allowances(configs, statuses).items():
            readings = segment_series.segment_readings(configs[name], statuses[name], allowance)
            _add(samples, readings, experiment=name)
        for name, text in FAMILIES.items():
            kind = "counter" if name.endswith("_total") else "gauge"
            family = Metric(_NAMES[name].removesuffix("_total"), text, kind)
            family.samples = samples.pop(name, [])
            yield family


def _add(samples: Samples, readings: Iterable[Reading], **shared_labels: str) -> None:
    own = labelled = None
    for name, labels, value in readings:
        if labels is not own:  # series in a row often have the same ones
            own, labelled = labels, shared_labels | labels
        if value is not None:
            samples[name].append(Sample(_NAMES[name], labelled or {}, float(value)))


def _metrics_by_arm(config: ExperimentConfig) -> set[str]:
    is_wide = len(config.arms) * len(config.reported) > MAX_ARM_METRICS
    return {metric.name for metric in config.reported[: 1 if is_wide else None]}


def _deployment_readings(checkpoint: Checkpoint, piles: list[Pile]) -> Iterator[Reading]:
    for pile in piles:
        yield "piled_dead_letters", {"topic": pile.topic, "cause": pile.cause}, pile.letters
    yield "unmatched_outcomes_total", {}, checkpoint.unmatched
    if checkpoint.earliest_close_ms < NEVER_MS:
        yield "next_close_timestamp_seconds", {}, checkpoint.earliest_close_ms / 1000


def _readings(row: ExperimentRow, status: Status) -> Iterator[Reading]:
    by_arm = _metrics_by_arm(row.config)
    for state in get_args(State):
        yield "experiment_state", {"state": state}, state == status.state
    yield "run", {}, status.run
    yield "traffic", {}, status.traffic
    yield "epoch", {}, status.epoch
    yield "last_epoch_timestamp_seconds", {}, row.epoch_ms / 1000
    if status.first_results_ms is not None:
        yield "first_results_timestamp_seconds", {}, status.first_results_ms / 1000
    for part in ("estimate", "lower", "upper", "even_split"):
        yield f"regret_{part}", {}, getattr(status.regret, part)
    yield "sample_ratio_p_value", {}, status.sample_ratio.p_value
    yield "sample_ratio_mismatch", {}, status.sample_ratio.mismatch
    yield "late_outcomes_total", {}, status.late_outcomes
    yield "outside_window_outcomes_total", {}, status.outcomes_outside_window
    for arm in status.arms:
        labels = {"arm": arm.arm}
        yield "units_total", labels, arm.units
        yield "closed_units_total", labels, arm.closed
        yield "propensity", labels, arm.propensity
        yield "arm_active", labels, arm.active
        yield "arm_disabled", labels, arm.disabled
        yield "winner", labels, arm.arm == status.winner
        for metric in by_arm & arm.so_far.keys():  # a ratio has no total
            yield "so_far", labels | {"metric": metric}, arm.so_far[metric]
    for appended in status.appended_metrics:
        for name, units in appended.units.items() if appended.metric in by_arm else ():
            yield "appended_metric_units_total", {"arm": name, "metric": appended.metric}, units
    yield "units_in_two_arms_total", {}, status.units_in_two_arms
    yield from _verdict_readings(status)
    yield from _metric_readings(row, status, by_arm)
    yield from _pair_readings(row, status, by_arm)


def _verdict_readings(status: Status) -> Iterator[Reading]:
    verdict, codes = status.verdict, {warning.code for warning in status.warnings}
    yield "verdict", {"kind": verdict.kind, "arm": verdict.arm or ""}, 1
    # The details and the warnings' texts have running figures, so as labels they would make endless series.
    yield "verdict_info", {"headline": verdict.headline, "next_step": verdict.next_step}, 1
    yield "winner_beaten", {}, status.winner_beaten
    for code in get_args(WarningCode):
        yield "warning", {"code": code}, code in codes


def _metric_readings(row: ExperimentRow, status: Status, by_arm: set[str]) -> Iterator[Reading]:
    for watched, (metric, effects) in enumerate(against_control(row.config, status)):
        labels = {"metric": metric.name}
        role = "watched" if watched else "optimised"
        yield "metric_info", labels | {"role": role, "better": metric.better}, 1
        if metric.kind == "conversion":
            yield "conversions_total", labels, sum(arm.totals[metric.name] for arm in status.arms)
        elif metric.kind == "sum":
            yield "capped_units_total", labels, status.capped_units[metric.name]
        for effect in effects:
            is_harmed = bool(watched) and finding(effect, metric) == "worse"
            if metric.name in by_arm:
                of_arm = labels | {"arm": effect.arm}
                yield "lift_estimate", of_arm, effect.lift
                yield "lift_lower", of_arm, effect.lift_lower
                yield "lift_upper", of_arm, effect.lift_upper
                yield "harmed", of_arm, is_harmed if watched else None
            elif is_harmed:
                yield "harmed", labels | {"arm": effect.arm}, 1


def _pair_readings(row: ExperimentRow, status: Status, by_arm: set[str]) -> Iterator[Reading]:
    for effect in status.effects:
        if effect.metric in by_arm:
            pair = {"arm": effect.arm, "versus": effect.versus}
            if effect.metric == row.config.metrics[0].name:
                yield "pair_info", pair | {"pair": f"{effect.arm} vs {effect.versus}"}, 1
            labels = pair | {"metric": effect.metric}
            for name, values in (("effect", effect), ("recent_effect", effect.recent)):
                if values is not None:
                    yield f"{name}_estimate", labels, values.estimate
                    yield f"{name}_lower", labels, values.lower
                    yield f"{name}_upper", labels, values.upper
