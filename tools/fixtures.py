"""Writes the fixtures of the current stored formats: python -m tools.fixtures

Every later release must open and replay them, so those of a released version are never written again.
"""

import shutil
from pathlib import Path
from unittest.mock import patch

import msgspec

from stream_app.audit.archive import ARCHIVE_VERSION
from stream_app.audit.export import export
from stream_app.engine.assign import snapshots
from stream_app.engine.log.framing import ENVELOPE_VERSION
from stream_app.runtime.embedded.store import STORE_VERSION
from tools.support.queries import status_totals
from tools.support.shop import folder_logs, run_shop

FIXTURES = Path(__file__).parents[1] / "tests/fixtures"
CURRENT = FIXTURES / f"records{ENVELOPE_VERSION}-store{STORE_VERSION}-archive{ARCHIVE_VERSION}"


def generate(folder):
    # So that a past this small has snapshots, with some of the log after them.
    with patch.object(snapshots, "MIN_WORK_BETWEEN_SNAPSHOTS", 4_000):
        run_shop(folder / "data")
    (folder / "data" / "lock").unlink()
    with folder_logs(folder / "data") as logs:
        report = export(logs, folder / "archive")
    assert report.ok, report.difference
    expected = {"digest": report.digest, "totals": list(status_totals(report.experiments).items())}
    (folder / "expected.json").write_bytes(msgspec.json.encode(expected) + b"\n")


if __name__ == "__main__":
    shutil.rmtree(CURRENT, ignore_errors=True)
    generate(CURRENT)
    print(f"Wrote {CURRENT}")
