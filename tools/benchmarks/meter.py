"""CPU time and memory of a process and all of its descendants, read from outside."""

import contextlib
import re
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

QUIET_SHARE_OF_A_CORE = 0.1


class Meter:
    def __init__(self, pid: int) -> None:
        self._root = psutil.Process(pid)
        self.peak_memory_bytes = 0

    def cpu_seconds(self) -> float:
        """User and system time of every thread so far, that of children which have ended included."""
        total = 0.0
        for process in self._tree():
            with contextlib.suppress(psutil.NoSuchProcess):
                used = process.cpu_times()
                total += used.user + used.system + used.children_user + used.children_system
        return total

    def compiler_seconds(self) -> float:
        """The part of that which a JVM's compiler threads took."""
        total = 0.0
        for thread in self._root.threads():
            with contextlib.suppress(OSError):
                name = Path(f"/proc/{self._root.pid}/task/{thread.id}/comm").read_text()
                if re.match("C[12] Compiler", name):
                    total += thread.user_time + thread.system_time
        return total

    def written_bytes(self) -> int:
        """To files and sockets, by the first process."""
        return int(self._root.io_counters().write_chars)

    def sample_memory(self) -> int:
        """Resident bytes now. `peak_memory_bytes` is the highest sample."""
        total = 0
        for process in self._tree():
            with contextlib.suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
        self.peak_memory_bytes = max(self.peak_memory_bytes, total)
        return total

    def wait_until_quiet(self, at_least_s: float, at_most_s: float = 60) -> None:
        """Wait `at_least_s`, and on until a whole second is nearly idle."""
        deadline = time.monotonic() + at_most_s
        time.sleep(max(0, at_least_s - 1))
        while time.monotonic() < deadline:
            before = self.cpu_seconds()
            time.sleep(1)
            self.sample_memory()
            if self.cpu_seconds() - before < QUIET_SHARE_OF_A_CORE:
                return
        raise TimeoutError(f"process {self._root.pid} was still busy after {at_most_s} s")

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """Hold the processes still, so that a backlog can build up in front of them."""
        with contextlib.ExitStack() as thaw:
            for process in self._tree():
                process.suspend()
                thaw.callback(process.resume)
            yield

    def _tree(self) -> list[psutil.Process]:
        return [self._root, *self._root.children(recursive=True)]
