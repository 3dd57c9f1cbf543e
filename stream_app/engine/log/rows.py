"""The rows of the policy table: all that learn knows. An experiment's has its name as its key."""

from collections.abc import Mapping
from fractions import Fraction
from itertools import compress
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from stream_app.engine.hashing import TICKETS
from stream_app.engine.log.cells import ENTERED, PARTS_OF_A_STEP, Cells, width
from stream_app.engine.log.codec import Record, pack, unpack
from stream_app.engine.log.framing import Kind
from stream_app.engine.log.records import NEVER_MS, Epoch, TopicStart
from stream_app.engine.log.savepoints import Savepoint
from stream_app.errors import FormatError
from stream_app.model.config import FIRST_RULES, RULES, ExperimentConfig, Metric
from stream_app.model.published import POLICY_PREFIX, RECEIPT_PREFIX, LivePolicy, Receipt
from stream_app.model.reasons import FINAL_STATES, State
from stream_app.model.segments import id_of
from stream_app.model.sources import Source
from stream_app.model.status import Status
from stream_app.stats.arrays import normalised
from stream_app.stats.calendar_learner import is_read_alone
from stream_app.stats.evidence import scales_of
from stream_app.stats.learner import Learner
from stream_app.stats.segment_learner import learner_for

# No experiment's name holds a slash.
CHECKPOINT_KEY = "/checkpoint"
SOURCES_KEY = "/sources"
RETENTION_KEY = "/retention"
SAVEPOINT_KEY = "/savepoint"
RESTART_KEY = "/restart"
FRESH_PREFIX = "/fresh/"

# A row with larger statistics stays packed in memory. Unpacking costs little beside any use of them.
MAX_UNPACKED_BYTES = 256 * 1024
# Of the runs before the last one that was set aside. The oldest go first.
MAX_EARLIER_BYTES = 256 * 1024

# For each shard, the position and part of the last record of tallies that was counted.
CountedThrough = dict[int, tuple[int, int]]


class PackedArray(msgspec.Struct, array_like=True):
    dtype: str
    shape: tuple[int, ...]
    data: bytes

    @classmethod
    def of(cls, array: NDArray[Any]) -> "PackedArray":
        return cls(array.dtype.str, array.shape, array.tobytes())

    def array(self) -> NDArray[Any]:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


def pack_arrays(arrays: Mapping[str, NDArray[Any]]) -> dict[str, PackedArray]:
    return {name: PackedArray.of(array) for name, array in arrays.items()}


def unpack_arrays(packed: Mapping[str, PackedArray]) -> dict[str, NDArray[Any]]:
    return {name: each.array() for name, each in packed.items()}


def total_of(metric: Metric, steps: int, remainder: int) -> float:
    """A sum of rewards, rounded once."""
    return float((steps + Fraction(remainder, PARTS_OF_A_STEP)) / Fraction(str(metric.steps_per_unit)))


class Disabled(msgspec.Struct, array_like=True):
    at_ms: int
    by_guardrail: bool
    why: str


class HistoryPoint(msgspec.Struct, array_like=True):
    """A point of an experiment's history, for pictures."""

    at_ms: int
    closed: int
    packed: bytes

    def columns(self) -> NDArray[np.float32]:
        """By arm: closed units, propensity, and the first metric's effect, lower and upper over control."""
        return np.frombuffer(self.packed, "<f4").reshape(5, -1)


class Figures(msgspec.Struct, array_like=True):
    """What must show at once of an experiment whose row waits to be published."""

    epoch_ms: int
    units: list[int]
    so_far: list[list[int | float]]  # by metric and arm


class EarlierRun(msgspec.Struct, array_like=True):
    """What a restart set aside."""

    config: ExperimentConfig
    created_ms: int
    ended_ms: int
    packed_status: bytes  # JSON

    def status(self) -> Status:
        return msgspec.json.decode(self.packed_status, type=Status)


def tombstone_of(config: ExperimentConfig) -> ExperimentConfig:
    """What is left of a deleted experiment's design: the arms, to answer exposures that were on their way."""
    return ExperimentConfig(config.name, config.arms, (Metric("none"),), 1, rules=RULES)


def is_tombstone(config: ExperimentConfig) -> bool:
    return config.run > 0 and config.as_written() == tombstone_of(config)


class FreshRow(Record):
    """The figures of some experiments, as of the record at `position` of the tally log."""

    kind = Kind.FRESH_ROW
    dense = True
    position: int
    figures: dict[str, Figures]


