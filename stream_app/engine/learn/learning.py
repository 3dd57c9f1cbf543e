"""The learn stage: tallies and commands in, epochs and policy rows out. A pure function of its log.

Each experiment keeps its own place in the log, so learn can start from any mix of old and new rows.
"""

from dataclasses import dataclass, field

import numpy as np

from stream_app.engine.hashing import TICKETS, to_tickets
from stream_app.engine.learn.commands import change_refusal, config_refusal
from stream_app.engine.learn.history import extend_history
from stream_app.engine.log import cells
from stream_app.engine.log.framing import pack
from stream_app.engine.log.records import Apply, Change, Epoch, Epochs, Tallies, Tally, TallyRecord, Tick
from stream_app.engine.log.rows import CHECKPOINT_KEY, Checkpoint, ExperimentRow, PackedArray, PolicyTable
from stream_app.errors import FormatError
from stream_app.model.config import ExperimentConfig
from stream_app.model.reasons import FINAL_STATES
from stream_app.stats.learner import ALGORITHM_VERSION

# Propensities that moved less than this share of themselves are not worth an epoch.
MIN_PROPENSITY_CHANGE = 0.01
MAX_EPOCHS_A_RECORD = 50


@dataclass(slots=True)
class Learned:
    """Append `epochs` to every shard, and once they are acknowledged, store `rows` in their order."""

    epochs: list[Epochs] = field(default_factory=list)
    rows: dict[str, bytes] = field(default_factory=dict)

    def extend(self, later: "Learned") -> None:
        self.epochs += later.epochs
        if CHECKPOINT_KEY in later.rows:  # it has to stay last
            self.rows.pop(CHECKPOINT_KEY, None)
        self.rows |= later.rows


class Learn:
    def __init__(self, table: PolicyTable) -> None:
        """Takes over the table's rows, and changes them."""
        self._checkpoint = table.checkpoint
        self._experiments = {name: _Experiment(row) for name, row in table.experiments.items()}
        self._touched: dict[str, _Experiment] = {}
        held = {name: row.position for name, row in table.experiments.items()}
        stale = [held.get(name, -1) for name, at in table.checkpoint.rows.items() if held.get(name, -1) < at]
        self.position = min([table.checkpoint.position, *stale]) + 1  # of the next record
        self.needs_tick = False

    def apply(self, position: int, record: TallyRecord) -> Learned:
        if position != self.position:
            raise FormatError(
                f"the tally log has record {position} where record {self.position} should be; "
                "records were removed"
            )
        self.position += 1
        self.needs_tick = isinstance(record, Tallies)
        match record:
            case Tallies():
                self._count(position, record)
                return Learned()
            case Apply():
                for config in record.experiments:
                    self._configure(position, config, record.at_ms)
            case Change():
                experiment = self._experiments.get(record.experiment)
                if experiment and position > experiment.row.position and experiment.change(record):
                    self._touched[record.experiment] = experiment
        return self._cut(position, record)

    def _count(self, position: int, record: Tallies) -> None:
        by_experiment: dict[str, list[Tally]] = {name: [] for name in record.late | record.outside_window}
        for tally in record.tallies:
            by_experiment.setdefault(tally.experiment, []).append(tally)
        for name, tallies in by_experiment.items():
            if name not in self._experiments:
                raise FormatError(
                    f"record {position} of the tally log counts for unknown experiment {name!r}"
                )
            experiment = self._experiments[name]
            if _is_news(experiment.row, record):
                self._touched[name] = experiment
                experiment.row.late += record.late.get(name, 0)
                experiment.row.outside_window += record.outside_window.get(name, 0)
                for tally in tallies:
                    experiment.add(tally)
        if _is_news(self._checkpoint, record):
            self._checkpoint.unmatched += record.unmatched
            self._checkpoint.next_close_ms[record.shard] = record.next_close_ms

    def _configure(self, position: int, config: ExperimentConfig, at_ms: int) -> None:
        experiment = self._experiments.get(config.name)
        if experiment is None:
            self._touched[config.name] = self._experiments[config.name] = _Experiment.create(config, at_ms)
        elif position > experiment.row.position and experiment.reconfigure(config):
            self._touched[config.name] = experiment

    def _cut(self, position: int, tick: Tick) -> Learned:
        learned, epochs = Learned(), []
        for name, experiment in self._touched.items():
            if epoch := experiment.cut(position, tick.at_ms):
                epochs.append(epoch)
            learned.rows[name] = pack(experiment.row)
        self._touched = {}
        for start in range(0, len(epochs), MAX_EPOCHS_A_RECORD):
            learned.epochs.append(Epochs(position, ALGORITHM_VERSION, epochs[start:][:MAX_EPOCHS_A_RECORD]))
        if position > self._checkpoint.position:
            self._checkpoint.position = position
            self._checkpoint.rows = {name: each.row.position for name, each in self._experiments.items()}
            learned.rows[CHECKPOINT_KEY] = pack(self._checkpoint)
        return learned


