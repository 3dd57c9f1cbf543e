"""A backup loses and doubles nothing, at whatever moment of a run with crashes and zombies it is taken."""

import copy
import dataclasses
import json
import random
from collections import Counter
from fractions import Fraction

import pytest

from stream_app.engine.log.cells import ENTERED, SUMS
from stream_app.engine.log.codec import pack
from stream_app.engine.log.framing import Kind, kind_of
from stream_app.engine.log.records import Epochs, Save
from stream_app.engine.policy_table import PolicyTable
from stream_app.errors import UnavailableError
from stream_app.upkeep.backing_up import write_shards
from stream_app.upkeep.backup_file import writing
from stream_app.upkeep.capturing import Capture
from tests.audit.test_faulty_runs import logs_of
from tests.upkeep.backups import DAY_MS, restore_folder, running
from tests.upkeep.test_savepoints import Marked
from tools.simulator import workers
from tools.simulator.cluster import compacted
from tools.simulator.oracle import expect, run_of
from tools.support.shop import events

STEPS_BETWEEN_MOMENTS = 60


class Photographed(Marked):
    """Keeps the cluster as it was between steps of its workers."""

    def __init__(self, seed):
        super().__init__(seed)
        self.clusters, self._steps = [], 0

    def _work(self):
        super()._work()
        self._steps += 1
        if self._steps % STEPS_BETWEEN_MOMENTS == 0:
            self.clusters.append(copy.deepcopy(dataclasses.replace(self.cluster, assign_stages={})))


def expected_of(cluster):
    """By the oracle, once every logged command is in the shards."""
    cluster = copy.deepcopy(cluster)
    cluster.healthy, cluster.decided_ms = True, {}  # a late decision's record may still be on its way
    next(step for step in workers.learn(cluster, random.Random(0)) if step == workers.IDLE)
    nothing = pack(Epochs(0, 0, []))  # in place of barriers, which the oracle does not know
    for log in cluster.shard_logs:
        log[:] = [nothing if kind_of(record) == Kind.BARRIER else record for record in log]
    return expect(cluster)


def by_arm(cells, runs):
    """Of these runs, without the epochs."""
    totals = Counter()
    for (run, _, *rest), number in cells.items():
        totals[run, *rest] += number * (run in runs)
    return {cell: number for cell, number in totals.items() if number}


def results_of(rows):
    entered, sums = Counter(), Counter()
    for run, row in rows.items():
        for arm, units in enumerate(row.units):
            entered[run, 0, arm] = units
            for metric, steps in zip(row.config.metrics, row.sums, strict=True):
                sums[run, 0, arm, metric.name] = steps[arm] / Fraction(metric.steps_per_unit)
    return by_arm(entered, rows), by_arm(sums, rows)


def check_segments(run, row, expected):
    for segment, numbers in enumerate(row.by_segment().tolist() if row.config.segments else ()):
        entered, sums, wanted = Counter(), Counter(), expected.by_segment[segment]
        for arm, cells in enumerate(numbers):
            entered[run, 0, arm] = cells[ENTERED]
            for metric, steps in zip(row.config.metrics, cells[SUMS], strict=True):
                sums[run, 0, arm, metric.name] = steps / Fraction(metric.steps_per_unit)
        assert by_arm(entered, [run]) == by_arm(wanted.entered, [run])
        assert by_arm(sums, [run]) == by_arm(wanted.sums, [run])


def cut_if_possible(logs):
    for position in reversed(logs.indices("tally", Save)):
        try:
            return logs.cut(position)
        except UnavailableError:
            continue
    return logs


def exposure_of(decision, is_external):
    fields = ["experiment", "unit", *(["arm", "propensity"] if is_external else [])]
    return {name: decision[name] for name in fields}


def check_moment(earlier, cluster, is_cut, parts, folder):
    """Rows and snapshots are read `earlier` than the logs."""
    logs, path = logs_of(cluster, compact=True), folder.with_suffix(".backup")
    logs = cut_if_possible(logs) if is_cut else logs
    with writing(path) as writer:
        capture = Capture(PolicyTable(compacted(earlier.policies)), logs)
        shards = logs.extent.shards * (1 if logs.savepoint else parts)
        contents = write_shards(writer, capture, lambda n: compacted(earlier.snapshots[n]), shards)
        writer.finish(contents)
    expected = expected_of(cluster)
    with running(restore_folder(path, folder)) as pipeline:
        for days in (1, 2):
            pipeline.advance(cluster.now_ms + days * DAY_MS)
        table = pipeline.table
        rows = {run_of(row.config): row for row in table.experiments.values()}
        assert results_of(rows) == (by_arm(expected.entered, rows), by_arm(expected.sums, rows))
        for run, row in rows.items():
            assert (row.late, row.crossed) == (expected.late[run], expected.in_two_arms[run])
            check_segments(run, row, expected)
        assert table.checkpoint.unmatched == expected.unmatched
        live = {
            run: row.config
            for run, row in rows.items()
            if row.state == "running" and not (row.disabled or row.config.overrides)
        }
        drawn = [
            d
            for d in expected.decisions.values()
            if d["reason"] == "new" and run_of(expected.designs[d["experiment"], d["epoch"]]) in live
        ]
        external = {config.name for config in live.values() if config.is_external}
        again = events(*(exposure_of(each, each["experiment"] in external) for each in drawn))
        lines = pipeline.assign(again, cluster.now_ms + 2 * DAY_MS) if drawn else []
        for first, second in zip(drawn, map(json.loads, lines), strict=True):
            kept = ("experiment", "unit", "arm", "propensity", "epoch")
            assert [second[key] for key in (*kept, "reason")] == [*map(first.get, kept), "sticky"]
    return Counter(
        tallies=len(contents.tallies),
        unconfirmed=contents.unconfirmed_decisions,
        split=shards > logs.extent.shards,
        cut=bool(logs.savepoint),
        snapshots=any(earlier.snapshots),
        sticky=len(drawn),
    )


def check_seed(seed, folder):
    simulation, seen = Photographed(seed), Counter()
    simulation.run(steps=1_000)
    clusters, rng = simulation.clusters, random.Random(seed)
    for number, cluster in enumerate(clusters):
        earlier = clusters[max(0, number - rng.choice([0, 0, 1, 4]))]
        seen += check_moment(
            earlier, cluster, rng.random() < 0.4, rng.choice([1, 1, 3]), folder / f"{seed}-{number}"
        )
    return seen


@pytest.mark.parametrize("seeds", [range(3), range(3, 6)])
def test_a_restored_deployment_ends_with_the_results_that_the_oracle_expects(seeds, tmp_path):
    seen = sum((check_seed(seed, tmp_path) for seed in seeds), Counter())
    assert seen.keys() == {"tallies", "unconfirmed", "cut", "split", "snapshots", "sticky"}
