"""`forget` finds a UUID however it was spelt, and a unit whose arm another system chose."""

import json
from contextlib import closing
from uuid import UUID

import pytest

from stream_app.audit.archive_replay import replay_archive
from stream_app.audit.explain import explain
from stream_app.audit.export import export
from stream_app.audit.folder import FolderLogs
from stream_app.cli import forget as command
from stream_app.engine.learn.status import status_of
from stream_app.engine.log.records import Apply, Change, Delete, Forget, Restart, Upgrade, read_tally_record
from stream_app.model.config import RULES
from stream_app.runtime.clock import wall_ms
from stream_app.runtime.embedded.pipeline import Pipeline
from stream_app.runtime.embedded.store import Store
from tests.audit.archived import files_with, rows_of
from tests.upkeep.backups import running
from tools.support.lone_shard import under_first_rules
from tools.support.rig import T0, design, total
from tools.support.shop import events

ANN, BOB = "6f9619ff-8b86-d011-b42d-00c04fc964ff", "a8098c1a-f86e-11da-bd1a-00112444be1e"
SPELLINGS = [ANN, ANN.upper(), f"{{{ANN.upper()}}}", f"urn:uuid:{ANN}"]


def deploy(folder, is_upgraded):
    """Only "shop" may be of the first rules."""
    with closing(Store(folder, create=True, shards=4)) as store:
        pipeline = Pipeline(store)
        pipeline.execute(Apply(T0, [under_first_rules(design()) if is_upgraded else design()]))
        pipeline.execute(Upgrade(T0, RULES))
        pipeline.execute(Apply(T0, [design("later"), design("shadow", policy="external")]))


def send(pipeline, unit, arm="green", at=0):
    exposures = [{"experiment": name, "unit": unit} for name in ("shop", "later")]
    exposures.append({"experiment": "shadow", "unit": unit, "arm": arm, "propensity": 0.3})
    decisions = pipeline.assign(events(*exposures), T0 + at)
    order = {"unit": unit, "metric": "revenue", "value": 9, "id": f"order-{unit.lower().strip('{}')[-4:]}"}
    pipeline.record(events(order, order | {"metric": "purchase", "experiment": "shadow"}), T0 + at + 10)
    return [json.loads(line)["reason"] for line in decisions]


def leaks(archive):
    return [
        name for text in (ANN[-12:], ANN[-12:].upper(), "order-64ff") for name in files_with(text, archive)
    ]


@pytest.mark.parametrize("is_upgraded", [False, True])
@pytest.mark.parametrize("named", [ANN, ANN.upper(), ANN.title()])
def test_no_spelling_is_left_whichever_is_named(run, tmp_path, is_upgraded, named):
    folder, archive = tmp_path / "data", tmp_path / "archive"
    deploy(folder, is_upgraded)
    with running(folder) as pipeline:
        for unit in (*SPELLINGS, BOB.upper()):
            send(pipeline, unit)
        assert export(FolderLogs(pipeline.store), tmp_path / "before").ok
    assert leaks(tmp_path / "before")
    assert run("forget", named, "--data-dir", folder).out.startswith("Forgot 1 unit:")
    assert "forget 1 unit" in run("experiment", "history", "--data-dir", folder).out
    with running(folder) as pipeline:
        pipeline.advance(wall_ms() + 1)
        logs = FolderLogs(pipeline.store)
        report = export(logs, archive)
        assert (report.difference, leaks(archive), replay_archive(archive)) == (None, [], report)
        for name in ("shop", "later", "shadow"):
            for story in (explain(logs, name, unit) for unit in SPELLINGS):
                assert (story.decisions, story.draw, story.outcomes) == ([], None, [])
            assert explain(logs, name, BOB).rewards[1].value == 9
        # Under the first rules each spelling was a unit.
        assert {each.experiment: total(each, "revenue") for each in report.experiments} == {
            "shop": 45 if is_upgraded else 18,
            "later": 18,
            "shadow": 18,
        }


@pytest.mark.parametrize(
    "commands", [[Restart(T0, "shop")], [Change(T0, "shop", "stopped"), Delete(T0, "shop")]]
)
def test_no_spelling_is_left_in_a_run_that_was_set_aside(run, tmp_path, commands):
    folder, archive = tmp_path / "data", tmp_path / "archive"
    deploy(folder, is_upgraded=True)
    with running(folder) as pipeline:
        for unit in (*SPELLINGS, BOB.upper()):
            send(pipeline, unit)
        for each in commands:
            pipeline.execute(each)
    assert run("forget", ANN, "--data-dir", folder).code == 0
    with running(folder) as pipeline:
        pipeline.advance(wall_ms() + 1)
        logs = FolderLogs(pipeline.store)
        assert (export(logs, archive).difference, leaks(archive)) == (None, [])
        assert not any(explain(logs, "shop", unit, run=1).decisions for unit in SPELLINGS)
        assert explain(logs, "shop", BOB, run=1).draw


def test_an_external_unit_keeps_its_arm_propensity_and_second_arm_in_the_totals(run, tmp_path):
    folder = tmp_path / "data"
    deploy(folder, is_upgraded=False)
    with running(folder) as pipeline:
        send(pipeline, ANN.upper())
        send(pipeline, ANN, "control", at=20)
    assert run("forget", ANN, "--data-dir", folder).code == 0
    with running(folder) as pipeline:
        later_ms = wall_ms() + 1
        pipeline.advance(later_ms)
        assert export(FolderLogs(pipeline.store), tmp_path / "archive").ok
        assert send(pipeline, ANN, "control", at=later_ms - T0) == ["new"] * 3
        pipeline.advance(later_ms + 10**6)
        status = status_of(pipeline.table.experiments["shadow"])
        assert explain(FolderLogs(pipeline.store), "shadow", ANN).draw.other_arms == []
    assert [(arm.closed, arm.totals["purchase"]) for arm in status.arms] == [(1, 1), (1, 1)]
    assert (status.units_in_two_arms, leaks(tmp_path / "archive")) == (1, [])
    (unit,) = (row for row in rows_of(tmp_path / "archive", "units") if row["experiment"] == "shadow")
    assert (unit["unit"], unit["arm"], unit["propensity"]) == (None, "green", 0.3)


def test_the_spellings_of_many_uuids_go_in_records_that_a_broker_takes(run, tmp_path, monkeypatch):
    monkeypatch.setattr(command, "MAX_UNITS", 50)
    deploy(tmp_path, is_upgraded=True)
    units = [str(UUID(int=UUID(ANN).int + number)) for number in range(50)]
    assert run("forget", *units, "--data-dir", tmp_path).out.startswith("Forgot 50 units")
    with closing(Store(tmp_path)) as store:
        records = [read_tally_record(each.data, each.position) for each in FolderLogs(store).read("tally")]
    commands = [record for record in records if isinstance(record, Forget)]
    assert max(sum(map(len, each.keys.values())) for each in commands) <= 50
    assert sum(each.units for each in commands) == 50
