"""Programs that some tests need beside Python."""

import os
import shutil

import pytest


def give_up(reason):
    """Skip on a developer's machine. CI installs everything, so there it is a failure."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def require(program, how_to_get_it):
    return shutil.which(program) or give_up(f"{program} is not on PATH; {how_to_get_it}")
