"""A shard's state, as flat arrays: compact, quick for compiled loops, and a snapshot as they are."""

import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream_app.engine.compiled import compiled, inlined
from stream_app.engine.log.records import NEVER_MS, Rows
from stream_app.model.config import MAX_COVARIATES, MAX_METRICS, MAX_WINDOWS
from stream_app.model.segments import MAX_SEGMENTS

Heads = NDArray[np.uint32]

EXPERIMENT = np.dtype(
    [
        ("salt", "<u8"),
        ("spans", "<i8"),  # how many lengths of window its metrics have
        ("window", "<i8", (MAX_WINDOWS,)),  # by span
        ("grace", "<i8"),
        ("skew", "<i8"),
        ("least_wait", "<i8"),
        ("closed", "<i8", (MAX_WINDOWS,)),
        ("late", "<i8"),  # outcomes since the last report
        ("outside_window", "<i8"),
        ("crossed", "<i8"),  # units since the last report
        ("overdue", "<i8"),  # likewise: those exposed no later than `expired_ts`
        ("expired_ts", "<i8"),  # if it is external: of the latest outcome that has stopped waiting
        ("external_arms", "<i8"),  # how many it has, if another system chooses among them
        ("first_arm", "<i8"),  # of the current epoch
        ("first_label", "<i8"),
        ("metrics", "<i8"),
        ("reason", "<i4"),  # what a new unit is told
        ("fixed_arm", "<u1", (MAX_SEGMENTS,)),  # and by segment the arm that it gets, when there is no draw
        ("segments", "<i4"),
        ("segment_stride", "<i4"),  # the rows from one segment's epoch arms to the next one's, or 0
        ("covariates", "<i4"),
        ("covariate_of", "<u2", (MAX_COVARIATES,)),  # their metrics
        ("drawn", "<i8"),  # whether a unit refers to the current epoch
        ("ended", "<i4"),  # whether it has dropped its units
        ("retired", "<i4"),  # whether a later run has its name
        ("run_salt", "<u8"),  # of its tickets, if it is not its name's first run
        ("overrides", "<i8"),
        ("traffic", "<i8"),  # in tickets, as is the layer's range
        ("traffic_salt", "<u8"),
        ("layer", "<i8", (2,)),
        ("layer_salt", "<u8"),
        ("first_epoch", "<u4", (MAX_METRICS,)),
        ("sights", "<i4"),  # whether it is past the first rules
        ("just_upgraded", "<i4"),  # and became so since the last sightings
        ("metric", "<u8", (MAX_METRICS,)),
        ("own_metric", "<u8", (MAX_METRICS,)),  # the key of outcomes that count for this experiment alone
        ("span_of", "<i1", (MAX_METRICS,)),
        ("has_counted", "<i1", (MAX_METRICS,)),
        ("is_sum", "<i8", (MAX_METRICS,)),
        ("low", "<f8", (MAX_METRICS,)),
        ("high", "<f8", (MAX_METRICS,)),
        ("steps", "<f8", (MAX_METRICS,)),
    ]
)
UNREPORTED = ("late", "outside_window", "crossed", "overdue")  # its counts since the last report
# One arm of one epoch. An epoch's arms stand side by side, once for each segment if those have their own
# tickets. An external experiment's units may refer to a variation of one, which has other tickets or is for
# those who were also shown another arm. Its `original` is the row that it varies, plus one.
EPOCH_ARM = np.dtype(
    [
        ("epoch", "<u4"),
        ("tickets", "<u4"),
        ("original", "<u4"),
        ("experiment", "<u2"),
        ("arm", "<u1"),
        ("crossed", "<u1"),
    ]
)
# One unit in one experiment. The bit `CLOSED_BIT >> span` of `epoch_arm` says that this window has closed, so
# the top one says that all have. `ts_s` is its exposure's time in whole seconds plus its decision's delay,
# or 0 under the first rules.
UNIT = np.dtype([("key", "<u8"), ("epoch_arm", "<u4"), ("next", "<u4"), ("ts_s", "<u4")])
CLOSED_BIT = 1 << 31
EPOCH_ARM_BITS = (CLOSED_BIT >> (MAX_WINDOWS - 1)) - 1
MAX_TS_S = 2**32 - 1
# One for each unit and span, in that order. It keeps the grace and the skew that its unit was drawn under.
WINDOW = np.dtype(
    [
        ("close_at", "<i8"),  # after which no outcome of any kind is on time
        ("ts", "<i8"),
        *(("unit", "<u4"), ("span", "<u2"), ("segment", "<u2"), ("grace", "<u4"), ("skew", "<u4")),
        ("delay_s", "<u4"),  # from its exposure's arrival until its decision was out, if that was late
        ("doubt_ms", "<u4"),  # how much sooner the decision may have been out
        # For outcomes that a worker timed, the delay and outages together: how much later they are on time,
        # and how much longer the window is for those with no `ts`.
        ("retried_s", "<u4"),
        ("undated_s", "<u4"),
    ]
)
# Of a unit with an open window, in order of unit.
COVARIATE = np.dtype([("unit", "<u4"), ("value", "<f4"), ("experiment", "<u2"), ("metric", "<u2")])
# A block whose decisions may yet turn out late: its position as in their ids, the rows of the units that it
# drew, and the earliest arrival among them.
UNCONFIRMED = np.dtype([(name, "<i8") for name in ("place", "first_unit", "stop_unit", "arrival")])
# One that the watermark has not passed, so that exposures from before its end may still be read.
OUTAGE = np.dtype([("since", "<i8"), ("until", "<i8")])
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
        ("matched", "<u1"),
        ("flags", "<u1"),
        ("exact_arrival", "<u2"),
    ]
)
# The uncapped reward so far of one unit, experiment and metric, all of which are in its key. Its window
# closes no sooner than `close_at`.
TOTAL = np.dtype(
    [
        ("key", "<u8"),
        ("parts", "<f8"),
        ("close_at", "<i8"),
        ("next", "<u4"),
        ("experiment", "<u2"),
        ("metric", "<u2"),
    ]
)
PLACE_BITS = 16
SEGMENT_ROWS = 256
MOVED_AT_ONCE = 16_384
MIN_MAPPED_BYTES = 1 << 20
MIN_ROOM_BYTES = 64 << 20
MAX_SHRINKING_IN_PLACE = 2


