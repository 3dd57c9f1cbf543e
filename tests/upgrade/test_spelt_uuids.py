"""UUIDs that the first release drew as they were spelt keep their arms, and get their outcomes."""

import random
from collections import Counter
from uuid import UUID

from stream_app.audit.explain import explain
from stream_app.audit.folder import FolderLogs
from stream_app.engine.learn.status import status_of
from stream_app.runtime.clock import wall_ms
from tests.audit.archived import files_with
from tests.upgrade.test_from_format_1 import succeeds
from tests.upkeep.backups import DAY_MS, running
from tools.support.workers import Worker

EXPERIMENT = """
[experiments.%s]
arms = ["a", "b", "c"]
metrics = [{ name = "spend", kind = "sum", range = [0, 100] }]
window = "1h"
"""
NO_SKEW = 'skew = "0s"\n'  # or what was spent just before the upgrade might count for the later one too
IDS = [str(UUID(int=random.Random(seed).getrandbits(128))) for seed in range(200)]
AS_DRAWN = [unit.upper() for unit in IDS[:150]] + IDS[150:]


def arms_of(worker, experiment, units, reason):
    code, decisions = worker.request("/v1/assign", [{"experiment": experiment, "unit": u} for u in units])
    assert (code, [(each["unit"], each["reason"]) for each in decisions]) == (
        200,
        [(u, reason) for u in units],
    )
    return [each["arm"] for each in decisions]


def spend(worker, units, value, **fields):
    outcomes = [{"unit": unit, "metric": "spend", "value": value, "id": value, **fields} for unit in units]
    assert worker.request("/v1/outcomes", outcomes)[0] == 202


def test_units_in_capitals_with_open_windows_carry_on(old, tmp_path):
    config, folder = tmp_path / "experiments.toml", tmp_path / "data"
    target = "--data-dir", folder
    config.write_text(EXPERIMENT % "shop")
    with Worker(*target, "--config", config, "--shards", 4, **old) as worker:
        arms = arms_of(worker, "shop", AS_DRAWN, "new")
        spend(worker, AS_DRAWN, 1)
        worker.kill()

    config.write_text(EXPERIMENT % "shop" + EXPERIMENT % "later" + NO_SKEW)
    with Worker(*target, "--config", config) as worker:
        assert arms_of(worker, "shop", AS_DRAWN, "sticky") == arms
        later_arms = arms_of(worker, "later", AS_DRAWN, "new")
        assert arms_of(worker, "later", IDS, "sticky") == later_arms
        spend(worker, IDS, 1, experiment="shop")  # repeats, by their ids
        spend(worker, IDS, 2)
        spend(worker, [unit.upper() for unit in IDS], 4)
        spend(worker, [f"{{{unit}}}" for unit in IDS], 8, experiment="shop")

    with running(folder) as pipeline:
        pipeline.advance(wall_ms() + DAY_MS)
        for name, drawn, each in (("shop", arms, 15), ("later", later_arms, 6)):
            status = status_of(pipeline.table.experiments[name])
            assert {arm.arm: (arm.closed, arm.totals["spend"]) for arm in status.arms} == {
                arm: (units, units * each) for arm, units in Counter(drawn).items()
            }
        assert explain(FolderLogs(pipeline.store), "shop", IDS[0]).draw.arm == arms[0]

    succeeds("forget", IDS[0], *target)
    succeeds("export", "--out", tmp_path / "archive", *target)
    found = [bool(files_with(unit, tmp_path / "archive")) for unit in (IDS[0], AS_DRAWN[0], AS_DRAWN[1])]
    assert found == [False, False, True]
