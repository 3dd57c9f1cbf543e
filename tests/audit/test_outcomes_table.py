"""outcomes.parquet against `explain`, in runs with crashes, erasures and savepoints."""

import json
from collections import Counter
from functools import cache

import pytest
from msgspec.structs import asdict

from stream_app.audit import tables
from stream_app.audit.archive_replay import replay_archive
from stream_app.audit.explain import explain
from stream_app.audit.export import export
from stream_app.audit.folder import FolderLogs
from stream_app.engine.keys import locate
from stream_app.engine.log.codec import pack
from stream_app.engine.log.records import Forget, Save
from stream_app.engine.policy_table import PolicyTable
from tests.audit.archived import rows_of
from tests.audit.test_faulty_runs import logs_of
from tools.simulator.simulation import Simulation
from tools.simulator.spellings import uuid_in
from tools.support.rig import REVENUE, Rig, design


class Upkept(Simulation):
    _passes = 0

    def _pass_time(self):
        super()._pass_time()
        cluster = self.cluster
        self._passes += 1
        if self._passes % 15 == 0 and cluster.decisions and not cluster.healthy:
            unit = json.loads(cluster.decisions[-1])["unit"].encode()
            (shard,), (key,) = locate([unit], len(cluster.shard_logs))
            cluster.tally_log.append(pack(Forget(cluster.now_ms, {int(shard): [int(key)]})))
            cluster.tally_log.append(pack(Save(cluster.now_ms, 1)))


@cache
def history(seed):
    return logs_of(Upkept(seed).run(steps=600), compact=True)


def told(outcome):
    return tuple(outcome[name] for name in ("metric", "value", "id", "ts", "arrival", "fate"))


def stories_of(logs, experiment, unit):
    latest = explain(logs, experiment, unit)
    return [*(explain(logs, experiment, unit, run=run) for run in latest.runs[:-1]), latest]


def assert_agrees_with_explain(logs, archive, experiments, units):
    """Returns the fates that it saw."""
    rows, seen = rows_of(archive, "outcomes"), Counter()
    for unit in units:
        own, met, alone = [row for row in rows if row["unit"] == unit], set(), {}
        for story in (story for name in experiments for story in stories_of(logs, name, unit)):
            experiment = f"{story.experiment}/{story.run}" if story.is_set_aside else story.experiment
            logged = {o.place: told(asdict(o)) for o in story.outcomes if o.place}
            mine = {place: each for place, each in logged.items() if each[-1] != "other_experiment"}
            paired = {place: each for place, each in mine.items() if story.window_of(each[0])}
            found = [row for row in own if row["experiment"] == experiment]
            assert list(map(told, found)) == list(paired.values())
            assert all(row["arm"] == story.draw.arm for row in found)
            met |= paired.keys()
            for place, each in mine.items():
                order = ["other_metric", "unmatched", "waiting", "redelivered"]
                if place not in paired:
                    alone[place] = max(each, alone.get(place, each), key=lambda one: order.index(one[-1]))
        found = [told(row) for row in own if row["experiment"] is None]
        in_order = sorted(alone.keys() - met, key=lambda place: list(map(int, place.split("-"))))
        assert found == [alone[place] for place in in_order]
        seen.update(row["fate"] for row in own)
    return seen


@pytest.mark.parametrize(("seed", "is_cut"), [(3, False), (1, False), (2, True)])
def test_each_row_has_the_fate_that_explain_gives(seed, is_cut, tmp_path, monkeypatch):
    logs = history(seed)
    logs = logs.cut(logs.indices("tally", Save)[1]) if is_cut else logs
    with monkeypatch.context() as patch:
        patch.setattr(tables, "BATCH_ROWS", 11)
        report = export(logs, tmp_path)
    assert (report.difference, replay_archive(tmp_path)) == (None, report)
    rows = rows_of(tmp_path, "outcomes")
    assert any(row["unit"] is None for row in rows)
    # Under the first rules a UUID's story may be that of another spelling than its rows have.
    units = sorted({row["unit"] for row in rows if row["unit"] and not uuid_in(row["unit"])})[:25]
    names = sorted(
        PolicyTable({each.label: each.data for each in logs.read("policies")}).stored_experiments()
    )
    assert len(assert_agrees_with_explain(logs, tmp_path, names, units)) >= 4


def test_every_fate_and_the_rewards_that_follow(tmp_path):
    brief = design("brief", metrics=[{"name": "purchase", "window": "2s"}, REVENUE])
    rig = Rig(design(), brief, shards=1)
    rig.record("ann", "revenue", 0, value=1)
    rig.record("nobody", "revenue", 0)
    rig.advance(4_000)
    for experiment in ("shop", "brief"):
        rig.expose("ann", 5_000, experiment=experiment)
    now = rig.expose("bob", 5_000)["ts"]
    for fields in [{"id": "a"}, {"id": "a"}, {"ts": now - 60_000}, {"ts": now + 60_000}, {}]:
        rig.record("ann", "revenue", 5_100, value=8, **fields)
    rig.record("ann", "click", 5_100)
    rig.advance(9_000)
    rig.record("ann", "purchase", 9_000)
    rig.name = "brief"
    rig.change("stopped", at=9_000)
    rig.advance(20_000)
    rig.expose("cy", 20_000, experiment="shop")
    rig.record_all([{"unit": unit, "metric": "purchase"} for unit in ("bob", "cy", "nobody")], 20_000)
    logs = FolderLogs(rig.store)
    assert export(logs, tmp_path).ok
    seen = assert_agrees_with_explain(logs, tmp_path, ["shop", "brief"], ["ann", "bob", "cy", "nobody"])
    assert len(seen) == 10
    rows = rows_of(tmp_path, "outcomes")
    counted = [
        r["value"] for r in rows if (r["unit"], r["metric"], r["fate"]) == ("ann", "revenue", "counted")
    ]
    (reward,) = (row for row in rows_of(tmp_path, "rewards") if row["metric"] == "revenue")
    assert sum(counted) == reward["value"] == 16


def test_outcomes_before_any_unit_was_drawn_are_there(tmp_path):
    rig = Rig()
    rig.record("nobody", "purchase")
    assert export(FolderLogs(rig.store), tmp_path).ok
    assert [(row["experiment"], row["unit"], row["fate"]) for row in rows_of(tmp_path, "outcomes")] == [
        (None, "nobody", "waiting")
    ]