class ExperimentRow(Record, array_like=False):
    """One experiment, as of the record at `position` of the tally log."""

    kind = Kind.EXPERIMENT_ROW
    dense = True
    config: ExperimentConfig
    created_ms: int
    units: list[int]
    closed: list[int]
    sums: list[list[int]]  # by metric and arm, in the metric's fixed point
    remainders: list[list[int]]
    capped: list[int]  # by metric
    late: int = 0
    outside_window: int = 0
    position: int = -1
    counted_through: CountedThrough = {}
    state: State = "running"
    shipped_arm: int = 0
    epoch: int = -1
    epoch_ms: int = 0
    tickets: list[int] = []
    active: list[bool] = []
    winner: int = -1
    winner_epoch: int | None = None
    winner_beaten: bool = False
    algorithm: int = 0
    statistics: dict[str, PackedArray] = {}
    history: list[HistoryPoint] = []
    disabled: dict[int, Disabled] = {}  # by arm
    tripped: dict[int, int] = {}  # by arm that is yet to be disabled: the metric whose guardrail it passed
    arrivals: dict[str, PackedArray] = {}
    similar_names: dict[str, int] = {}
    wake_ms: int = NEVER_MS  # a tick from then on settles it, even with no tally
    folds_uuids: bool = False  # not if it began under the first rules, whose units must keep their arms
    crossed: int = 0  # the units that another system showed more than one arm
    overdue: int = 0  # and those whose exposures came after outcomes of their time had stopped waiting
    units_before: dict[int, list[int]] = {}  # by appended metric and arm: the units that it does not count
    arms_joined_ms: dict[int, int] = {}  # by appended arm
    metrics_joined_ms: dict[int, int] = {}
    shipping_ms: int = 0  # when it began to be shipped
    due: State | None = None  # the state that learn is about to command
    superseded: list[int] = []  # the fingerprints of its earlier definitions
    earlier_runs: list[EarlierRun] = []
    is_deleted: bool = False  # then only what a later run of its name needs is left
    segment_cells: PackedArray | None = None  # [segment, arm, column]: all of its tallies together
    segment_tickets: list[list[int]] = []  # if each segment has its own
    shipped_segments: dict[str, str] = {}  # as the command gave them
    segment_arms: list[int] = []  # and by segment, the arms that follow from those
    # No stored row has these: later figures that the policy table lays over it, and what `put_away` keeps.
    fresh: Figures | None = None
    packed: bytes = b""

    @classmethod
    def new(cls, config: ExperimentConfig, at_ms: int) -> "ExperimentRow":
        arms, metrics = len(config.arms), len(config.metrics)
        sums, remainders = np.zeros((2, metrics, arms), np.int64).tolist()
        counts = [0] * arms, [0] * arms, sums, remainders, [0] * metrics
        return cls(config, at_ms, *counts, folds_uuids=config.rules > FIRST_RULES)

    def put_away(self, packed: bytes) -> None:
        """If it has ended or is large, it leaves most of its statistics in `packed`, which is this row."""
        size = sum(len(array.data) for array in self.statistics.values())
        if self.state in FINAL_STATES or size > MAX_UNPACKED_BYTES:
            self.packed = packed
            self.statistics = {name: each for name, each in self.statistics.items() if is_read_alone(name)}

    def all_statistics(self) -> dict[str, PackedArray]:
        return (unpack(self.packed, (ExperimentRow,), "a row in memory") if self.packed else self).statistics

    def units_by_metric(self) -> NDArray[np.float64]:
        """[metric, arm]: the units that have entered, and that the metric counts."""
        units = np.tile(np.array(self.units, float), (len(self.config.metrics), 1))
        for metric, before in self.units_before.items():
            units[metric] -= before
        return units

    def head_starts_ms(self, first_drawn_ms: int) -> NDArray[np.int64]:
        """[metric, arm]: for how long the metric had counted other arms' units when the arm joined."""
        began = [self.metrics_joined_ms.get(metric, 0) for metric in range(len(self.config.metrics))]
        joined = np.array([self.arms_joined_ms.get(arm, 0) for arm in range(len(self.config.arms))])
        return np.asarray(np.maximum(joined - np.maximum(began, first_drawn_ms)[:, None], 0))

    def total(self, metric: int, arm: int) -> float:
        return total_of(self.config.metrics[metric], self.sums[metric][arm], self.remainders[metric][arm])

    def by_segment(self) -> Cells:
        """A copy of `segment_cells`, with room for any arms and metrics that were appended since."""
        config = self.config
        every = np.zeros((config.segment_count, len(config.arms), width(len(config.metrics))), np.int64)
        if self.segment_cells:
            every[tuple(map(slice, self.segment_cells.shape))] = self.segment_cells.array()
        return every

    def current_epoch(self, config: ExperimentConfig | None) -> Epoch:
        drawn = self.config.name, self.epoch, self.state, self.tickets, self.shipped_arm
        return Epoch(*drawn, config, self.segment_tickets, self.segment_arms)

    def arms_in_use(self) -> set[int]:
        """Once it is shipped or stopped."""
        return set(self.segment_arms or [self.shipped_arm])

    def shipped_arm_for(self, attributes: Mapping[str, Any] | None) -> int:
        if not self.shipped_segments:
            return self.shipped_arm
        return self.segment_arms[id_of(attributes, self.config.segments)]

    def propensities(self) -> list[float]:
        if self.shipped_segments:
            shares = normalised(self.by_segment()[..., ENTERED].sum(axis=1) + 1e-9)
            return list(map(float, np.bincount(self.segment_arms, shares, len(self.tickets))))
        if self.state in (*FINAL_STATES, "shipping"):
            return [float(arm == self.shipped_arm) for arm in range(len(self.tickets))]
        return self.split()

    def segment_propensities(self) -> list[list[float]]:
        """By segment, if they may differ."""
        if self.shipped_segments:
            return [[float(arm == own) for arm in range(len(self.tickets))] for own in self.segment_arms]
        is_drawing = self.state not in (*FINAL_STATES, "shipping")
        return [[tickets / TICKETS for tickets in own] for own in self.segment_tickets if is_drawing]

    def split(self) -> list[float]:
        """While it runs. All that is known of another system's, with no weights, is what it has been."""
        if self.config.is_external and not self.config.weights and any(self.units):
            return [units / sum(self.units) for units in self.units]
        return [tickets / TICKETS for tickets in self.tickets]

    def live_policy(self) -> LivePolicy:
        name, arms = self.config.name, self.config.arms
        propensities = dict(zip(arms, self.propensities(), strict=True))
        if self.config.is_external and not self.config.weights:
            propensities = {}
        active, by_segment = list(compress(arms, self.active)), self.segment_propensities() or msgspec.UNSET
        return LivePolicy(self.position, name, self.state, self.epoch, propensities, active, by_segment)

    def learner(self) -> Learner:
        config, settings = self.config, (self.config.exploration_decay, self.config.confidence)
        learner = (
            Learner(len(config.arms), scales_of(config), config.policy, *settings, config.planned_units)
            if config.rules == FIRST_RULES
            else learner_for(config)
        )
        if statistics := self.all_statistics():
            learner.restore(unpack_arrays(statistics))
        return learner


