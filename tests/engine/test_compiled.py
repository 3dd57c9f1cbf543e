import os
import shutil
import subprocess
import sys
from pathlib import Path

import stream_app

LOOP = """
from stream_app.engine.compiled import compiled
from stream_app.engine.constant import VALUE

@compiled
def loop():
    return VALUE

print(loop(), len(loop.stats.cache_hits))
"""


def test_a_cached_loop_is_compiled_again_when_another_file_changes_as_in_an_upgrade(tmp_path):
    engine = tmp_path / "stream_app/engine"
    engine.mkdir(parents=True)
    (engine.parent / "__init__.py").touch()
    shutil.copy(Path(stream_app.__file__).parent / "engine/compiled.py", engine)
    (engine / "loop.py").write_text(LOOP)

    def run(value):
        (engine / "constant.py").write_text(f"VALUE = {value}")
        command = sys.executable, "-B", "-m", "stream_app.engine.loop"
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).split()

    assert [run(1), run(1), run(2)] == [["1", "0"], ["1", "1"], ["2", "0"]]
