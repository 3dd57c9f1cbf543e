"""The one view of a deployment's logs that a broker, a data folder and an archive all give."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Annotated, Literal, TypeVar

import msgspec

from stream_app.engine.log.savepoints import Savepoint
from stream_app.errors import UnavailableError

LogName = Literal["shard", "tally", "decisions", "policies", "savepoint"]
# A decision's place in its shard: the position of its block, and its row.
Place = tuple[int, int]
Position = Annotated[int, msgspec.Meta(ge=0)]
# Told the work done and the work in all.
Progress = Callable[[int, int], None]
# The position of published decisions whose ids name no block.
NOWHERE = -1
PAGE_BYTES = 2 * 1024 * 1024
_ENTRY_OVERHEAD_BYTES = 256

T = TypeVar("T")


class CutWhileReadingError(UnavailableError):
    pass


class Entry(msgspec.Struct, array_like=True, gc=False):
    """A stored record.

    For decisions, `position` is their block's, `data` is JSON lines and `label` says where they were read.
    For a policy row or a savepoint's part, `label` is its key.
    """

    position: int
    data: bytes
    label: str = ""


class Extent(msgspec.Struct):
    """Where the logs ended at one moment. Nothing before these ends depends on anything after them."""

    tally_end: Position
    shard_ends: Annotated[list[Position], msgspec.Meta(min_length=1)]
    # By shard: the decisions and tallies of records before this position are known to have been published.
    acknowledged: list[Position]
    # Whether workers store a record together with all that follows from it, as in a data folder.
    atomic: bool
    savepoint: Savepoint | None = None  # the logs start after it

    def __post_init__(self) -> None:
        if (saved := self.savepoint) and not len(saved.barriers) == len(saved.hashes) - 1 == self.shards:
            raise ValueError("its savepoint has another number of shards")

    @property
    def shards(self) -> int:
        return len(self.shard_ends)

    @property
    def tally_positions(self) -> range:
        return range(self.savepoint.position + 1 if self.savepoint else 0, self.tally_end)

    def shard_positions(self, shard: int) -> range:
        return range(self.savepoint.barriers[shard] + 1 if self.savepoint else 0, self.shard_ends[shard])

    @property
    def positions(self) -> list[range]:
        """Of the tally log, then of each shard's."""
        return [self.tally_positions, *map(self.shard_positions, range(self.shards))]

    @property
    def records(self) -> int:
        return sum(map(len, self.positions))


class Logs(ABC):
    extent: Extent

    @abstractmethod
    def read(self, log: LogName, shard: int = 0) -> Iterator[Entry]:
        """Entries within the extent, by position. Repeats are kept."""

    def read_from(self, log: Literal["shard", "tally"], shard: int, start: int) -> Iterator[Entry]:
        return (entry for entry in self.read(log, shard) if entry.position >= start)

    def decisions_kept_from(self, shard: int) -> Place:
        """Decisions before this place may have expired."""
        return 0, 0


def entries_of_parts(parts: Mapping[bytes, bytes]) -> Iterator[Entry]:
    return (Entry(number, data, key.decode("latin-1")) for number, (key, data) in enumerate(parts.items()))


def parts_of_entries(entries: Iterable[Entry]) -> dict[bytes, bytes]:
    return {entry.label.encode("latin-1"): entry.data for entry in entries}


def pages(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    """Runs of entries that are small enough to hold, and large enough to share the cost of a call."""
    page: list[Entry] = []
    size = 0
    for entry in entries:
        page.append(entry)
        size += len(entry.data) + _ENTRY_OVERHEAD_BYTES
        if size >= PAGE_BYTES:
            yield page
            page, size = [], 0
    if page:
        yield page


def no_progress(done: int, total: int) -> None:
    pass


class Meter:
    """Counts work towards a known total."""

    def __init__(self, progress: Progress, total: int) -> None:
        self._progress, self._total, self._done = progress, total, 0

    def counting(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            yield item
            self._done += 1
            self._progress(self._done, self._total)
