"""Check a contestant's decisions and totals against the traffic, sharing no code with any contestant."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
from aiokafka import AIOKafkaConsumer, TopicPartition
from numpy.typing import NDArray

from tools.benchmarks.backlog import METRICS, PARTITIONS, REVENUE_CAP, Integers, Traffic

# Every outcome is worth at least 1, so this allows for rounding and still notices a single one.
TOLERANCE = 0.25

Totals = NDArray[np.float64]
"""Indexed by experiment, arm and column: units, then each metric's sum over them."""


class WrongOutput(Exception):
    """A contestant did not do the job, so its speed means nothing."""


class Decisions(NamedTuple):
    unit: Integers
    ts: Integers
    experiment: Integers
    arm: Integers
    propensity: NDArray[np.float64]
    epoch: Integers
    reason: Integers


def read_decisions(broker: str, topic: str) -> pa.Table:
    return asyncio.run(_read_decisions(broker, topic))


async def _read_decisions(broker: str, topic: str) -> pa.Table:
    partitions = [TopicPartition(topic, partition) for partition in range(PARTITIONS)]
    chunks = []
    async with AIOKafkaConsumer(bootstrap_servers=broker, auto_offset_reset="earliest") as consumer:
        consumer.assign(partitions)
        for partition, end in (await consumer.end_offsets(partitions)).items():
            while await consumer.position(partition) < end:
                for records in (await consumer.getmany(timeout_ms=100)).values():
                    chunks.append(parse_decisions([record.value for record in records]))
    return pa.concat_tables(chunks, promote_options="permissive")


def parse_decisions(values: list[bytes]) -> pa.Table:
    return pyarrow.json.read_json(pa.BufferReader(b"\n".join(values)))


def check(
    sent: Sequence[Traffic], published: pa.Table, totals: Totals, by_segment: Totals | None = None
) -> None:
    """Raise WrongOutput unless `published` and `totals` are right for all that was sent."""
    exposures = sum(len(traffic.exposures.unit) for traffic in sent)
    _require(len(published) == exposures, f"{len(published)} decisions for {exposures} exposures")
    _require(len(pc.unique(published["id"])) == exposures, "decisions share an id")
    shape = sent[0].shape
    expected = np.zeros((shape.experiments, shape.segments or 1, *totals.shape[1:]))
    for traffic in sent:
        arms = _check_decisions(traffic, _decisions_of(traffic, published))
        segments = shape.segment_of(np.arange(len(arms))) if shape.segments else 0
        np.add.at(expected, (traffic.experiment, segments, arms), _unit_totals(traffic))
    _check_totals("experiment", totals, expected.sum(axis=1))
    if by_segment is not None:
        _check_totals("segment", by_segment, expected.reshape(-1, *totals.shape[1:]))


def _check_totals(kind: str, totals: Totals, expected: Totals) -> None:
    for row, arm, _ in np.argwhere(~(np.abs(totals - expected) <= TOLERANCE))[:1]:
        got, wanted = totals[row, arm].tolist(), expected[row, arm].tolist()
        raise WrongOutput(f"{kind} {row}, arm {arm}: totals are {got}, the recount has {wanted}")


def _decisions_of(traffic: Traffic, published: pa.Table) -> Decisions:
    """The decisions about this traffic's units, with names as indexes, ordered by unit and time."""

    def index(column: str, names: Sequence[str | bytes]) -> Integers:
        found = pc.index_in(published[column], pa.array(names, pa.string()))
        return np.asarray(found.fill_null(-1), np.int64)

    decisions = Decisions(
        unit=index("unit", traffic.units),
        ts=published["ts"].to_numpy(),
        experiment=index("experiment", traffic.shape.experiment_names),
        arm=index("arm", traffic.shape.arm_names),
        propensity=published["propensity"].to_numpy(),
        epoch=published["epoch"].to_numpy(),
        reason=index("reason", ["new", "sticky"]),
    )
    rows = np.flatnonzero(decisions.unit >= 0)
    rows = rows[np.lexsort((decisions.ts[rows], decisions.unit[rows]))]
    return Decisions._make(column[rows] for column in decisions)


def _check_decisions(traffic: Traffic, decisions: Decisions) -> Integers:
    """Return each unit's arm."""
    order = np.lexsort((traffic.exposures.ts, traffic.exposures.unit))
    unit, ts = traffic.exposures.unit[order], traffic.exposures.ts[order]
    _require(np.array_equal(decisions.unit, unit), "decisions and exposures are about different units")
    _require(np.array_equal(decisions.ts, ts), "a decision lacks its exposure's ts")
    _require(np.array_equal(decisions.experiment, traffic.experiment[unit]), "an experiment is wrong")
    is_first = np.diff(unit, prepend=-1) > 0
    _require(np.array_equal(decisions.reason, ~is_first), "a reason is not `new` first and `sticky` after")
    for column in (decisions.arm, decisions.propensity, decisions.epoch):
        _require(np.array_equal(column, column[is_first][unit]), "a returning unit's decision changed")

    arms, propensities = decisions.arm[is_first], decisions.propensity[is_first]
    _require(arms.min() >= 0, "an arm is unknown")
    # If propensities are the ones drawn with, each arm's units weighted by 1/p add up to all units.
    weight, squared = (np.bincount(arms, propensities**-power, traffic.shape.arms) for power in (1, 2))
    _require(np.all(np.abs(weight - len(arms)) < 6 * np.sqrt(squared)), "draws do not fit their propensities")
    return arms


def _unit_totals(traffic: Traffic) -> NDArray[np.float64]:
    unit, ts, metric, value = traffic.outcomes
    inside = ts < traffic.first_ts[unit] + traffic.shape.window_ms
    totals = np.zeros((len(traffic.units), 1 + len(METRICS)))
    totals[:, 0] = 1
    # A unit has one distinct outcome of a metric, so assigning counts a repeated one once.
    totals[unit[inside], 1 + metric[inside]] = np.minimum(value[inside], REVENUE_CAP)
    return totals


def _require(holds: bool | np.bool_, problem: str) -> None:
    if not holds:
        raise WrongOutput(problem)
