import os
import subprocess
import sys

import pytest

from tests.support.programs import give_up
from tools.kafka.local import REPO
from tools.support.workers import armstream

RELEASE = "c6eb725"


@pytest.fixture(scope="session")
def old(tmp_path_factory):
    """The options with which a command runs the old release."""
    folder = tmp_path_factory.mktemp("release")
    if subprocess.run(["git", "-C", REPO, "archive", RELEASE, "-o", folder / "release.tar"]).returncode:
        give_up(f"this clone lacks commit {RELEASE}; run git fetch --unshallow")
    subprocess.run(["tar", "-xf", "release.tar", "--one-top-level"], cwd=folder, check=True)
    install = ["install", "--quiet", "--no-deps", "--target", folder / "site", folder / "release"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    options = {"cwd": folder / "site", "env": os.environ | {"PYTHONPATH": str(folder / "site")}}
    assert "sources" not in armstream("--help", **options).stdout
    return options
