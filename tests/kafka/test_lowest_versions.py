import subprocess
import sys
import tomllib
import venv

import pytest

from tools.kafka import compatibility
from tools.kafka.local import REPO, LocalKafka
from tools.support import workers


def lowest_allowed():
    needs = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]["dependencies"]
    pins = [each.replace(">=", "==") for each in needs]
    assert all("==" in pin for pin in pins), "each dependency needs a lowest version"
    return pins


@pytest.mark.long
@pytest.mark.skipif(sys.version_info >= (3, 13), reason="the oldest SciPy has no wheel for this Python")
def test_the_lowest_allowed_dependencies_work_on_a_broker_with_kafkas_defaults(kafka, tmp_path, monkeypatch):
    """Takes the `kafka` fixture only to skip without Java."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    programs = tmp_path / "venv/bin"
    venv.create(programs.parent)
    pip = [sys.executable, "-m", "pip", "--python", programs / "python"]
    installed = subprocess.run(
        [*pip, "install", "--no-compile", REPO, *lowest_allowed()], capture_output=True, text=True
    )
    assert installed.returncode == 0, installed.stdout + installed.stderr
    monkeypatch.setattr(workers, "ARMSTREAM", [str(programs / "armstream")])
    with LocalKafka(tuned=False) as broker:
        compatibility.check(broker.address, tmp_path)
