"""The records of the shard log and the tally log. Their fields are a stored format."""

from itertools import pairwise
from typing import Any, ClassVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from stream_app.engine.log.framing import unpack
from stream_app.model.config import ExperimentConfig
from stream_app.model.reasons import State

Rows = NDArray[Any]
# A topic's id and a partition. A recreated topic has a new id, so its offsets are not taken for repeats.
Source = tuple[str, int]
# Rows that came over HTTP or from Python have no offset, and hold no watermark.
DIRECT_SOURCE: Source = ("", 0)
NO_OFFSET = -1
NEVER_MS = 2**62

_PLACED = [("offset", "<i8"), ("arrival", "<i8"), ("ts", "<i8"), ("key", "<u8"), ("source", "<u4")]
EXPOSURE_ROW = np.dtype([*_PLACED, ("ticket", "<u4"), ("salt", "<u8")])
OUTCOME_ROW = np.dtype([*_PLACED, ("metric", "<u8"), ("id", "<u8"), ("value", "<f8")])


class Record(msgspec.Struct, array_like=True, tag=True, gc=False):
    pass


class PackedTexts(msgspec.Struct, array_like=True, gc=False):
    joined: bytes
    packed_lengths: bytes  # two bytes each, little-endian

    @property
    def lengths(self) -> NDArray[np.uint16]:
        return np.frombuffer(self.packed_lengths, "<u2")

    def split(self) -> list[bytes]:
        return [self.joined[start:stop] for start, stop in pairwise([0, *self.lengths.cumsum().tolist()])]


class Block(Record):
    """Many events of one shard. A row's `source` is an index into `sources`."""

    compressed: ClassVar[bool] = False  # ids hardly compress, and trying takes a tenth of a worker's time
    row_dtype: ClassVar[np.dtype[Any]]
    sources: list[Source]
    packed_rows: bytes
    texts: list[PackedTexts]  # the units and, for outcomes, the metrics and ids

    def __post_init__(self) -> None:
        rows = len(self.packed_rows) / self.row_dtype.itemsize
        if {len(column.packed_lengths) / 2 for column in self.texts} != {rows}:
            raise ValueError("a block's columns differ in length")

    @property
    def rows(self) -> Rows:
        return np.frombuffer(self.packed_rows, self.row_dtype)

    @property
    def units(self) -> list[bytes]:
        return self.texts[0].split()


class Exposures(Block):
    row_dtype = EXPOSURE_ROW
    reply_to: bytes = b""  # names the HTTP request that waits for these decisions


class Outcomes(Block):
    row_dtype = OUTCOME_ROW

    @property
    def metrics(self) -> list[str]:
        return [name.decode() for name in self.texts[1].split()]

    @property
    def ids(self) -> list[bytes]:
        return self.texts[2].split()


class InputTopic(msgspec.Struct, array_like=True):
    id: str
    partitions: int
    marks_ms: dict[int, int]  # by partition: no later row of it arrived before this


class Watermark(Record):
    """Declares every source as of `at_ms`, and how far the sender has read those that it owns."""

    at_ms: int
    topics: list[InputTopic]


class Epoch(msgspec.Struct, array_like=True):
    experiment: str
    number: int
    state: State
    tickets: list[int]
    shipped_arm: int
    config: ExperimentConfig | None  # present when a command made this epoch


class Epochs(Record):
    position: int  # the record of the tally log that made them
    algorithm: int
    epochs: list[Epoch]


class Tally(msgspec.Struct, array_like=True):
    """All arms of one cut of one epoch. `packed_cells` is laid out in cells.py."""

    experiment: str
    epoch: int
    tickets: list[int]
    packed_cells: bytes


class Tallies(Record):
    shard: int
    position: int  # the record of the shard log that made them
    part: int
    next_close_ms: int
    unmatched: int
    late: dict[str, int]
    tallies: list[Tally]
    outside_window: dict[str, int] = {}  # on time, but with a `ts` that is not in the window


class Tick(Record):
    """Tells learn to fold what it holds, and to cut epochs."""

    at_ms: int


class Apply(Tick):
    experiments: list[ExperimentConfig]


class Change(Tick):
    experiment: str
    state: State
    arm: str | None = None


ShardRecord = Exposures | Outcomes | Watermark | Epochs
TallyRecord = Tallies | Tick | Apply | Change
Command = Apply | Change

_SHARD_RECORDS: "msgspec.msgpack.Decoder[ShardRecord]" = msgspec.msgpack.Decoder(ShardRecord)
_TALLY_RECORDS: "msgspec.msgpack.Decoder[TallyRecord]" = msgspec.msgpack.Decoder(TallyRecord)


def read_shard_record(data: bytes, shard: int, position: int) -> ShardRecord:
    return unpack(data, _SHARD_RECORDS, f"record {position} of shard {shard}")


def read_tally_record(data: bytes, position: int) -> TallyRecord:
    return unpack(data, _TALLY_RECORDS, f"record {position} of the tally log")
