"""The rows of the policy table: all that learn knows. Their fields are a stored format."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from stream_app.engine.log.cells import PARTS_OF_A_STEP
from stream_app.engine.log.framing import pack, unpack
from stream_app.engine.log.records import NEVER_MS
from stream_app.model.config import ExperimentConfig
from stream_app.model.reasons import State
from stream_app.stats.learner import Learner, Scale

# No experiment's name holds a slash.
CHECKPOINT_KEY = "/checkpoint"

# For each shard, the position and part of the last record of tallies that was counted.
Marks = dict[int, tuple[int, int]]


class PackedArray(msgspec.Struct, array_like=True):
    dtype: str
    shape: tuple[int, ...]
    data: bytes

    @classmethod
    def of(cls, array: NDArray[Any]) -> "PackedArray":
        return cls(array.dtype.str, array.shape, array.tobytes())

    def array(self) -> NDArray[Any]:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


class HistoryPoint(msgspec.Struct, array_like=True):
    """A point of an experiment's history, for pictures."""

    at_ms: int
    closed: int
    packed: bytes

    def columns(self) -> NDArray[np.float32]:
        """By arm: closed units, propensity, and the first metric's effect, lower and upper over control."""
        return np.frombuffer(self.packed, "<f4").reshape(5, -1)


class ExperimentRow(msgspec.Struct, tag="Standing"):
    """One experiment, as of the record at `position` of the tally log."""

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
    marks: Marks = {}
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

    def total(self, metric: int, arm: int) -> float:
        """The sum of the arm's rewards, rounded once."""
        steps = self.sums[metric][arm] + Fraction(self.remainders[metric][arm], PARTS_OF_A_STEP)
        return float(steps / Fraction(str(self.config.metrics[metric].steps_per_unit)))

    def learner(self) -> Learner:
        config = self.config
        learner = Learner(
            len(config.arms),
            [Scale(*metric.range, metric.better == "higher") for metric in config.metrics],
            config.policy,
            config.exploration_decay,
            config.confidence,
            config.planned_units,
        )
        if self.statistics:
            learner.restore({name: packed.array() for name, packed in self.statistics.items()})
        return learner


class Checkpoint(msgspec.Struct, tag=True):
    """Written after the rows that it lists, so a row that is older than its entry here is a zombie's."""

    position: int = -1
    rows: dict[str, int] = {}
    marks: Marks = {}
    unmatched: int = 0
    next_close_ms: dict[int, int] = {}  # by shard

    @property
    def earliest_close_ms(self) -> int:
        return min(self.next_close_ms.values(), default=NEVER_MS)


_ROWS: "msgspec.msgpack.Decoder[ExperimentRow | Checkpoint]" = msgspec.msgpack.Decoder(
    ExperimentRow | Checkpoint
)


class PolicyTable:
    """The newest row of each key, whatever order the rows were written in."""

    def __init__(self, stored: Mapping[str, bytes] | None = None) -> None:
        self.experiments: dict[str, ExperimentRow] = {}
        self.checkpoint = Checkpoint()
        for key, data in (stored or {}).items():
            self.offer(key, data)

    def packed_row(self, key: str) -> bytes:
        return pack(self.checkpoint if key == CHECKPOINT_KEY else self.experiments[key])

    def offer(self, key: str, data: bytes) -> bool:
        """Keep the row, unless a newer one is here already."""
        row = unpack(data, _ROWS, f"row {key!r} of the policy table")
        held = self.checkpoint if isinstance(row, Checkpoint) else self.experiments.get(key)
        if held is not None and row.position < held.position:
            return False
        if isinstance(row, Checkpoint):
            self.checkpoint = row
        else:
            self.experiments[key] = row
        return True
