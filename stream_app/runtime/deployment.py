"""A deployment seen from outside its workers: what the command line reads and commands."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Self

from stream_app.engine.learn import commands
from stream_app.engine.log.records import Command
from stream_app.engine.log.rows import PolicyTable

COMMAND_TIMEOUT_S = 15.0
POLL_S = 0.1


class Deployment(ABC):
    @abstractmethod
    def table(self) -> PolicyTable:
        """The policy table as it is now."""

    @abstractmethod
    def append(self, command: Command) -> int:
        """Put a command in the tally log, and return its position."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def execute(self, command: Command) -> bool:
        """Log a command, or raise why not. False means that it waits in the log for a worker."""
        commands.check(command, self.table().experiments)
        position = self.append(command)
        for table in self._tables_while_waiting():
            if table.checkpoint.position >= position:
                # Another command may have come in between.
                commands.check(command, table.experiments)
                return True
        return False

    def _tables_while_waiting(self) -> Iterator[PolicyTable]:
        deadline = time.monotonic() + COMMAND_TIMEOUT_S
        while time.monotonic() < deadline:
            yield self.table()
            time.sleep(POLL_S)
