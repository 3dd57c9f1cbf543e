"""A traced shard that also tells what it holds. That is all there is of the events before a savepoint."""

import numpy as np

from stream_app.engine.assign import tables, targeting
from stream_app.engine.assign.decisions import SHIPPED, STOPPED
from stream_app.engine.assign.fates import patience_ms
from stream_app.engine.assign.trace import DRAW, Closed, Trace, TracedShard
from stream_app.engine.hashing import metric_keys
from stream_app.engine.log.records import NEVER_MS, RESPELT, Exposures, Rows

# `ts` is its exposure's, to the second, or 0 under the first rules.
KEPT_UNIT = np.dtype([("key", "<u8"), ("serial", "<i8"), ("ts", "<i8"), ("epoch_arm", "<i8"), *DRAW.descr])
# `metric` is the hash of a name. `position` is negative if a backup brought it.
KEPT_OUTCOME = np.dtype(
    [
        *((name, "<i8") for name in ("position", "row", "arrival", "ts")),
        *(("key", "<u8"), ("metric", "<u8"), ("value", "<f8"), ("exact_arrival", "?"), ("respelt", "?")),
    ]
)


class InspectedShard(TracedShard):
    @property
    def erased_through(self) -> int:
        return self.header.erased_through

    def are_external(self, experiments: Rows) -> Rows:
        found: Rows = self.experiments.rows["external_arms"][experiments] > 0
        return found

    def is_stopped(self, experiment: int) -> bool:
        return bool(self.experiments.rows["reason"][experiment] == STOPPED)

    def is_shipping(self, experiment: int) -> bool:
        return bool(self.experiments.rows["reason"][experiment] == SHIPPED) and not self.has_ended(experiment)

    def ships_by_segment(self, experiment: int) -> bool:
        row = self.experiments.rows[experiment]
        return len(set(row["fixed_arm"][: row["segments"]].tolist())) > 1

    def segment_of_row(self, experiment: int, block: Exposures, row: int) -> int:
        """That of the exposure itself, which a unit that was drawn before does not take."""
        back = int(block.segments[row]) if block.packed_segments else 0
        return max(self.configs[experiment].segment_count - 1 - back, 0)

    def place_in_traffic(self, experiment: int, key: int) -> tuple[int, range]:
        """A unit's point, and those that take part."""
        row = self.experiments.rows[experiment]
        return targeting.point_of(np.uint64(key), row["traffic_salt"]), range(row["traffic"])

    def place_in_layer(self, experiment: int, key: int) -> tuple[int, range]:
        row = self.experiments.rows[experiment]
        return targeting.point_of(np.uint64(key), row["layer_salt"]), range(*row["layer"])

    def ticket_in_later_run(self, experiment: int, key: int) -> int:
        return targeting.point_of(np.uint64(key), self.experiments.rows[experiment]["run_salt"])

    def overridden_arm(self, experiment: int, key: int) -> str | None:
        arm = targeting.override_of(np.uint64(key), self.experiments.rows[experiment], *self._overrides)
        return None if arm == targeting.NO_OVERRIDE else self.configs[experiment].arms[arm]

    def kept_units(self, key: int | None = None) -> Rows:
        """Open and closed ones, in order of serial."""
        chosen = _with_key(self.units.rows, key)
        units = self.units.rows[chosen]
        kept = np.empty(len(units), KEPT_UNIT)
        kept["key"], kept["serial"] = units["key"], self._serials.rows[chosen]
        kept["ts"] = units["ts_s"].astype(np.int64) * 1_000
        kept["epoch_arm"] = units["epoch_arm"] & tables.EPOCH_ARM_BITS
        for name in DRAW.names or ():
            kept[name] = self.epoch_arms.rows[name][kept["epoch_arm"]]
        return kept

    def kept_outcomes(self, key: int | None = None) -> Rows:
        """In the order of the log."""
        held = self.outcomes.rows[_with_key(self.outcomes.rows, key)]
        held = held[held["place"].argsort()]
        kept = np.empty(len(held), KEPT_OUTCOME)
        kept["position"], kept["row"] = np.divmod(held["place"], 1 << tables.PLACE_BITS)
        for name in ("arrival", "ts", "key", "metric", "value", "exact_arrival"):
            kept[name] = held[name]
        kept["respelt"] = held["flags"] & RESPELT
        return kept

    def metric_names(self) -> dict[int, tuple[str, str]]:
        """By key: a metric's name, and the experiment that its outcomes are for, or "" for any."""
        return {
            key: (metric.name, only_for)
            for config in self.configs
            for metric in config.metrics
            for key, only_for in zip(metric_keys(metric.name, config.name), ("", config.name), strict=True)
        }

    def times_of_held(self, count: int) -> Rows:
        """The `ts` of the latest outcomes. The shard dates one that had none, so its block may differ."""
        return self.outcomes.rows["ts"][self.outcomes.size - count :]

    def tickets_beside(self, unit: Rows) -> list[int]:
        """Of every arm, in the epoch and any segment that drew this kept unit."""
        first, arms = unit["epoch_arm"] - unit["arm"], len(self.configs[unit["experiment"]].arms)
        return list(map(int, self.epoch_arms.rows["tickets"][first:][:arms]))

    def personal_segment(self, unit: Rows) -> int:
        """Of a kept unit of a personalised experiment: the one by whose tickets it was drawn."""
        earlier = self.epoch_arms.rows[: unit["epoch_arm"]]
        alike = (earlier["experiment"] == unit["experiment"]) & (earlier["epoch"] == unit["epoch"])
        return int(np.count_nonzero(alike & (earlier["arm"] == unit["arm"])))

    def close_everything(self) -> list[Closed]:
        """What would count if nothing more came. The shard is of no use afterwards."""
        self._trace, self.header.watermark_ms = Trace(), NEVER_MS - 1
        self._close_due()
        return self._trace.closed

    def waits_from_ms(self, experiment: int, exact_arrival: bool) -> int:
        """An outcome that arrived before this can no longer meet a new unit of the experiment."""
        config = self.configs[experiment]
        wait_ms = patience_ms(config.grace_ms, config.skew_ms, config.least_wait_ms, exact_arrival)
        return NEVER_MS if self.has_ended(experiment) else self.watermark_ms - wait_ms


def _with_key(rows: Rows, key: int | None) -> Rows | slice:
    return slice(None) if key is None else np.flatnonzero(rows["key"] == np.uint64(key))
