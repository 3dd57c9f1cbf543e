"""Traffic at steady rates, packed ahead of time into one produce request for every few milliseconds."""

import itertools
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from aiokafka.protocol.produce import ProduceRequest_v3

from tools.benchmarks.backlog import (
    FIRST_TS,
    PARTITIONS,
    UNCOMPRESSED,
    WINDOW_MS,
    Backlog,
    Batch,
    Exposures,
    Integers,
    Record,
    Shape,
    pack_batch,
)

STEP_MS = 4
NO_ANSWER = 0  # as acks. The recount notices a lost event


class Phase(NamedTuple):
    """Some time at one rate. With no measured seconds it only warms up."""

    events_per_s: int
    lead_in_s: float
    measured_s: float

    @property
    def seconds(self) -> float:
        return self.lead_in_s + self.measured_s


class Schedule(NamedTuple):
    """The batches of step `n` are due when the events' clock shows `start_ts + n * STEP_MS`."""

    phases: Sequence[Phase]
    start_ts: int
    steps: list[list[Batch]]

    def due_s(self, ts: Integers) -> np.ndarray:
        """From the start, for events of these times."""
        return (ts - self.start_ts) // STEP_MS * STEP_MS / 1000


def spread(phases: Sequence[Phase], count: int) -> Integers:
    """The milliseconds at which so many things happen, if they keep pace with the phases' rates."""
    ends_ms = np.cumsum([0, *(1000 * phase.seconds for phase in phases)])
    events = np.cumsum([0, *(phase.events_per_s * phase.seconds for phase in phases)])
    return np.interp(np.arange(count) * (events[-1] / count), events, ends_ms).astype(np.int64)


def events_of(phases: Sequence[Phase]) -> int:
    return round(sum(phase.events_per_s * phase.seconds for phase in phases))


def batches_by_step(
    stream: str,
    since_ms: Integers,
    partitions: Integers,
    records: Callable[[Integers], Iterable[Record]],
    codec: int,
) -> Iterator[tuple[int, Batch]]:
    """As a producer would: in each step, a batch to each partition that has any. `records` takes rows."""
    places = since_ms // STEP_MS * PARTITIONS + partitions
    ordered = iter(records(np.argsort(places, kind="stable")))
    for place, count in zip(*(each.tolist() for each in np.unique(places, return_counts=True)), strict=True):
        step, partition = divmod(place, PARTITIONS)
        yield step, pack_batch(stream, partition, itertools.islice(ordered, count), codec)


def schedule_of(phases: Sequence[Phase], start_ts: int, batches: Iterable[tuple[int, Batch]]) -> Schedule:
    steps = defaultdict(list)
    for step, batch in batches:
        steps[step].append(batch)
    return Schedule(phases, start_ts, [steps[step] for step in range(max(steps) + 1)])


def produce_request(prefix: str, batches: list[Batch]) -> bytes:
    """As it goes on the wire, with no client id."""
    topics = defaultdict(list)
    for stream, partition, records in batches:
        topics[f"{prefix}.{stream}"].append((partition, records))
    request = ProduceRequest_v3(None, NO_ANSWER, 30_000, list(topics.items()))
    framed = struct.pack(">hhih", request.API_KEY, request.API_VERSION, 0, -1) + request.encode()
    return struct.pack(">i", len(framed)) + framed


class SteadyTraffic(Backlog):
    """A backlog's events, each sent at its own time.

    Outcomes and returns follow a unit by up to about a window, so a phase needs that long to reach its rate.
    Batches are small, so they are not compressed.
    """

    def __init__(self, phases: Sequence[Phase], shape: Shape, seed: int) -> None:
        self._phases = phases
        super().__init__(events_of(phases), shape, seed)

    def _first_times(self, count: int) -> Integers:
        return FIRST_TS + spread(self._phases, count)

    def _return_times(self, rng: np.random.Generator, first_ts: Integers) -> Integers:
        return first_ts + rng.integers(1, WINDOW_MS, size=len(first_ts))

    def _pack(self, exposures: Exposures) -> list[Batch]:
        streams = {
            "exposures": (
                exposures,
                lambda rows: self._exposure_records(exposures.unit[rows], exposures.ts[rows]),
            ),
            "outcomes": (self.outcomes, self._outcome_records),
        }
        batches = itertools.chain.from_iterable(
            batches_by_step(stream, events.ts - FIRST_TS, self._partition[events.unit], records, UNCOMPRESSED)
            for stream, (events, records) in streams.items()
        )
        self.schedule = schedule_of(self._phases, FIRST_TS, batches)
        return [batch for step in self.schedule.steps for batch in step]
