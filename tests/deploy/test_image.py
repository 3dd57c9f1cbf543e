"""What can be checked of the image without building it."""

import os
import re
import subprocess
import sys
import tomllib

from tools.kafka.local import REPO


def test_the_build_gets_what_the_package_is_made_of_and_nothing_else():
    copied = " ".join(
        re.findall(r"^COPY (?!--from)(.*) \S+$", (REPO / "deploy/Dockerfile").read_text(), re.M)
    )
    let_in = re.findall(r"^!(.*)", (REPO / ".dockerignore").read_text(), re.M)
    package = tomllib.loads((REPO / "pyproject.toml").read_text())
    needed = {
        package["project"]["readme"],
        *package["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"],
    }
    assert set(copied.split()) == set(let_in) >= needed
    assert all((REPO / name).exists() for name in let_in)


def test_the_engine_loads_with_nowhere_to_cache():
    # Permissions do not bind root, so numba is told to try only a folder that is not given.
    env = os.environ | {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator", "NUMBA_CACHE_DIR": ""}
    code = "from stream_app.engine.texts import copy_bytes; assert copy_bytes.stats.cache_path is None"
    subprocess.run([sys.executable, "-c", code], cwd=REPO, env=env, check=True)
