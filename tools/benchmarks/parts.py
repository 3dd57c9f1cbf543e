"""The parts of the benchmark. A contestant has a fresh broker in each, and must pass the recount."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tools.benchmarks import draining, recount
from tools.benchmarks.backlog import Backlog, Batch, Traffic, create_topics, load
from tools.benchmarks.contestants import COMMIT_INTERVAL_S, CONTESTANTS, PREFIX, Arena, Running
from tools.benchmarks.playing import play
from tools.benchmarks.production import Calls, ProductionTraffic
from tools.benchmarks.steady import Schedule, SteadyTraffic
from tools.kafka.local import LocalKafka

Figures = dict[str, float]
CATCHING_UP_S = 120


class Entry(NamedTuple):
    contestant: str
    part: str
    changes: Mapping[str, str] = {}

    @property
    def tuning(self) -> dict[str, str]:
        return {**CONTESTANTS[self.contestant].tunings[self.part], **self.changes}


@contextlib.contextmanager
def _recounted(entry: Entry, sent: Sequence[Traffic]) -> Iterator[tuple[Running, str]]:
    """A started contestant and its broker. By the end of the block it must have done all of `sent`."""
    shape = sent[0].shape
    with LocalKafka() as kafka:
        create_topics(kafka.address, PREFIX, [*shape.inputs, "decisions"])
        arena = Arena(kafka.address, kafka.directory / entry.contestant, shape, entry.tuning)
        arena.directory.mkdir()
        with CONTESTANTS[entry.contestant].start(arena) as running:
            yield running, kafka.address
            totals = running.totals()
        recount.check(sent, recount.read_decisions(kafka.address, f"{PREFIX}.decisions"), totals)
        kafka.kill()


def backlog(entry: Entry, rounds: list[Backlog]) -> Figures:
    """The last round counts, and those before it warm up."""
    with _recounted(entry, rounds) as (running, broker):
        return [draining.drain(running, broker, each, rounds[:index]) for index, each in enumerate(rounds)][
            -1
        ]


def live(entry: Entry, traffic: SteadyTraffic) -> dict[int, Figures]:
    with _recounted(entry, [traffic]) as (running, broker):
        running.program.meter.wait_until_quiet(at_least_s=2)
        decisions = len(traffic.exposures.unit) - sum(tick.stream == "exposures" for tick in traffic.ticks)
        figures = play(running.program, broker, traffic.schedule, decisions)
        draining.close_windows(running, broker, [traffic])
    return figures


@contextlib.contextmanager
def _preloaded(entry: Entry, traffic: ProductionTraffic) -> Iterator[tuple[Running, str]]:
    """Afterwards it waits until the totals so far have every unit and every buyer."""
    wanted = [len(traffic.units), len(set(traffic.outcomes.unit.tolist()))]
    with _recounted(entry, [traffic]) as (running, broker):
        program = running.program
        load(broker, PREFIX, traffic.preload)
        draining.wait_for_decisions(program, broker, traffic.open_windows)
        program.meter.wait_until_quiet(at_least_s=COMMIT_INTERVAL_S)
        yield running, broker
        program.wait_for(
            "the totals so far", lambda: all(running.totals().sum(axis=(0, 1))[:2] >= wanted), CATCHING_UP_S
        )


def production_backlog(
    entry: Entry, traffic: ProductionTraffic, rounds: list[tuple[Calls, list[Batch]]]
) -> Figures:
    with _preloaded(entry, traffic) as (running, broker):
        return [draining.drain_calls(running, broker, *each) for each in rounds][-1]


def production_live(entry: Entry, traffic: ProductionTraffic, schedule: Schedule) -> dict[int, Figures]:
    with _preloaded(entry, traffic) as (running, broker):
        return play(running.program, broker, schedule, len(traffic.exposures.unit))
