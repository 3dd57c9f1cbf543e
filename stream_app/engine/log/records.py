"""The records of the shard log and the tally log.

An arm's or a metric's id is its place in the experiment's stored list, which can only grow.
"""

from itertools import pairwise
from typing import Any, ClassVar, get_args

import msgspec
import numpy as np
from numpy.typing import NDArray

from stream_app.engine.log.codec import Record, encode, unpack
from stream_app.engine.log.framing import Kind
from stream_app.model.config import ExperimentConfig
from stream_app.model.reasons import State
from stream_app.model.sources import Source

Rows = NDArray[Any]
# A topic's id and a partition. A recreated topic has a new id, so its offsets are not taken for repeats.
InputId = tuple[str, int]
# Rows that came over HTTP or from Python have no offset, and hold no watermark.
DIRECT_INPUT: InputId = ("", 0)
NO_OFFSET = -1
NEVER_MS = 2**62
# A decision or an outage that takes less than this changes no window.
MIN_DELAY_MS = 1_000
# The bits of a row's flags.
UNDATED = 1  # its event had no `ts`
TIMED_BY_WORKER = 2  # it arrived when a worker took it: over HTTP, or with a stamp that was no use
RESPELT = 4  # it is a copy of an outcome, for its UUID in another letter case
EXCLUDED = 8  # it is an exposure with an attribute that its experiment excludes
# In an outcome's metric, this and an experiment's name follow if it counts for that one alone.
ONLY_FOR = "\0"

# `input`, `offset` and `index` name a row: the last counts the events of one kind that its record gave.
_PLACED = [
    ("offset", "<i8"),
    ("arrival", "<i8"),
    ("ts", "<i8"),
    ("key", "<u8"),
    ("input", "<u2"),
    ("index", "<u2"),
]
EXPOSURE_ROW = np.dtype([*_PLACED, ("ticket", "<u4"), ("salt", "<u8")])
OUTCOME_ROW = np.dtype([*_PLACED, ("metric", "<u8"), ("id", "<u8"), ("value", "<f8")])


class PackedTexts(msgspec.Struct, array_like=True, gc=False):
    joined: bytes
    packed_lengths: bytes  # two bytes each, little-endian

    @property
    def lengths(self) -> NDArray[np.uint16]:
        return np.frombuffer(self.packed_lengths, "<u2")

    def split(self) -> list[bytes]:
        return [self.joined[start:stop] for start, stop in pairwise([0, *self.lengths.cumsum().tolist()])]


_decode_ids = msgspec.msgpack.Decoder(list[PackedTexts]).decode


class Block(Record):
    """Many events of one shard. A row's `input` is an index into `inputs`.

    Both kinds have `reports`, which has the shard report at once as it would at a watermark, and
    `packed_flags`, a byte a row, which is empty if no row's would matter.
    """

    compressed: ClassVar[bool] = False  # ids hardly compress, and trying takes a tenth of a worker's time
    row_dtype: ClassVar[np.dtype[Any]]
    inputs: list[InputId]
    packed_rows: bytes
    raw_ids: list[PackedTexts]  # the units and, for outcomes, their own ids. Rows hold the hashes of both

    def body_and_tail(self) -> tuple[bytes, bytes]:
        return encode(msgspec.structs.replace(self, raw_ids=[])), encode(self.raw_ids)

    def attach_tail(self, tail: memoryview | bytes) -> None:
        self.raw_ids = _decode_ids(tail)
        if not self._has_rows(len(self.packed_rows) / self.row_dtype.itemsize):
            raise ValueError("a block's columns differ in length")

    def _has_rows(self, count: float) -> bool:
        raise NotImplementedError

    @property
    def texts(self) -> list[PackedTexts]:
        return self.raw_ids

    @property
    def rows(self) -> Rows:
        return np.frombuffer(self.packed_rows, self.row_dtype)

    @property
    def flags(self) -> NDArray[np.uint8]:
        return np.frombuffer(self.packed_flags, np.uint8)  # type: ignore[attr-defined]

    @property
    def units(self) -> list[bytes]:
        return self.raw_ids[0].split()


class Exposures(Block):
    kind = Kind.EXPOSURES
    row_dtype = EXPOSURE_ROW
    reply_to: bytes = b""  # names the request that waits for these decisions
    may_lag: bool = False  # its decisions may be late, so it holds the watermark until they are confirmed
    reports: bool = False
    packed_flags: bytes = b""
    # A byte a row, if any is of an external experiment: its arm's id plus one. Its `ticket` is then its
    # propensity, in tickets, or 0 for the epoch's.
    packed_arms: bytes = b""
    # A byte a row, unless all are 0: its segment, counted back from the last, which is "other" throughout.
    packed_segments: bytes = b""
    # Single floats, as many for each row: its covariates in their metrics' order, or NaN.
    packed_covariates: bytes = b""

    def _has_rows(self, count: float) -> bool:
        return (
            0 < len(self.raw_ids) <= 2
            and len(self.raw_ids[0].packed_lengths) == len(self.raw_ids[-1].packed_lengths) == 2 * count
            and {len(self.packed_flags), len(self.packed_arms), len(self.packed_segments)} <= {0, count}
            and not len(self.packed_covariates) % (4 * count or 1)
            and not count % 1
        )

    @property
    def arms(self) -> NDArray[np.uint8]:
        return np.frombuffer(self.packed_arms, np.uint8)

    @property
    def segments(self) -> NDArray[np.uint8]:
        return np.frombuffer(self.packed_segments, np.uint8)

    @property
    def covariates(self) -> NDArray[np.float32]:
        return np.frombuffer(self.packed_covariates, "<f4").reshape(len(self.rows), -1)

    @property
    def spelt_units(self) -> PackedTexts:
        """As their senders wrote them. Only a block in which that is not what was hashed has both."""
        return self.raw_ids[-1]


