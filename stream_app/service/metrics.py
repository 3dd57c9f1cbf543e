"""The experiments' Prometheus series. Only the worker that runs learn exports them."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from stream_app.engine.standing import Standing
from stream_app.engine.status import Status
from stream_app.service.backend import Backend
from stream_app.service.statuses import StatusCache

EXPERIMENT = ("experiment",)
ARM = ("experiment", "arm")
PAIR = ("experiment", "metric", "arm", "versus")
FAMILIES = {
    "effect_estimate": (PAIR, "The effect of arm over versus."),
    "effect_lower": (PAIR, "The lower limit of the effect's always-valid interval."),
    "effect_upper": (PAIR, "The upper limit of the effect's always-valid interval."),
    "regret_estimate": (EXPERIMENT, "Estimated reward lost to arms other than the best."),
    "propensity": (ARM, "The chance that a new unit is drawn into the arm."),
    "arm_active": (ARM, "1 unless the arm is eliminated."),
}

Sample = tuple[str, tuple[str, ...], float | None]


class ExperimentCollector(Collector):
    def __init__(self, backend: Backend, statuses: StatusCache) -> None:
        self._backend, self._statuses = backend, statuses

    def collect(self) -> Iterator[Metric]:
        if not self._backend.learns:
            return
        families = {
            name: (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(
                f"armstream_{name}", text, labels=labels
            )
            for name, (labels, text) in FAMILIES.items()
        }
        for standing in list(self._backend.table.standings.values()):
            for name, labels, value in _samples(standing, self._statuses.of(standing)):
                if value is not None:
                    families[name].add_metric((standing.config.name, *labels), value)
        yield from families.values()


def _samples(standing: Standing, status: Status) -> Iterator[Sample]:
    yield "regret_estimate", (), status.regret.estimate
    for arm in status.arms:
        yield "propensity", (arm.arm,), arm.propensity
        yield "arm_active", (arm.arm,), arm.active
    for effect in status.effects:
        for part in ("estimate", "lower", "upper"):
            yield f"effect_{part}", (effect.metric, effect.arm, effect.versus), getattr(effect, part)
