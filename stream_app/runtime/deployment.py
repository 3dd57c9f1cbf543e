"""A deployment seen from outside its workers: what the command line reads and commands."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Self

from stream_app.engine.learn import commands
from stream_app.engine.log.records import Command
from stream_app.engine.log.savepoints import Savepoint
from stream_app.engine.policy_table import PolicyTable
from stream_app.errors import ArmstreamError
from stream_app.views.piles import Pile

COMMAND_TIMEOUT_S = 15.0
POLL_S = 0.1

InputOffsets = dict[str, dict[int, int]]  # by topic id and partition


class Deployment(ABC):
    is_upgraded = True  # false while only an older release has written to it

    @property
    @abstractmethod
    def shards(self) -> int: ...

    @abstractmethod
    def table(self) -> PolicyTable:
        """The policy table as it is now."""

    @abstractmethod
    def append(self, record: bytes) -> int:
        """Put a record in the tally log, and return its position."""

    @abstractmethod
    def put_policy_row(self, key: str, data: bytes) -> None: ...

    @abstractmethod
    def snapshot_keys(self, shard: int) -> list[bytes]: ...

    @abstractmethod
    def live_snapshot(self, shard: int) -> dict[bytes, bytes]:
        """The parts that its workers wrote, without any savepoint's."""

    @abstractmethod
    def put_snapshot_parts(self, shard: int, parts: Mapping[bytes, bytes | None]) -> None:
        """In order. None removes one."""

    @abstractmethod
    def remove_before(self, savepoint: Savepoint) -> None:
        """Cut the logs, and all else that has units' ids. The `Save` and its barriers stay."""

    def input_offsets(self) -> InputOffsets:
        """All of an input's records before its offset are in the shards' logs."""
        return {}

    def read_until_ms(self, offsets: InputOffsets, watermark_ms: int) -> int:
        """The time that `input_offsets` stand for, which is at least the watermark."""
        return watermark_ms

    def await_inputs(self) -> dict[str, int]:
        """Give running workers a while to log all that has arrived. Returns what is left, by topic id."""
        return {}

    def piles(self) -> list[Pile]:
        """Of dead letters, which only Kafka has."""
        return []

    def topics_left_alone(self) -> list[str]:
        """Those with units' ids that no cut reaches."""
        return []

    def removable_ends(self) -> dict[str, list[int]]:
        """By topic id and partition: how far a cut that is marked now will go in other topics."""
        return {}

    def fit_segments(self, old_ms: int, new_ms: int) -> None:  # noqa: B027 - only a broker has any
        """To a change of retention, so that what is cut leaves the disk soon after."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit(self, command: Command, table: PolicyTable) -> int:
        # A typing mistake should not be what shuts the older release out.
        if not self.is_upgraded and (refusal := commands.refusal(command, table)):
            raise ArmstreamError(refusal)
        return commands.submit(command, table, self.append)

    def execute(self, command: Command) -> bool:
        """Raises if the command is refused. False means that it waits in the log for a worker."""
        position = self.submit(command, self.table())
        return any(commands.has_taken_effect(position, table) for table in self._tables_while_waiting())

    def _tables_while_waiting(self) -> Iterator[PolicyTable]:
        deadline = time.monotonic() + COMMAND_TIMEOUT_S
        while time.monotonic() < deadline:
            yield self.table()
            time.sleep(POLL_S)