class Outcomes(Block):
    kind = Kind.OUTCOMES
    row_dtype = OUTCOME_ROW
    metrics: PackedTexts
    exact_arrivals: bool = False  # no row's is a producer's stamp, so they prove what came first
    reports: bool = False
    packed_flags: bytes = b""

    def _has_rows(self, count: float) -> bool:
        lengths = {len(column.packed_lengths) / 2 for column in self.texts}
        return lengths == {count} and len(self.packed_flags) in (0, count) and not count % 1

    @property
    def texts(self) -> list[PackedTexts]:
        units, ids = self.raw_ids
        return [units, ids, self.metrics]


class InputTopic(msgspec.Struct, array_like=True):
    id: str
    partitions: int
    marks_ms: dict[int, int]  # by partition: no later row of it arrived before this
    up_to_date: bytes = b""  # a little-endian bitmap of the partitions whose mark is the watermark's time
    only_outcomes: bool = False

    @classmethod
    def of(cls, id_: str, partitions: int, marks_ms: dict[int, int], at_ms: int) -> "InputTopic":
        bits = sum(1 << number for number, mark_ms in marks_ms.items() if mark_ms == at_ms)
        others = {number: mark_ms for number, mark_ms in marks_ms.items() if mark_ms != at_ms}
        return cls(id_, partitions, others, bits.to_bytes((bits.bit_length() + 7) // 8, "little"))

    def all_marks_ms(self, at_ms: int) -> dict[int, int]:
        bits = int.from_bytes(self.up_to_date, "little")
        return self.marks_ms | {number: at_ms for number in range(bits.bit_length()) if bits >> number & 1}


class Watermark(Record):
    """Declares every input as of `at_ms`, and how far the sender has read those that it owns."""

    kind = Kind.WATERMARK
    at_ms: int
    topics: list[InputTopic]
    # It confirms the blocks before this position: their decisions are out, and any `Delayed` is logged.
    published: int = NEVER_MS
    sweeps_by_metric: bool = True  # without it, every outcome waits for as long as any experiment lets one


class Delayed(Record):
    """The decisions of the blocks from position `first` to before `stop` came out between these times."""

    kind = Kind.DELAYED
    first: int
    stop: int
    since_ms: int
    until_ms: int


class Outage(Record):
    """Its sender took no events in this time. One that has just started gives 0 for `since_ms`."""

    kind = Kind.OUTAGE
    since_ms: int
    until_ms: int


class Epoch(msgspec.Struct, array_like=True):
    experiment: str
    number: int
    state: State
    tickets: list[int]  # by arm id. A disabled arm has none
    shipped_arm: int
    config: ExperimentConfig | None  # present when a command made this epoch; it has the rules of counting
    segment_tickets: list[list[int]] = []  # by segment, if each has its own. `tickets` then draws nobody
    segment_arms: list[int] = []  # by segment, if they were not all shipped `shipped_arm`


class Epochs(Record):
    kind = Kind.EPOCHS
    position: int  # the record of the tally log that made them
    algorithm: int
    epochs: list[Epoch]


class Barrier(Record):
    """Follows the epochs that were made up to a `Save`. The log may be cut after its first copy."""

    kind = Kind.BARRIER
    position: int  # of the `Save`


class Erasure(Record):
    """A shard's part of a `Forget`."""

    kind = Kind.ERASURE
    position: int  # of the `Forget`
    at_ms: int
    keys: list[int]


class Detail(msgspec.Struct, array_like=True):
    """What segments, covariates and ratios add to a tally. Each array is by segment that has units."""

    segments: bytes  # their ids; an experiment without any has one
    arms: int
    metrics: list[int]
    packed_cells: bytes = b""
    packed_inverse: bytes = b""
    packed_tickets: bytes = (
        b""  # four bytes an arm, if each segment has its own. The tally has the least of all
    )
    extras: dict[str, bytes] = {}  # doubles, by arm and then as in stats/extras.py


class Tally(msgspec.Struct, array_like=True):
    """All arms of some units of one epoch. `packed_cells` is laid out in cells.py.

    It counts units that entered, with all metrics, or units whose window closed, with that window's metrics.
    """

    experiment: str
    epoch: int
    arms: list[int]  # the ids of the cells' rows
    metrics: list[int]  # and of their groups of columns
    tickets: list[int]
    packed_cells: bytes
    drawn_ms: int = 0  # the earliest arrival of its units; 0 under the first rules
    packed_inverse: bytes = b""  # of an external experiment: doubles, laid out in stats/external.py
    detail: Detail | None = None


# What outcomes did to one arm and metric. `sum` and `squares` are the changes to the rewards that units would
# have if they closed now, in parts of a step. The others count outcomes: those that count, those in the
# window that arrived after it had closed, those before the exposure, and those soon after the window.
SIGHTING_ROW = np.dtype(
    [
        ("epoch", "<u4"),
        ("arm", "<u1"),
        ("segment", "<u1"),
        ("metric", "<u2"),
        ("sum", "<f8"),
        ("squares", "<f8"),
        *((name, "<i4") for name in ("counted", "late", "early", "just_after")),
    ]
)


class Sightings(msgspec.Struct, array_like=True):
    """The outcomes of one experiment since the shard's last report. They steer, and prove nothing.

    If the rows are many, an experiment has several.
    """

    experiment: str
    packed_rows: bytes
    unmatched: dict[int, int] = {}  # by metric id, until the shard has counted an outcome of that metric
    similar_names: dict[str, int] = {}  # outcomes with a name that no experiment has, near one of this one's

    @property
    def rows(self) -> Rows:
        return np.frombuffer(self.packed_rows, SIGHTING_ROW)


class Tallies(Record):
    kind = Kind.TALLIES
    shard: int
    position: int  # the record of the shard log that made them
    part: int
    next_close_ms: int
    unmatched: int
    late: dict[str, int]
    tallies: list[Tally]
    outside_window: dict[str, int] = {}  # on time, but with a `ts` that is not in the window
    sightings: list[Sightings] = []
    crossed: dict[str, int] = {}  # units that another system has now shown a second arm
    runs: dict[str, int] = {}  # of the experiments that it names, where that is not 0
    overdue: dict[str, int] = {}  # external units exposed before an outcome that had stopped waiting


class Tick(Record):
    """Tells learn to fold what it holds, and to start the epochs that follow."""

    kind = Kind.TICK
    at_ms: int


class Save(Tick):
    """A place where the logs may later be cut. With no `retention_ms` it says that nothing will be."""

    kind = Kind.SAVE
    retention_ms: int
    ends: dict[str, list[int]] = {}  # by topic id and partition: where the other topics are cut with it


class Command(Tick, array_like=False, kw_only=True):
    by: str = ""  # the interface that it came through
    who: str = ""  # as that interface knows them
    refusal: str | None = None  # its sender's, which learn upholds
    has_receipt: bool = True  # without one, each part that is allowed applies, and the others are passed over


class TopicStart(msgspec.Struct, frozen=True):
    """Where a source's topic is read from."""

    topic_id: str
    offsets: list[int]  # by partition


class Apply(Command):
    kind = Kind.APPLY
    experiments: list[ExperimentConfig]
    sources: list[Source] = []
    starts: dict[str, TopicStart] = {}  # by topic, as its sender found them


class Change(Command):
    kind = Kind.CHANGE
    experiment: str
    state: State
    arm: str | None = None
    segments: dict[str, str] = {}  # the arms that some segments are shipped instead, by their labels


class Switch(Command):
    """Disables an arm, or enables it again."""

    kind = Kind.SWITCH
    experiment: str
    arm: str
    disabled: bool
    why: str = ""


class Restart(Command):
    """Sets an experiment's results aside, and begins its next run."""

    kind = Kind.RESTART
    experiment: str


class Delete(Command):
    kind = Kind.DELETE
    experiment: str


class Upgrade(Command):
    """Gives every experiment that has not ended the rules of this number."""

    kind = Kind.UPGRADE
    rules: int


class RemoveSource(Command):
    kind = Kind.REMOVE_SOURCE
    source: str


class Forget(Command):
    """It names units by their hashes, so that it is no copy of their ids."""

    kind = Kind.FORGET
    keys: dict[int, list[int]]  # by shard
    units: int = 0  # if they are fewer than the keys, as a UUID may have one for each spelling


class StoredDecisions(Record):
    """In a data folder: the decisions of the block at the same position of the shard log, as JSON lines."""

    kind = Kind.STORED_DECISIONS
    lines: bytes


ShardRecord = Exposures | Outcomes | Watermark | Epochs | Barrier | Erasure | Delayed | Outage
TallyRecord = (
    Tallies | Tick | Save | Apply | Change | Switch | Restart | Delete | Upgrade | RemoveSource | Forget
)
_SHARD_TYPES: tuple[type[ShardRecord], ...] = get_args(ShardRecord)
_TALLY_TYPES: tuple[type[TallyRecord], ...] = get_args(TallyRecord)


def read_shard_record(data: bytes, shard: int, position: int) -> ShardRecord:
    return unpack(data, _SHARD_TYPES, f"record {position} of shard {shard}")


def read_tally_record(data: bytes, position: int) -> TallyRecord:
    return unpack(data, _TALLY_TYPES, f"record {position} of the tally log")
