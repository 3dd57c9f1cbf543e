"""One experiment in learn: its row, its statistics, and the tallies that wait to be folded."""

import numpy as np

from stream_app.engine.hashing import TICKETS, to_tickets
from stream_app.engine.learn.commands import change_refusal, config_refusal
from stream_app.engine.learn.history import extend_history
from stream_app.engine.log import cells
from stream_app.engine.log.records import Change, Epoch, Tally
from stream_app.engine.log.rows import ExperimentRow, PackedArray
from stream_app.errors import FormatError
from stream_app.model.config import ExperimentConfig
from stream_app.model.reasons import FINAL_STATES
from stream_app.stats.learner import ALGORITHM_VERSION

# Propensities that moved less than this share of themselves are not worth an epoch.
MIN_PROPENSITY_CHANGE = 0.01


class RunningExperiment:
    def __init__(self, row: ExperimentRow) -> None:
        self.row = row
        self._learner = row.learner()
        self._ids = list(range(len(row.config.arms))), list(range(len(row.config.metrics)))
        self._steps = np.array([[metric.steps_per_unit] for metric in row.config.metrics])
        self._pending: dict[tuple[int, ...], cells.Cells] = {}  # by tickets
        self._pending_closed = 0
        self._folded = self._commanded = False

    @classmethod
    def create(cls, config: ExperimentConfig, at_ms: int) -> "RunningExperiment":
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
        if (tally.arms, tally.metrics) != self._ids:
            raise FormatError(f"a tally of {tally.experiment!r} is of other arms or metrics than it has")
        numbers, key = cells.cells_of(tally), tuple(tally.tickets)
        self._pending[key] = self._pending[key] + numbers if key in self._pending else numbers
        self._pending_closed += sum(numbers[:, cells.CLOSED].tolist())
        if self._pending_closed > sum(self.row.closed):
            self._fold()

    def settle(self, position: int, at_ms: int) -> Epoch | None:
        """Bring the row up to this record of the tally log. Returns the epoch that then starts, if any."""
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
