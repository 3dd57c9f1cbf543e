"""Start, watch and stop the programs that benchmarks measure."""

import contextlib
import json
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from tools.benchmarks.backlog import REVENUE_CAP, Shape
from tools.benchmarks.meter import Meter
from tools.kafka.local import REPO, free_ports

POLL_INTERVAL_S = 0.1


class Program:
    """A child process that runs from creation to the end of its `with` block, logging to a file."""

    def __init__(self, command: list[str], log_file: Path) -> None:
        self.log_file = log_file
        with log_file.open("ab") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, cwd=REPO)
        self.meter = Meter(self._process.pid)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        self.kill()

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def wait_for(self, what: str, condition: Callable[[], bool], timeout_s: float = 600) -> None:
        """Poll `condition`, sampling memory, and fail with the log if the program ends or time runs out."""
        deadline = time.monotonic() + timeout_s
        while not condition():
            status = self._process.poll()
            if status is not None or time.monotonic() > deadline:
                cause = f"{timeout_s} s passed" if status is None else f"the program exited with {status}"
                log = self.log_file.read_text(errors="replace")[-3000:]
                raise RuntimeError(f"While waiting for {what}, {cause}. Its log ends:\n{log}")
            self.meter.sample_memory()
            time.sleep(POLL_INTERVAL_S)


class Worker(Program):
    """`armstream worker` on a free port, running the experiments of `shape`.

    `options` choose the runtime, such as ["--broker", address] or ["--data-dir", folder].
    """

    def __init__(self, directory: Path, shape: Shape, options: list[str], sources: str = "") -> None:
        (port,) = free_ports(1)
        self.url = f"http://127.0.0.1:{port}"
        config = directory / "experiments.toml"
        config.write_text(experiments_toml(shape) + sources)
        command = [sys.executable, "-m", "stream_app", "worker", "--config", str(config), "--port", str(port)]
        super().__init__([*command, *options], directory / f"worker-{port}.log")

    def is_ready(self) -> bool:
        try:
            urllib.request.urlopen(f"{self.url}/readyz", timeout=30).close()
        except OSError:
            return False
        return True

    def status(self, experiment: str) -> Any:
        with urllib.request.urlopen(f"{self.url}/v1/experiments/{experiment}", timeout=30) as response:
            return json.load(response)


def experiments_toml(shape: Shape) -> str:
    """The experiments that a backlog of this shape feeds."""
    settings = "".join(f"{key} = {_as_toml(value)}\n" for key, value in shape.settings.items())
    return "\n".join(
        f"[experiments.{name}]\n"
        f"arms = {json.dumps(shape.arm_names)}\n"
        f'metrics = [{{name = "purchase"}}, {{name = "revenue", kind = "sum", range = [0, {REVENUE_CAP}]}}]\n'
        f'window = "{shape.window_ms}ms"\n'
        f'grace = "{shape.grace_ms}ms"\n{settings}'
        for name in shape.experiment_names
    )


def _as_toml(value: Any) -> str:
    return json.dumps(value, separators=(", ", " = "))
