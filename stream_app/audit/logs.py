"""The one view of a deployment's logs that a broker, a data folder and an archive all give."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Literal, TypeVar

import msgspec

LogName = Literal["shard", "tally", "decisions", "policies"]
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


class Entry(msgspec.Struct, array_like=True, gc=False):
    """A stored record.

    For decisions, `position` is their block's, `data` is JSON lines and `label` says where they were read.
    For a policy row, `label` is its key.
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

    @property
    def shards(self) -> int:
        return len(self.shard_ends)

    @property
    def records(self) -> int:
        return self.tally_end + sum(self.shard_ends)


class Logs(ABC):
    extent: Extent

    @abstractmethod
    def read(self, log: LogName, shard: int = 0) -> Iterator[Entry]:
        """Entries up to the extent, by position. Repeats are kept."""

    def decisions_kept_from(self, shard: int) -> Place:
        """Decisions before this place may have expired."""
        return 0, 0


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
