"""Whatever crashes and zombies leave in the logs, at whatever moment, is no difference."""

import json
from collections import Counter

import pytest

from stream_app.audit.explain import explain
from stream_app.audit.export import export
from stream_app.audit.logs import Entry
from stream_app.audit.replay import replay
from stream_app.engine.log.rows import FreshRow
from tests.audit.forgery import Copy
from tools.simulator.cluster import compacted
from tools.simulator.simulation import Simulation
from tools.simulator.spellings import folded
from tools.support.queries import status_totals, table_totals


def logs_of(cluster, compact):
    shards = range(len(cluster.shard_logs))
    rows = compacted(cluster.policies).items() if compact else cluster.policies
    entries = {("tally", 0): [Entry(0, data) for data in cluster.tally_log]}
    entries["policies", 0] = [Entry(0, data, key) for key, data in rows]
    for shard in shards:
        entries["shard", shard] = [Entry(0, data) for data in cluster.shard_logs[shard]]
        entries["decisions", shard] = []
    for line in cluster.decisions:
        shard, position, _ = map(int, json.loads(line)["id"].split("-"))
        entries["decisions", shard].append(Entry(position, line + b"\n"))
    return Copy(entries, [cluster.committed.get(shard, 0) for shard in shards], atomic=False)


class Watched(Simulation):
    """Keeps the logs as they were at some of the moments when time passed."""

    def __init__(self, seed):
        super().__init__(seed)
        self.moments, self._passes = [], 0

    def _pass_time(self):
        super()._pass_time()
        self._passes += 1
        if self._passes % 25 == 0:
            self.moments.append(logs_of(self.cluster, compact=self._passes % 2))


def audit_seed(seed):
    simulation, seen = Watched(seed), Counter()
    settled = logs_of(simulation.run(steps=1_000), compact=seed % 2)
    for logs in [*simulation.moments, settled]:
        report = replay(logs)
        assert report.ok, f"seed {seed}: {report.difference}"
        for kind, compared in report.counts.outputs().items():
            seen += Counter({(kind, "repeats"): compared.repeats, (kind, "awaited"): compared.unpublished})
    assert not any(each.unpublished for each in report.counts.outputs().values()), seed
    return seen


def test_no_history_point_a_faulty_run_raises_a_false_alarm():
    seen = sum(map(audit_seed, range(6)), Counter())
    assert len(seen) == 8, f"each kind of output should be both repeated and awaited: {seen}"


@pytest.mark.parametrize(
    ("forge", "complaint"),
    [
        (lambda row, figures: figures.units.append(1), "has units"),
        (lambda row, figures: figures.so_far[0].__setitem__(0, 10**6), "has so_far[0][0] 1000000"),
        (lambda row, figures: row.figures.update(other=figures), "which is no experiment"),
    ],
)
def test_forged_fresh_figures_are_caught(forge, complaint):
    logs = logs_of(Simulation(0).run(steps=600), compact=True)
    logs.alter("policies", FreshRow, 0, lambda row: forge(row, next(iter(row.figures.values()))))
    assert complaint in replay(logs).difference


@pytest.mark.parametrize(("seed", "name"), [(0, "steady"), (1, "steady"), (2, "shadow")])
def test_the_tables_and_the_units_stories_add_up_to_the_status(seed, name, tmp_path):
    cluster = Simulation(seed).run(steps=600)
    logs = logs_of(cluster, compact=True)
    statuses = export(logs, tmp_path / "archive").experiments
    wanted = status_totals(statuses)
    assert table_totals(tmp_path / "archive", wanted).items() >= wanted.items()  # and earlier runs

    drawn = {folded(d["unit"]) for d in map(json.loads, cluster.decisions) if d["experiment"] == name}
    stories = [explain(logs, name, unit) for unit in drawn]
    (status,) = (each for each in statuses if each.experiment == name)
    assert sum(bool(story.draw and story.draw.other_arms) for story in stories) == status.units_in_two_arms
    assert sum(o.fate == "late" for story in stories for o in story.outcomes) == status.late_outcomes
    for arm in status.arms:
        rewards = [reward for s in stories if s.draw and s.draw.arm == arm.arm for reward in s.rewards]
        totals = {metric: sum(r.value for r in rewards if r.metric == metric) for metric in arm.totals}
        assert totals == pytest.approx(arm.totals)
