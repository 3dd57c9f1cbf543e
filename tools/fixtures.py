"""Writes the fixtures of the current stored formats: python -m tools.fixtures

Every later release must open and replay them, so those of a released version are never written again.
"""

import shutil
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import msgspec

from stream_app.audit.archive import ARCHIVE_VERSION
from stream_app.audit.export import export
from stream_app.engine.assign import snapshots
from stream_app.engine.keys import locate
from stream_app.engine.log.codec import pack
from stream_app.engine.log.framing import ENVELOPE_VERSION
from stream_app.engine.log.records import Change, Forget, Save
from stream_app.runtime.embedded.deployment import EmbeddedDeployment
from stream_app.runtime.embedded.pipeline import Pipeline
from stream_app.runtime.embedded.store import STORE_VERSION, Store
from stream_app.upkeep.cutting import cut
from tools.support.app import EXTERNAL, run_app
from tools.support.queries import segment_totals, status_totals
from tools.support.shop import folder_logs, run_shop
from tools.support.workers import armstream

FIXTURES = Path(__file__).parents[1] / "tests/fixtures"
CURRENT = FIXTURES / f"records{ENVELOPE_VERSION}-store{STORE_VERSION}-archive{ARCHIVE_VERSION}"


def generate(folder):
    # So that a past this small has snapshots, with some of the log after them.
    with patch.object(snapshots, "MIN_WORK_BETWEEN_SNAPSHOTS", 4_000):
        run_shop(folder / "data")
        _add_segments(folder / "data")
    (folder / "data" / "lock").unlink()
    with folder_logs(folder / "data") as logs:
        report = export(logs, folder / "archive")
    assert report.ok, report.difference
    _cut_and_back_up(folder)
    expected = {"digest": report.digest, "totals": list(status_totals(report.experiments).items())}
    expected["segments"] = list(segment_totals(report.experiments).items())
    (folder / "expected.json").write_bytes(msgspec.json.encode(expected) + b"\n")


def _add_segments(data):
    """So quickly that the shop's last windows stay open."""
    with closing(Store(data)) as store:
        pipeline = Pipeline(store)
        run_app(pipeline, max(pipeline.watermarks_ms), rounds=4, count=20)
        choices = {"platform=android": "control"}
        pipeline.execute(Change(max(pipeline.watermarks_ms), EXTERNAL, "shipped", "green", choices))


def _cut_and_back_up(folder):
    """The same past, with a unit forgotten, in a folder that starts from a savepoint."""
    shutil.copytree(folder / "data", folder / "cut")
    with EmbeddedDeployment(Store(folder / "cut")) as deployment:
        pipeline, (shard, key) = Pipeline(deployment.store), locate([b"u300"], 2)
        at_ms = max(pipeline.watermarks_ms)
        pipeline.execute(Forget(at_ms, {int(shard[0]): [int(key[0])]}))
        position = deployment.append(pack(Save(at_ms, 86_400_000)))
        pipeline.advance(at_ms + 1)
        cut(deployment, position)
    (folder / "cut" / "lock").unlink()
    assert not armstream("backup", "--data-dir", folder / "cut", "--out", folder / "backup").returncode


if __name__ == "__main__":
    shutil.rmtree(CURRENT, ignore_errors=True)
    generate(CURRENT)
    print(f"Wrote {CURRENT}")