class Table:
    """An array that grows. `store` has spare room after the first `size` rows."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self._room: Rows = np.zeros(0, dtype)  # `store` is its start
        self.store = self._room
        self.size = 0
        self.replace(self.store)

    @property
    def rows(self) -> Rows:
        return self.store[: self.size]

    def reserve(self, extra: int) -> None:
        if self.size + extra > len(self.store):
            capacity = _capacity_for(self.size + extra)
            if capacity > len(self._room):
                self._move(self.rows, capacity)
            self._use(capacity)

    def replace(self, rows: Rows) -> None:
        """It may overwrite what earlier views of the table show."""
        capacity = _capacity_for(len(rows))
        # New pages are dear, so the old ones are given back only when most would lie unused.
        if capacity <= len(self.store) <= capacity * MAX_SHRINKING_IN_PLACE:
            self._write(rows)
            self._room[len(rows) : self.size].view(np.uint8)[:] = 0
            capacity = len(self.store)
        else:
            self._move(rows, capacity)
        self.size = len(rows)
        self._use(capacity)

    def keep(self, chosen: NDArray[np.bool_]) -> None:
        """A piece at a time, so that it needs no copy of a large table."""
        size, rows = 0, self.rows
        for start in range(0, len(rows), MOVED_AT_ONCE):
            kept = rows[start : start + MOVED_AT_ONCE].compress(chosen[start : start + MOVED_AT_ONCE])
            rows[size : size + len(kept)].view(np.uint8)[:] = kept.view(np.uint8)
            size += len(kept)
        self.replace(rows[:size])

    def columns(self) -> list[tuple[str, str]]:
        """Each one's name and type, such as "i8", or "20f8" for twenty floats."""
        described = self.store.dtype.descr
        return [(name, "".join(map(str, *shape or [()])) + kind[1:]) for name, kind, *shape in described]

    def load(self, stored: Rows) -> None:
        """Columns are matched by name, and one that was not stored is 0. One that was a single number
        is the first of its list."""
        rows = stored if stored.dtype == self.store.dtype else np.zeros(len(stored), self.store.dtype)
        for name in () if rows is stored else stored.dtype.names or ():
            column = rows[name]
            (column[:, 0] if column.ndim > stored[name].ndim else column)[:] = stored[name]
        self.replace(rows)

    def append(self, rows: Rows) -> None:
        self.reserve(len(rows))
        self.store[self.size : self.size + len(rows)] = rows
        self.size += len(rows)

    def add(self, row: tuple[int, ...]) -> None:
        self.reserve(1)
        self.store[self.size] = row
        self.size += 1

    def _move(self, rows: Rows, capacity: int) -> None:
        self._room = _room_for(capacity, rows.dtype)
        self._write(rows)

    def _write(self, rows: Rows) -> None:
        # Bytes copy faster than records do.
        self._room[: len(rows)].view(np.uint8)[:] = rows.view(np.uint8)

    def _use(self, capacity: int) -> None:
        self.store = self._room[:capacity]
        self.index()

    def index(self) -> None:
        """Rebuild what is derived from the rows."""


