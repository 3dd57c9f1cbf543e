"""Where a backup is restored to."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from stream_app.engine.log.records import TopicStart
from stream_app.engine.log.rows import SourcesRow
from stream_app.runtime.deployment import InputOffsets


@dataclass(frozen=True)
class Origin:
    """What a destination has to know of the backup."""

    checksum: bytes
    shards: int
    sources: SourcesRow
    input_offsets: InputOffsets
    read_until_ms: int


class Destination(ABC):
    """From `begin` until `finish` has ended, only a restore can use it."""

    @abstractmethod
    def begin(self, origin: Origin) -> dict[str, TopicStart]:
        """Refuses a place that holds a deployment. Returns where the sources' topics are read from."""

    @abstractmethod
    def put_shard(self, number: int, first_record: bytes, parts: Mapping[bytes, bytes]) -> None: ...

    @abstractmethod
    def finish(self, tally_records: Sequence[bytes], policy_rows: Mapping[str, bytes]) -> None:
        """The checkpoint is the last of the rows."""

    @abstractmethod
    def close(self) -> None: ...
