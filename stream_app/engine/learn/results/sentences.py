"""A verdict's figures, in words."""

import math

from stream_app.engine.learn.results.facts import Facts
from stream_app.model import wording
from stream_app.model.config import ExperimentConfig, Metric
from stream_app.model.segments import label_of
from stream_app.model.status import Dissent, Harm, Lead, SegmentGain


def effect(facts: Facts, index: int, arm: int, versus: int) -> str:
    config, summary, cell = facts.row.config, facts.summary, (index, arm, versus)
    metric, arms = config.reported[index], config.arms
    pair = [arm, versus]
    has_data = facts.closed.units[index, pair].all() and facts.closed.squares[index, pair].any()
    if not (has_data and math.isfinite(summary.estimate[cell])):
        return f"Nothing is known yet of {arms[arm]} against {arms[versus]}."
    estimate, interval = _figures(metric, summary.estimate[cell], summary.lower[cell], summary.upper[cell])
    lift = f" ({wording.lift(summary.lift[cell])})" if math.isfinite(summary.lift[cell]) else ""
    return (
        f"Against {arms[versus]}, {arms[arm]} changes {metric.name} by about {estimate} "
        f"{wording.effect_unit(metric)}{lift}, with an interval from {interval}{_direction(metric)}."
    )


def recent_effect(facts: Facts, arm: int, versus: int) -> list[str]:
    config, values = facts.row.config, [float(array[0, arm, versus]) for array in facts.recent]
    if not math.isfinite(values[0]):
        return []
    metric = config.metrics[0]
    estimate, interval = _figures(metric, *values)
    return [
        f"Over the latest period it changes {metric.name} by about {estimate} {wording.effect_unit(metric)} "
        f"against {config.arms[versus]}, with an interval from {interval}{_direction(metric)}."
    ]


def lead(config: ExperimentConfig, arm: str, found: Lead) -> str:
    metric = config.metrics[0]
    factor = wording.effect_factor(metric)
    size = max(abs(found.estimate), abs(found.at_least)) * factor
    estimate = wording.number(found.estimate * factor, signed=True, like=size)
    # A lead that has only just been proven must not read as none.
    worst = wording.number(
        found.at_least * factor, signed=True, like=min(size, 50 * abs(found.at_least) * factor)
    )
    lift = "" if found.lift is None else f" ({wording.lift(found.lift)})"
    return (
        f"Against {found.versus}, {arm} changes {metric.name} by about {estimate} "
        f"{wording.effect_unit(metric)}{lift}, and at worst by {worst}{_direction(metric)}."
    )


def harm(facts: Facts, arm: str, found: Harm) -> str:
    config = facts.row.config
    index = [metric.name for metric in config.reported].index(found.metric)
    direction = "rise" if config.reported[index].better == "lower" else "fall"
    if found.proven and (found.is_recent or facts.is_fresh[index, config.arms.index(arm)]):
        size = "" if found.estimate is None else f" of about {found.estimate:,.0%}"
        return f"Lately {arm} has caused a {direction} in {found.metric}{size}. That is proven harm."
    if found.proven:
        return f"{effect(facts, index, config.arms.index(arm), 0)} That is proven harm."
    if found.at_most is None or not facts.closed.squares[index].any():
        return f"Too little is known of {found.metric} to exclude any harm to it."
    if found.at_most <= 0:
        return f"So far it has done no harm to {found.metric}."
    return (
        f"A {direction} in {found.metric} of up to {math.ceil(100 * found.at_most):,}% is not yet excluded."
    )


def dissent(config: ExperimentConfig, arm: int, found: list[Dissent]) -> list[str]:
    """A sentence for each arm that some segments prefer."""
    labels: dict[str, list[str]] = {}
    for each in found:
        labels.setdefault(each.arm, []).append(label_of(each.segment))
    return [
        f"For {wording.names(own)}, {better} is proven to be better than {config.arms[arm]}."
        for better, own in labels.items()
    ]


def harms_in_segments(found: dict[tuple[str, str], list[str]]) -> list[str]:
    """`found` has their labels, by arm and metric."""
    return [
        f"For {wording.names(own)}, {arm} is proven to harm {metric}." for (arm, metric), own in found.items()
    ]


def gain(config: ExperimentConfig, found: SegmentGain) -> str:
    metric = config.metrics[0]
    estimate, interval = _figures(metric, found.estimate, found.lower, found.upper)
    return (
        f"Against {found.versus} for everyone, each segment's best arm changes {metric.name} by about "
        f"{estimate} {wording.effect_unit(metric)}, with an interval from {interval}{_direction(metric)}."
    )


def _figures(metric: Metric, estimate: float, lower: float, upper: float) -> tuple[str, str]:
    return wording.estimates([(estimate, lower, upper)], wording.effect_factor(metric), signed=True)[0]


def _direction(metric: Metric) -> str:
    return "; lower is better" if metric.better == "lower" else ""


def entered(units: int) -> str:
    return f"{wording.count(units, 'unit')} entered."