class SourcesRow(Record, array_like=False):
    kind = Kind.SOURCES_ROW
    position: int = -1
    sources: dict[str, Source] = {}
    starts: dict[str, TopicStart] = {}  # by topic
    begun_late: list[
        str
    ] = []  # the ids of topics whose first records were passed over. Shards take no older one
    superseded: list[int] = []  # the fingerprints of sources that were changed or removed

    def by_topic(self) -> dict[str, Source]:
        return {source.topic: source for source in self.sources.values() if source.topic in self.starts}


class RetentionRow(Record, array_like=False):
    kind = Kind.RETENTION_ROW
    position: int = -1
    retention_ms: int = 0  # that of the last `Save`
    saves: list[tuple[int, int]] = []  # the positions and times of the latest ones, oldest first


class Checkpoint(Record, array_like=False):
    """Written after the rows that it lists, so a row that is older than its entry here is a zombie's."""

    kind = Kind.CHECKPOINT
    position: int = -1
    rows: dict[str, int] = {}
    counted_through: CountedThrough = {}
    unmatched: int = 0
    next_close_ms: dict[int, int] = {}  # by shard
    # Then it lists no rows. An earlier checkpoint does, under RESTART_KEY, once those rows are published.
    is_ahead_of_rows: bool = False

    def ahead_of_rows(self) -> "Checkpoint":
        return msgspec.structs.replace(self, rows={}, is_ahead_of_rows=True)

    @property
    def earliest_close_ms(self) -> int:
        return min(self.next_close_ms.values(), default=NEVER_MS)


Row = ExperimentRow | FreshRow | SourcesRow | RetentionRow | Savepoint | Checkpoint | LivePolicy | Receipt
_TYPE_OF_KEY: dict[str, type[ExperimentRow | SourcesRow | RetentionRow | Savepoint | Checkpoint]] = {
    CHECKPOINT_KEY: Checkpoint,
    RESTART_KEY: Checkpoint,
    SOURCES_KEY: SourcesRow,
    RETENTION_KEY: RetentionRow,
    SAVEPOINT_KEY: Savepoint,
}


def pack_row(row: Row) -> bytes:
    if isinstance(row, ExperimentRow) and row.packed:
        return row.packed
    return pack(row) if isinstance(row, Record) else msgspec.json.encode(row)


def read_row(key: str, data: bytes) -> Row:
    what = f"row {key!r} of the policy table"
    if key.startswith(FRESH_PREFIX):
        return unpack(data, (FreshRow,), what)
    if not key.startswith((POLICY_PREFIX, RECEIPT_PREFIX)):
        return unpack(data, (_TYPE_OF_KEY.get(key, ExperimentRow),), what)
    try:
        if key.startswith(POLICY_PREFIX):
            return msgspec.json.decode(data, type=LivePolicy)
        return msgspec.json.decode(data, type=Receipt)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise FormatError(f"{what} is damaged, or a newer release wrote it: {error}") from None
