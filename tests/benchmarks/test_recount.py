"""The recount passes the peers' job and notices each way of doing it wrong."""

import json
from dataclasses import replace

import numpy as np
import pytest
from aiokafka.record.memory_records import MemoryRecords

from tools.benchmarks import recount
from tools.benchmarks.backlog import GRACE_MS, PARTITIONS, REVENUE_CAP, WINDOW_MS, Backlog, Shape
from tools.benchmarks.peers.job import Job

SHAPE = Shape(experiments=2, batch_records=100)
BACKLOG = Backlog(6000, SHAPE, seed=1)


class Store(dict):
    set = dict.__setitem__


def run_job(batches=BACKLOG.batches, **changes):
    settings = {
        "experiments": SHAPE.experiment_names,
        "arms": SHAPE.arm_names,
        "window_ms": WINDOW_MS,
        "grace_ms": GRACE_MS,
        "revenue_cap": REVENUE_CAP,
    } | changes
    shards = [(Job(settings, partition), Store()) for partition in range(PARTITIONS)]
    decisions, totals = [], np.zeros((PARTITIONS, SHAPE.experiments, SHAPE.arms, 4))
    for arrival, group in ((1000, batches), (1_000_000, BACKLOG.ticks)):
        for stream, partition, records in group:
            job, store = shards[partition]
            for record in MemoryRecords(records).next_batch():
                event = json.loads(record.value)
                unit, ts = event["unit"], event["ts"]
                if stream == "exposures":
                    decisions.append(
                        job.expose(store, event["experiment"], unit, ts, len(decisions), arrival)
                    )
                else:
                    job.observe(store, unit, event["metric"], event["value"], event["id"], ts, arrival)
                if report := job.close(store):
                    totals[partition].flat = report["totals"]
    return decisions, totals.sum(axis=0)[..., :3]


def check(decisions, totals):
    recount.check(
        [BACKLOG], recount.parse_decisions([json.dumps(each).encode() for each in decisions]), totals
    )


def test_the_job_passes_whichever_topic_is_read_first():
    outcomes_first = sorted(BACKLOG.batches, key=lambda batch: batch.stream == "exposures")
    decisions, totals = run_job()
    check(decisions, totals)
    check(*run_job(outcomes_first))
    assert totals[..., 0].sum() == len(BACKLOG.units)


@pytest.mark.parametrize("change", [{"window_ms": 2 * WINDOW_MS}, {"revenue_cap": 2 * REVENUE_CAP}])
def test_wrong_attribution_fails(change):
    with pytest.raises(recount.WrongOutput, match="totals are"):
        check(*run_job(**change))


@pytest.mark.parametrize(
    ("field", "value", "problem"),
    [
        ("arm", "other", "decision changed"),
        ("propensity", 0.5, "decision changed"),
        ("reason", "new", "a reason"),
        ("unit", "stranger", "different units"),
        ("ts", 1, "ts"),
    ],
)
def test_one_wrong_decision_fails(field, value, problem):
    decisions, totals = run_job()
    decisions[-1][field] = value
    with pytest.raises(recount.WrongOutput, match=problem):
        check(decisions, totals)


def test_a_unit_in_the_wrong_segment_fails():
    backlog = Backlog(6000, replace(SHAPE, segments=32), seed=1)
    decisions, totals = run_job(backlog.batches)
    published = recount.parse_decisions([json.dumps(each).encode() for each in decisions])
    all_in_one = np.zeros((SHAPE.experiments * 32, *totals.shape[1:]))
    all_in_one[::32] = totals
    recount.check([backlog], published, totals)
    with pytest.raises(recount.WrongOutput, match="segment 0, arm 0"):
        recount.check([backlog], published, totals, all_in_one)


def test_a_missing_decision_fails():
    decisions, totals = run_job()
    with pytest.raises(recount.WrongOutput, match="decisions for"):
        check(decisions[1:], totals)


def test_misreported_propensities_fail():
    decisions, totals = run_job()
    with pytest.raises(recount.WrongOutput, match="do not fit"):
        check([each | {"propensity": 0.5} for each in decisions], totals)