def _is_news(row: ExperimentRow | Checkpoint, record: Tallies) -> bool:
    mark = record.position, record.part
    if mark <= row.marks.get(record.shard, (-1, 0)):
        return False
    row.marks[record.shard] = mark
    return True


class _Experiment:
    def __init__(self, row: ExperimentRow) -> None:
        self.row = row
        self._learner = row.learner()
        self._steps = np.array([[metric.steps_per_unit] for metric in row.config.metrics])
        self._pending: dict[tuple[int, ...], cells.Cells] = {}  # by tickets
        self._pending_closed = 0
        self._folded = self._commanded = False

    @classmethod
    def create(cls, config: ExperimentConfig, at_ms: int) -> "_Experiment":
        arms, metrics = len(config.arms), len(config.metrics)
        sums, remainders = np.zeros((2, metrics, arms), np.int64).tolist()
        experiment = cls(
            ExperimentRow(config, at_ms, [0] * arms, [0] * arms, sums, remainders, [0] * metrics)
        )
        experiment._commanded = True
        return experiment

    def reconfigure(self, config: ExperimentConfig) -> bool:
        row = self.row
        if config == row.config or row.state in FINAL_STATES or config_refusal(row, config):
            return False
        self._store_statistics()
        row.config = config
        self._learner, self._commanded = row.learner(), True
        return True

    def change(self, change: Change) -> bool:
        row = self.row
        if change.state == row.state or change_refusal(row, change):
            return False
        row.state, self._commanded = change.state, True
        row.shipped_arm = row.config.arms.index(change.arm) if change.state == "shipped" else 0
        return True

    def add(self, tally: Tally) -> None:
        """Tallies with the same propensities are summed and folded as one, until the data has doubled."""
        numbers, key = cells.cells_of(tally), tuple(tally.tickets)
        self._pending[key] = self._pending[key] + numbers if key in self._pending else numbers
        self._pending_closed += sum(numbers[:, cells.CLOSED].tolist())
        if self._pending_closed > sum(self.row.closed):
            self._fold()

    def cut(self, position: int, at_ms: int) -> Epoch | None:
        self._fold()
        row, epoch = self.row, None
        row.position = position
        if self._folded or self._commanded:
            if self._allocate():
                row.epoch, row.epoch_ms = row.epoch + 1, at_ms
                config = row.config if self._commanded else None
                epoch = Epoch(row.config.name, row.epoch, row.state, row.tickets, row.shipped_arm, config)
            if row.winner >= 0 and row.winner_epoch is None:
                row.winner_epoch = row.epoch
            self._store_statistics()
            extend_history(row, self._learner, at_ms)
        self._folded = self._commanded = False
        return epoch

    def _allocate(self) -> bool:
        """Whether there is reason for a new epoch."""
        row, allocation = self.row, self._learner.allocate()
        tickets, active = to_tickets(allocation.propensities), allocation.active.tolist()
        changed = (
            (active, allocation.winner) != (row.active, row.winner)
            or any(
                abs(new - old) > old * MIN_PROPENSITY_CHANGE
                for new, old in zip(tickets, row.tickets, strict=True)
            )
        ) and row.state not in FINAL_STATES
        row.winner, row.winner_beaten, row.active = allocation.winner, allocation.winner_beaten, active
        if changed or self._commanded:
            row.tickets = tickets
        return changed or self._commanded

    def _fold(self) -> None:
        if not self._pending:
            return
        for tickets, numbers in self._pending.items():
            if numbers[:, cells.CLOSED].any():
                self._folded = True
                self._learner.fold(
                    np.array(tickets) / TICKETS,
                    numbers[:, cells.CLOSED].astype(np.float64),
                    cells.sums_of(numbers).T / self._steps,
                    cells.squares_of(numbers).T / self._steps**2,
                )
        row, total = self.row, np.sum(list(self._pending.values()), axis=0)
        row.units = (total[:, cells.ENTERED] + row.units).tolist()
        row.closed = (total[:, cells.CLOSED] + row.closed).tolist()
        row.sums = (total[:, cells.SUMS].T + row.sums).tolist()
        row.remainders = (total[:, cells.REMAINDERS].T + row.remainders).tolist()
        row.capped = (total[:, cells.CAPPED].sum(axis=0) + row.capped).tolist()
        self._pending, self._pending_closed = {}, 0

    def _store_statistics(self) -> None:
        self.row.algorithm = ALGORITHM_VERSION
        self.row.statistics = {name: PackedArray.of(array) for name, array in self._learner.state().items()}
