"""The segments' Prometheus series, within a bound for each experiment and one for the deployment."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from stream_app.model.config import ExperimentConfig
from stream_app.model.segments import label_of
from stream_app.model.status import Effect, SegmentStatus, Status
from stream_app.views.effects import against_control
from stream_app.views.segments import dissenting, ranked, units_of

# Of the series that have the label `segment`.
MAX_SERIES_AN_EXPERIMENT = 4_000
MAX_SERIES = 20_000

FAMILIES = {
    "segment_units_total": "Units of the segment that were drawn into the arm.",
    "segment_propensity": "The chance that a new unit of the segment is drawn into the arm.",
    "segment_verdict": "1, with the segment's verdict and the arm that looks the best for it.",
    "segment_dissent": "1 while this arm is proven to be better for the segment than the overall leader.",
    "segment_effect_estimate": "The effect of the arm over the control, in the segment.",
    "segment_effect_lower": "The lower limit of that effect's interval. Those of all segments hold together.",
    "segment_effect_upper": "The upper limit of that effect's interval.",
    "segment_gain_estimate": "Each segment's best arm minus the best single arm, on the optimised metric.",
    "segment_gain_lower": "The lower limit of that gain.",
    "segment_gain_upper": "The upper limit of that gain.",
    "dissenting_segments": "Segments in which another arm is proven to be better than the overall leader.",
    "segments_left_out": "Segments with units that lack all their series, or those of watched metrics.",
}
_PARTS = ("estimate", "lower", "upper")

Reading = tuple[str, dict[str, str], float | None]


class _Sizes(NamedTuple):
    """The most series that one segment can have."""

    basic: int
    watched: int

    @classmethod
    def of(cls, config: ExperimentConfig) -> "_Sizes":
        a_metric = len(_PARTS) * (len(config.arms) - 1)
        return cls(2 + 2 * len(config.arms) + a_metric, a_metric * (len(config.reported) - 1))


def allowances(configs: Mapping[str, ExperimentConfig], statuses: Mapping[str, Status]) -> dict[str, int]:
    """By experiment with segments: equal shares, and what one does not need goes to the others."""
    needs = sorted(
        (sum(_Sizes.of(configs[name])) * sum(map(bool, map(units_of, status.segments))), name)
        for name, status in statuses.items()
        if status.segments
    )
    found, left = {}, MAX_SERIES
    for served, (need, name) in enumerate(needs):
        found[name] = min(need, MAX_SERIES_AN_EXPERIMENT, left // (len(needs) - served))
        left -= found[name]
    return found


def segment_readings(config: ExperimentConfig, status: Status, allowance: int) -> Iterator[Reading]:
    """Watched metrics get what is left once every segment has its other series."""
    segments, sizes, dissent = ranked(status), _Sizes.of(config), dissenting(status)
    shown = segments[: allowance // sizes.basic]
    left = allowance - len(shown) * sizes.basic
    whole = min(left // sizes.watched, len(shown)) if sizes.watched else len(shown)
    yield "segments_left_out", {"series": "all"}, len(segments) - len(shown)
    yield "segments_left_out", {"series": "watched"}, len(shown) - whole
    yield "dissenting_segments", {}, len(dissent)
    for part in _PARTS if status.segment_gain else ():
        yield f"segment_gain_{part}", {}, getattr(status.segment_gain, part)
    for place, segment in enumerate(shown):
        metrics = against_control(config, segment)[: None if place < whole else 1]
        yield from _of_one(segment, [each for _, effects in metrics for each in effects], dissent)


def _of_one(segment: SegmentStatus, effects: list[Effect], dissent: Mapping[str, str]) -> Iterator[Reading]:
    label, verdict = label_of(segment.segment), segment.verdict
    named = {"kind": verdict.kind, "arm": verdict.arm or "", "best_arm": segment.best_arm}
    yield "segment_verdict", {"segment": label, **named}, 1
    if label in dissent:
        yield "segment_dissent", {"segment": label, "arm": dissent[label]}, 1
    for arm in segment.arms:
        labels = {"segment": label, "arm": arm.arm}
        yield "segment_units_total", labels, arm.units
        yield "segment_propensity", labels, arm.propensity
    for effect in effects:
        labels = {"segment": label, "metric": effect.metric, "arm": effect.arm}
        for part in _PARTS:
            yield f"segment_effect_{part}", labels, getattr(effect, part)