class KeyedTable(Table):
    """Rows with one unit key are chained: `heads` and `next` hold a row number plus one, or 0."""

    heads: Heads

    def index(self) -> None:
        self.heads = np.zeros(len(self.store), np.uint32)
        if self.size:
            _chain(self.rows, self.heads)


class WindowTable(Table):
    """Open windows, with the earliest close of each segment, so a watermark visits only what is due."""

    earliest: NDArray[np.int64]

    def index(self) -> None:
        self.earliest = np.full(len(self.store) // SEGMENT_ROWS, NEVER_MS)
        self.index_rows(0, self.size)

    def index_rows(self, first: int, stop: int) -> None:
        """After their closes have changed."""
        segments = slice(first // SEGMENT_ROWS, -(-stop // SEGMENT_ROWS))
        closes = self.rows["close_at"][segments.start * SEGMENT_ROWS : segments.stop * SEGMENT_ROWS]
        self.earliest[segments] = np.minimum.reduceat(closes, np.arange(0, len(closes), SEGMENT_ROWS))


def _capacity_for(rows: int) -> int:
    return max(SEGMENT_ROWS, 1 << rows.bit_length())


def _room_for(capacity: int, dtype: np.dtype[Any]) -> Rows:
    """Zeros. A large table gets pages of its own, with room to grow in place.

    Unlike the heap's, they cost no memory before they are written or after they are freed.
    """
    if capacity * dtype.itemsize < MIN_MAPPED_BYTES:
        return np.zeros(capacity, dtype)
    rows = max(capacity, MIN_ROOM_BYTES // dtype.itemsize)
    return np.frombuffer(mmap.mmap(-1, rows * dtype.itemsize, access=mmap.ACCESS_COPY), dtype)


@compiled
def _chain(rows: Rows, heads: Heads) -> None:
    mask = np.uint64(len(heads) - 1)
    for number in range(len(rows)):
        bucket = rows[number]["key"] & mask
        rows[number]["next"] = heads[bucket]
        heads[bucket] = number + 1


@compiled
def mixed(number: int) -> np.uint64:
    """One to one, and the low bits depend on all."""
    product = np.uint64(number) * np.uint64(0x9E3779B97F4A7C15)
    return product ^ (product >> np.uint64(32))


@inlined
def find_or_add(rows: Rows, heads: Heads, size: int, key: np.uint64) -> tuple[int, int]:
    """The row with this key, and the table's size. Spare rows are zero."""
    bucket = key & np.uint64(len(heads) - 1)
    link = np.int64(heads[bucket])
    while link and rows[link - 1]["key"] != key:
        link = np.int64(rows[link - 1]["next"])
    if not link:
        rows[size]["key"], rows[size]["next"] = key, heads[bucket]
        heads[bucket] = size + 1
        return size, size + 1
    return int(link - 1), size
