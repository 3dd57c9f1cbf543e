"""A shard's state, as flat arrays: compact, quick for compiled loops, and a snapshot as they are."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream_app.engine.compiled import compiled
from stream_app.engine.log.records import NEVER_MS, Rows
from stream_app.model.config import MAX_METRICS

EXPERIMENT = np.dtype(
    [
        ("salt", "<u8"),
        ("window", "<i8"),
        ("grace", "<i8"),
        ("skew", "<i8"),
        ("closed", "<i8"),
        ("late", "<i8"),  # outcomes since the last report
        ("outside_window", "<i8"),
        ("first_arm", "<i8"),  # of the current epoch
        ("first_label", "<i8"),
        ("metrics", "<i8"),
        ("reason", "<i4"),  # what a new unit is told
        ("fixed_arm", "<i4"),  # and the arm that it gets, when there is no draw
        ("drawn", "<i8"),  # whether a unit refers to the current epoch
        ("metric", "<u8", (MAX_METRICS,)),
        ("is_sum", "<i8", (MAX_METRICS,)),
        ("low", "<f8", (MAX_METRICS,)),
        ("high", "<f8", (MAX_METRICS,)),
        ("steps", "<f8", (MAX_METRICS,)),
    ]
)
# One arm of one epoch. An epoch's arms stand side by side.
EPOCH_ARM = np.dtype([("epoch", "<u4"), ("tickets", "<u4"), ("experiment", "<u2"), ("arm", "<u2")])
# One unit in one experiment. The top bit of `epoch_arm` says that its window has closed.
UNIT = np.dtype([("key", "<u8"), ("epoch_arm", "<u4"), ("next", "<u4")])
CLOSED_BIT = 1 << 31
EPOCH_ARM_BITS = CLOSED_BIT - 1
WINDOW = np.dtype([("close_at", "<i8"), ("ts", "<i8"), ("unit", "<u4"), ("grace", "<u4")])
# `place` is the block's position in the log, shifted left by PLACE_BITS, plus the row.
OUTCOME = np.dtype(
    [
        ("key", "<u8"),
        ("metric", "<u8"),
        ("id", "<u8"),
        ("value", "<f8"),
        ("ts", "<i8"),
        ("arrival", "<i8"),
        ("place", "<i8"),
        ("next", "<u4"),
        ("matched", "<u4"),
    ]
)
PLACE_BITS = 16
SEGMENT_ROWS = 256


class Table:
    """An array that grows. `store` has spare room after the first `size` rows."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.store: Rows = np.zeros(0, dtype)
        self.size = 0
        self.replace(self.store)

    @property
    def rows(self) -> Rows:
        return self.store[: self.size]

    def reserve(self, extra: int) -> None:
        if self.size + extra > len(self.store):
            self._move(self.rows, self.size + extra)

    def replace(self, rows: Rows) -> None:
        self._move(rows, len(rows))

    def columns(self) -> list[tuple[str, str]]:
        """Each one's name and type, such as "i8", or "20f8" for twenty floats."""
        described = self.store.dtype.descr
        return [(name, "".join(map(str, *shape or [()])) + kind[1:]) for name, kind, *shape in described]

    def load(self, stored: Rows) -> None:
        """Columns are matched by name, and one that was not stored is 0."""
        rows = stored if stored.dtype == self.store.dtype else np.zeros(len(stored), self.store.dtype)
        for name in () if rows is stored else stored.dtype.names or ():
            rows[name] = stored[name]
        self.replace(rows)

    def append(self, rows: Rows) -> None:
        self.reserve(len(rows))
        self.store[self.size : self.size + len(rows)] = rows
        self.size += len(rows)

    def _move(self, rows: Rows, capacity: int) -> None:
        # Spare rows cost no memory until they are written. Bytes copy faster than records do.
        self.store = np.zeros(max(SEGMENT_ROWS, 1 << capacity.bit_length()), rows.dtype)
        self.size = len(rows)
        self.rows.view(np.uint8)[:] = rows.view(np.uint8)
        self._index()

    def _index(self) -> None:
        """Rebuild what is derived from the rows."""


class KeyedTable(Table):
    """Rows with one unit key are chained: `heads` and `next` hold a row number plus one, or 0."""

    heads: NDArray[np.uint32]

    def _index(self) -> None:
        self.heads = np.zeros(len(self.store), np.uint32)
        if self.size:
            _chain(self.rows, self.heads)


class WindowTable(Table):
    """Open windows, with the earliest close of each segment, so a watermark visits only what is due."""

    earliest: NDArray[np.int64]

    def _index(self) -> None:
        self.earliest = np.full(len(self.store) // SEGMENT_ROWS, NEVER_MS)
        starts = np.arange(0, self.size, SEGMENT_ROWS)
        self.earliest[: len(starts)] = np.minimum.reduceat(self.rows["close_at"], starts)


@compiled
def _chain(rows: Rows, heads: NDArray[np.uint32]) -> None:
    mask = np.uint64(len(heads) - 1)
    for number in range(len(rows)):
        bucket = rows[number]["key"] & mask
        rows[number]["next"] = heads[bucket]
        heads[bucket] = number + 1
