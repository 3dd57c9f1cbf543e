"""External units, outcomes for one experiment and UUIDs, through backups and savepoints."""

import json
import random
from contextlib import closing
from uuid import UUID

import pytest

from stream_app.audit.archive_replay import replay_archive
from stream_app.audit.explain import explain
from stream_app.audit.export import export
from stream_app.audit.folder import FolderLogs
from stream_app.engine.learn.status import status_of
from stream_app.engine.log.codec import pack
from stream_app.engine.log.records import Apply, Save, Upgrade
from stream_app.model.config import RULES
from stream_app.runtime.embedded.deployment import EmbeddedDeployment
from stream_app.runtime.embedded.pipeline import Pipeline
from stream_app.runtime.embedded.store import Store
from stream_app.upkeep.cutting import cut
from tests.audit.archived import rows_of
from tests.upkeep.backups import back_up_folder, restore_folder, running
from tools.support.lone_shard import under_first_rules
from tools.support.rig import T0, WINDOW, Rig, design, total
from tools.support.shop import events

ARMS = ["control", "green"]
IDS = [str(UUID(int=random.Random(seed).getrandbits(128))) for seed in range(120)]
CHANCES = [(100 + 6 * number) / 1_000 for number in range(len(IDS))]


def shown(numbers, spelling, other_arm=False, **fields):
    return events(
        *(
            {"experiment": "shadow", "unit": spelling(IDS[n]), "arm": ARMS[(n + other_arm) % 2]}
            | {"propensity": CHANCES[n], **fields}
            for n in numbers
        )
    )


def spent(numbers, value, **fields):
    return events(*({"unit": IDS[n], "metric": "revenue", "value": value, **fields} for n in numbers))


def first_half(folder):
    """It ends with open windows, and with units in two arms and late outcomes that no shard has reported."""
    with closing(Store(folder, create=True, shards=2)) as store:
        pipeline, everyone = Pipeline(store), range(len(IDS))
        pipeline.execute(Apply(T0, [under_first_rules(design("old"))]))
        pipeline.execute(Upgrade(T0, RULES))
        pipeline.execute(Apply(T0, [design("shadow", policy="external", skew="0s")]))
        pipeline.assign(shown(range(20), str.upper), T0 - 2 * WINDOW)
        pipeline.advance(T0 - 1)
        pipeline.assign(events(*({"experiment": "old", "unit": unit.upper()} for unit in IDS)), T0)
        pipeline.assign(shown(range(20, 120), str.upper), T0)
        pipeline.record(spent(everyone, 1, experiment="old") + spent(range(20, 120), 20, id="order"), T0 + 1)
        pipeline.record(spent(range(20, 120), 300, experiment="shadow", ts=T0 - 500), T0 + 1)
        pipeline.advance(T0 + 2)
        pipeline.assign(shown(range(0, 120, 3), str.lower, other_arm=True), T0 + 3)
        pipeline.record(spent(range(10), 7, experiment="shadow"), T0 + 3)


def second_half(pipeline):
    again = pipeline.assign(shown(range(0, 120, 2), str.title, other_arm=True, ts=T0 - 1_000), T0 + 4)
    assert [(d["reason"], d["arm"], d["propensity"]) for d in map(json.loads, again)] == [
        ("sticky", "control", chance) for chance in CHANCES[::2]
    ]
    pipeline.record(spent(range(20, 120), 20, id="order", experiment="shadow"), T0 + 5)
    pipeline.advance(T0 + 3 * WINDOW)
    old, shadow = (status_of(pipeline.table.experiments[name]) for name in ("old", "shadow"))
    assert (old.closed, total(old, "revenue")) == (120, 120 + 100 * 20)
    assert [(arm.closed, arm.totals["revenue"], arm.so_far["revenue"]) for arm in shadow.arms] == [
        (60, 50 * 320, 50 * 320),
        (60, 50 * 20, 50 * 20),
    ]
    assert (shadow.units_in_two_arms, shadow.late_outcomes) == (80, 10)


def check_audit(logs, archive):
    report = export(logs, archive)
    assert (report.difference, replay_archive(archive)) == (None, report)
    units = [row for row in rows_of(archive, "units") if row["experiment"] == "shadow"]
    assert sorted((row["propensity"], row["ts"]) for row in units) == [
        (CHANCES[n], T0 if n % 2 else T0 - 1_000) for n in range(20, 120)
    ]
    outcomes = rows_of(archive, "outcomes")
    assert {
        (row["experiment"], row["metric"], row["value"]) for row in outcomes if row["fate"] == "counted"
    } == {
        *(("old", "revenue", value) for value in (1, 20)),
        *(("shadow", "revenue", value) for value in (20, 300)),
    }
    story = explain(logs, "shadow", IDS[22].upper())
    assert (story.draw.arm, story.draw.propensity, story.draw.other_arms) == (
        "control",
        CHANCES[22],
        ["green"],
    )
    assert (story.window.start_ts, story.rewards[1].value) == (T0 - 1_000, 320)
    assert sorted((each.value, each.fate) for each in story.outcomes) == [
        (20, "counted"),
        (20, "repeated_id"),
        (300, "counted"),
    ]
    assert explain(logs, "old", IDS[22].upper()).rewards[1].value == 21


@pytest.mark.parametrize("shards", [2, 6])
def test_a_restored_deployment_carries_on_as_the_first_would_have(tmp_path, shards):
    first_half(tmp_path / "data")
    back_up_folder(tmp_path / "data", tmp_path / "backup", shards=shards)
    with running(restore_folder(tmp_path / "backup", tmp_path / "new")) as pipeline:
        second_half(pipeline)
        check_audit(FolderLogs(pipeline.store), tmp_path / "archive")


def test_a_savepoint_stands_in_for_the_first_exposures(tmp_path):
    first_half(tmp_path / "data")
    with EmbeddedDeployment(Store(tmp_path / "data")) as deployment:
        pipeline = Pipeline(deployment.store)
        position = deployment.append(pack(Save(T0 + 3, 1)))
        pipeline.catch_up()
        cut(deployment, position)
    with running(tmp_path / "data") as pipeline:
        second_half(pipeline)
        check_audit(FolderLogs(pipeline.store), tmp_path / "archive")


@pytest.mark.parametrize("is_dropped", [False, True])
def test_an_export_goes_by_the_window_as_it_was_moved(tmp_path, is_dropped):
    metrics = [{"name": "purchase"}, {"name": "return", "window": "1h"}]
    rig = Rig(design(policy="external", weights=[1, 1], metrics=metrics))
    for at in (5 * WINDOW, 0):
        rig.expose("u", at, arm="green")
    rig.advance(2 * WINDOW)
    rig.record("u", "purchase", 2 * WINDOW)
    if is_dropped:
        rig.change("stopped", at=2 * WINDOW)
    logs = FolderLogs(rig.store)
    assert export(logs, tmp_path).ok
    assert [row["fate"] for row in rows_of(tmp_path, "outcomes")] == ["late"]
    assert [each.fate for each in explain(logs, "shop", "u").outcomes] == ["late"]
