"""The production shape: Segment's calls of 1 KB, few of which match, onto millions of open windows.

The windows are opened beforehand by plain exposures, which is quick. A call that returns or orders is of any
earlier unit, so mostly of one of those. Calls are keyed by unit.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tools.benchmarks import steady
from tools.benchmarks.backlog import (
    EVENTS_A_UNIT,
    FIRST_TS,
    LZ4,
    OUTCOME_SHARE,
    RETURNING_SHARE,
    UNITS_PER_MS,
    Batch,
    Exposures,
    Integers,
    Outcomes,
    Record,
    Shape,
    Traffic,
    cut,
    pack_batch,
    partitions_of,
    uuids,
)
from tools.kafka import segment

STREAM = "calls"
# Calls that match nothing are drawn from so many, since making each afresh would take minutes.
OTHER_CALLS = 20_000
OTHER, NEW, RETURNING, ORDER = range(4)
SOURCE = """
[sources.segment]
topic = "{topic}"
start = "earliest"
ts = "timestamp"
id = "messageId"

[[sources.segment.exposures]]
where = {{ type = "track", event = "Checkout Started" }}
unit = "anonymousId"
experiment = "properties.experiment"
attributes = {{ country = "properties.country", platform = "properties.platform" }}

[[sources.segment.outcomes]]
where = {{ type = "track", event = "Order Completed" }}
unit = "anonymousId"
metric = "purchase"

[[sources.segment.outcomes]]
where = {{ type = "track", event = "Order Completed" }}
unit = "anonymousId"
metric = "revenue"
value = "properties.total"
"""


@dataclass(frozen=True)
class ProductionShape(Shape):
    experiments: int = 50
    batch_records: int = 500
    segments: int = 32
    window_ms: int = 7 * 86_400_000
    grace_ms: int = 60_000

    @property
    def inputs(self) -> list[str]:
        return [*super().inputs, STREAM]

    def sources_toml(self, prefix: str) -> str:
        return SOURCE.format(topic=f"{prefix}.{STREAM}")

    @property
    def settings(self) -> dict[str, Any]:
        """The peer has no covariates."""
        return {"segments": super().settings["segments"]}


class Calls(NamedTuple):
    """`index` is a unit, or for a call that matches nothing, which one of those it is."""

    kind: Integers
    index: Integers
    ts: Integers
    decisions_by_end: int


class ProductionTraffic(Traffic):
    """`open_windows` exposures in `preload`, and then a call at each of the times `since_ms`."""

    def __init__(self, open_windows: int, since_ms: Integers, seed: int) -> None:
        rng, self._random = np.random.default_rng(seed), random.Random(seed)
        preload_ts = FIRST_TS + np.arange(open_windows) // UNITS_PER_MS
        self.start_ts = int(preload_ts[-1]) + 1
        ts = self.start_ts + since_ms
        shares = segment.MATCHING_SHARE * np.array([1, RETURNING_SHARE, OUTCOME_SHARE]) / EVENTS_A_UNIT
        kind = rng.choice(4, size=len(ts), p=[1 - shares.sum(), *shares])
        super().__init__(rng, ProductionShape(), np.concatenate([preload_ts, ts[kind == NEW]]))

        index = rng.integers(OTHER_CALLS, size=len(ts))
        index[kind == NEW] = np.arange(open_windows, len(self.units))
        index[kind > NEW] = rng.integers(np.searchsorted(self.first_ts, ts[kind > NEW]))
        self._kind, self._index, self._ts, self.open_windows = kind, index, ts, open_windows
        self._totals = np.round(1 + rng.lognormal(3.5, 1.2, size=len(self.units)), 2)
        self._others = [(key, segment.other_call(self._random)) for key in uuids(rng, OTHER_CALLS)]
        self._other_partition = partitions_of([key for key, _ in self._others])

        exposes, preloaded = (kind == NEW) | (kind == RETURNING), np.arange(open_windows)
        self.exposures = Exposures(np.append(preloaded, index[exposes]), np.append(preload_ts, ts[exposes]))
        buyers, bought_ts = index[kind == ORDER], ts[kind == ORDER]
        values = np.append(np.ones(len(buyers)), self._totals[buyers])
        self.outcomes = Outcomes(
            np.tile(buyers, 2), np.tile(bought_ts, 2), np.repeat([0, 1], len(buyers)), values
        )
        self.preload = [
            pack_batch("exposures", partition, self._exposure_records(rows, preload_ts[rows]))
            for partition, rows in self._cut(preloaded)
        ]

    def calls(self, start: int = 0, stop: int | None = None) -> Calls:
        decisions = self.open_windows + int(np.isin(self._kind[:stop], [NEW, RETURNING]).sum())
        return Calls(self._kind[start:stop], self._index[start:stop], self._ts[start:stop], decisions)

    def as_backlog(self, calls: Calls) -> list[Batch]:
        cuts = sorted(cut(self._partitions(calls), self.shape.batch_records), key=lambda each: each[1][0])
        return [pack_batch(STREAM, partition, self._records(calls, rows)) for partition, rows in cuts]

    def as_schedule(self, phases: Sequence[steady.Phase]) -> steady.Schedule:
        calls = self.calls()
        batches = steady.batches_by_step(
            STREAM,
            calls.ts - self.start_ts,
            self._partitions(calls),
            lambda rows: self._records(calls, rows),
            LZ4,
        )
        return steady.schedule_of(phases, self.start_ts, batches)

    def _partitions(self, calls: Calls) -> Integers:
        partitions, matches = np.empty_like(calls.index), calls.kind != OTHER
        partitions[matches] = self._partition[calls.index[matches]]
        partitions[~matches] = self._other_partition[calls.index[~matches]]
        return partitions

    def _records(self, calls: Calls, rows: Integers) -> Iterator[Record]:
        for kind, index, ts in zip(*(column[rows].tolist() for column in calls[:3]), strict=True):
            yield self._others[index] if kind == OTHER else (self.units[index], self._call(kind, index, ts))

    def _call(self, kind: int, unit: int, ts: int) -> bytes:
        if kind == ORDER:
            # The unit seeds the message's id, so a second order is the first delivered again.
            ids, event, properties = (
                random.Random(unit),
                "Order Completed",
                {"total": float(self._totals[unit])},
            )
        else:
            experiment = self._names[self.experiment[unit]].decode()
            ids, event = self._random, "Checkout Started"
            properties = {"experiment": experiment} | self.shape.attributes(unit)
        return segment.call(
            ids, "track", event, self.units[unit].decode(), properties, at_s=(ts + 0.5) / 1000
        )
