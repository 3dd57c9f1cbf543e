"""A shard that also says, in typed columns, what it did with each unit and outcome. This is all that an
audit sees of it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stream_app.engine.assign import tables
from stream_app.engine.assign.attribution import Attribution, Rewards
from stream_app.engine.assign.covariates import first_row
from stream_app.engine.assign.fates import Fate, added_s, decided_from
from stream_app.engine.assign.shard import Output, Shard
from stream_app.engine.compiled import compiled
from stream_app.engine.log.records import NEVER_MS, Exposures, Outcomes, Rows, ShardRecord
from stream_app.engine.log.snapshots import ShardHeader
from stream_app.engine.texts import Integers
from stream_app.model.config import MAX_COVARIATES, ExperimentConfig

# `experiment` is an index into the shard's `configs`; `arm` and `metric` are ids.
DRAW = np.dtype([("epoch", "<u4"), ("tickets", "<u4"), ("experiment", "<u2"), ("arm", "<u2")])
_DRAW_NAMES = list(DRAW.names or ())
# One window of a unit. `serial` numbers a shard's units in their order of enrolment. `window_ms` tells a
# unit's windows apart, and the one of the first metric `leads`. `close_at` is when it closes. An outcome
# is on time before `on_time_until`, and in the window before `ts + window_ms`. For one that arrived from
# `decided_from` on, both are `delay_ms` later. For one that a worker timed, the first is at least
# `retried_ms` later, and if it had no `ts` the second is at least `undated_ms` later.
UNIT = np.dtype(
    [
        ("key", "<u8"),
        *((name, "<i8") for name in ("serial", "ts", "close_at", "window_ms", "skew_ms")),
        *(
            (name, "<i8")
            for name in ("on_time_until", "decided_from", "delay_ms", "retried_ms", "undated_ms")
        ),
        *DRAW.descr,
        ("segment", "<u2"),
        ("leads", "?"),
        ("is_empty", "?"),  # all metrics of its length were appended after the unit was drawn
        ("covariate_count", "<u1"),  # so many of the next two are in use
        ("covariate_of", "<u1", (MAX_COVARIATES,)),  # their metrics
        ("covariates", "<f4", (MAX_COVARIATES,)),
    ]
)
# An outcome is named by its block's position and its row.
OUTCOME = np.dtype(
    [("position", "<i8"), ("row", "<i8"), ("arrival", "<i8"), ("fate", "<i8"), ("unit", "<i8")]
)
REWARD = np.dtype([("unit", "<i8"), ("metric", "<i8"), ("value", "<f8"), ("capped", "?")])
FATES: dict[int, Any] = {fate: fate.name.lower() for fate in Fate}
_NOTHING = np.zeros(0, UNIT)


@dataclass(slots=True)
class Closed:
    """The `unit` of an outcome or a reward is an index into `units`. A unit with no reward scored 0."""

    units: Rows
    outcomes: Rows
    rewards: Rows


@dataclass(slots=True)
class Trace:
    """What one record did."""

    draws: Rows = field(default_factory=_NOTHING.view)  # by row of its decisions
    enrolled: Rows = field(default_factory=_NOTHING.view)
    held: Rows = field(default_factory=_NOTHING.view)  # its outcomes but repeats, with no fate or unit yet
    closed: list[Closed] = field(default_factory=list)
    dropped: list[Rows] = field(default_factory=list)  # windows that were open when their experiment ended


class TracedShard(Shard):
    def __init__(self, header: ShardHeader, stored: dict[str, Rows] | None = None) -> None:
        super().__init__(header, stored)
        self.number, self.saved_units = header.shard, self.units.size  # those have the first serials
        self._serials = tables.Table(np.dtype(np.int64))  # by row of `units`, which are renumbered
        self._serials.append(np.arange(self.saved_units))
        self._enrolled = self.saved_units
        self._trace = Trace()

    @property
    def configs(self) -> list[ExperimentConfig]:
        return self.header.configs

    @property
    def watermark_ms(self) -> int:
        return self.header.watermark_ms

    def trace(self, position: int, record: ShardRecord, *, silent: bool = False) -> tuple[Output, Trace]:
        self._trace = trace = Trace()
        units_before, windows_before, outcomes_before = self.units.size, self.windows.size, self.outcomes.size
        output = self.apply(position, record, silent=silent)
        if isinstance(record, Exposures):
            added = self.units.size - units_before
            self._serials.append(np.arange(self._enrolled, self._enrolled + added))
            self._enrolled += added
            trace.enrolled = self._units_of(self.windows.rows[windows_before:])
            if output.decisions:
                trace.draws = self.epoch_arms.store.take(output.decisions.epoch_arms)[_DRAW_NAMES].astype(
                    DRAW
                )
        elif isinstance(record, Outcomes):
            trace.held = _outcomes_of(self.outcomes.rows[outcomes_before:])
        return output, trace

    def open_units(self) -> Rows:
        return self._units_of(self._open_windows())

    def has_ended(self, experiment: int) -> bool:
        return bool(self.experiments.rows["ended"][experiment])

    def _attribute(self, due: Rows, slots: Integers, pairs: Integers) -> tuple[Attribution, Rewards]:
        attribution, earned = attributed = super()._attribute(due, slots, pairs)
        outcomes = _outcomes_of(attribution.outcomes)
        outcomes["fate"], outcomes["unit"] = attribution.fate, attribution.unit
        rewards = np.empty(len(earned.unit), REWARD)
        rewards["unit"], rewards["metric"] = earned.unit, earned.metric
        rewards["value"], rewards["capped"] = earned.values, earned.capped
        self._trace.closed.append(Closed(self._units_of(due), outcomes, rewards))
        return attributed

    def _keep_units(self, keep: Rows) -> None:
        windows = self._open_windows()
        dropped = self._units_of(windows.compress(~keep[windows["unit"]]))
        self._trace.dropped.append(dropped.compress(~dropped["is_empty"]))
        self._serials.replace(self._serials.rows[keep])
        super()._keep_units(keep)

    def _open_windows(self) -> Rows:
        return self.windows.rows.compress(self.windows.rows["close_at"] != NEVER_MS)

    def _units_of(self, windows: Rows) -> Rows:
        described = np.zeros(len(windows), UNIT)
        stores = self.units.store, self.epoch_arms.store, self.experiments.store, self._serials.store
        _describe(windows, *stores, described)
        if self.covariates.size:
            _add_covariates(windows, self.covariates.rows, described)
        return described


def _outcomes_of(held: Rows) -> Rows:
    outcomes = np.zeros(len(held), OUTCOME)
    outcomes["position"], outcomes["row"] = np.divmod(held["place"], 1 << tables.PLACE_BITS)
    outcomes["arrival"] = held["arrival"]
    return outcomes


@compiled
def _add_covariates(windows: Rows, covariates: Rows, described: Rows) -> None:
    at = 0
    for number in range(len(windows)):
        out, unit = described[number], windows[number]["unit"]
        place = at = first_row(covariates, at, unit)
        while place < len(covariates) and covariates[place]["unit"] == unit:
            out["covariate_of"][place - at] = covariates[place]["metric"]
            out["covariates"][place - at] = covariates[place]["value"]
            place += 1
        out["covariate_count"] = place - at


@compiled
def _describe(
    windows: Rows, units: Rows, epoch_arms: Rows, experiments: Rows, serials: Integers, described: Rows
) -> None:
    for number in range(len(windows)):
        window, out = windows[number], described[number]
        unit = units[window["unit"]]
        draw = epoch_arms[unit["epoch_arm"] & tables.EPOCH_ARM_BITS]
        out["serial"], out["key"] = serials[window["unit"]], unit["key"]
        out["segment"] = window["segment"]
        out["ts"], out["close_at"] = window["ts"], window["close_at"]
        out["epoch"], out["tickets"] = draw["epoch"], draw["tickets"]
        out["experiment"], out["arm"] = draw["experiment"], draw["arm"]
        experiment = experiments[draw["experiment"]]
        out["window_ms"], out["skew_ms"] = experiment["window"][window["span"]], window["skew"]
        out["on_time_until"] = window["close_at"] - added_s(window) * 1_000
        out["decided_from"], out["delay_ms"] = (
            decided_from(window, out["window_ms"]),
            window["delay_s"] * 1_000,
        )
        out["retried_ms"], out["undated_ms"] = window["retried_s"] * 1_000, window["undated_s"] * 1_000
        out["leads"] = window["span"] == experiment["span_of"][0]
        out["is_empty"] = True
        for metric in range(experiment["metrics"]):
            if (
                experiment["span_of"][metric] == window["span"]
                and experiment["first_epoch"][metric] <= draw["epoch"]
            ):
                out["is_empty"] = False
                break
