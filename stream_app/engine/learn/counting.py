"""Hands an experiment's tallies to its learner, as the experiment's rules say."""

import numpy as np

from stream_app.engine.hashing import TICKETS
from stream_app.engine.learn.arrivals import Arrivals, add_similar_names
from stream_app.engine.log import cells
from stream_app.engine.log.records import Sightings, Tally
from stream_app.engine.log.rows import ExperimentRow, pack_arrays, unpack_arrays
from stream_app.model.reasons import FINAL_STATES
from stream_app.stats.arrays import Floats
from stream_app.stats.calendar_learner import CalendarLearner
from stream_app.stats.learner import ALGORITHM_VERSION, Learner


class FirstRules:
    """Only closed units count. Those of equal propensities are folded as one, until the data has doubled."""

    def __init__(self, row: ExperimentRow) -> None:
        self._row, self.learner = row, row.learner()
        self._pending: dict[tuple[int, ...], cells.Cells] = {}  # by tickets
        self._pending_closed, self._folded = 0, False

    def add(self, tally: Tally, numbers: cells.Cells) -> None:
        key = tuple(tally.tickets)
        self._pending[key] = self._pending[key] + numbers if key in self._pending else numbers
        self._pending_closed += sum(numbers[:, cells.CLOSED].tolist())
        if 2 * self._pending_closed > sum(self._row.closed):
            self._fold()

    def settle(self, at_ms: int) -> bool:
        """Whether the learner has news."""
        self._fold()
        folded, self._folded = self._folded, False
        return folded

    def store(self) -> None:
        _store(self._row, self.learner)

    def _fold(self) -> None:
        for tickets, numbers in self._pending.items():
            if numbers[:, cells.CLOSED].any():
                self._folded = True
                self.learner.fold(np.array(tickets) / TICKETS, *_closed(numbers, _steps(self._row)))
        self._pending, self._pending_closed = {}, 0


class CurrentRules:
    """Units count from the moment that they enter."""

    def __init__(self, row: ExperimentRow) -> None:
        learner = row.learner()
        assert isinstance(learner, CalendarLearner)
        self._row, self.learner, self.arrivals, self._steps = row, learner, arrivals_of(row), _steps(row)
        self._windows = list(row.config.windows().values())

    def add(self, tally: Tally, numbers: cells.Cells) -> None:
        propensities = np.array(tally.tickets) / TICKETS
        if (entered := numbers[:, cells.ENTERED]).any():
            drawn_ms = tally.drawn_ms or self.learner.now_ms
            self.learner.enter(tally.epoch, propensities, entered.astype(np.float64), drawn_ms)
            self.arrivals.enter(drawn_ms)
        if numbers[:, cells.CLOSED].any():
            window, closed = self._windows.index(tally.metrics), _closed(numbers, self._steps[tally.metrics])
            # A shard that has yet to hear of the upgrade closes units that it has told nothing of.
            place, was_sighted = (window, tally.epoch, tally.drawn_ms), tally.drawn_ms > 0
            self.learner.close(*place, propensities, *closed, was_sighted=was_sighted)
            self.arrivals.close(tally.metrics, numbers)

    def sight(self, sightings: Sightings) -> None:
        row, rows = self._row, sightings.rows
        parts = self._steps[rows["metric"], 0] * cells.PARTS_OF_A_STEP
        sums, squares = rows["sum"] / parts, rows["squares"] / parts / parts
        epochs, epoch_of_row = np.unique(rows["epoch"], return_inverse=True)
        changes = np.zeros((2, len(epochs), *self.arrivals.squares.shape))
        for change, amounts in zip(changes, [sums, squares], strict=True):
            np.add.at(change, (epoch_of_row, rows["metric"], rows["arm"]), amounts)
        for epoch, own_sums, own_squares in zip(epochs.tolist(), *changes, strict=True):
            self.learner.sight(epoch, own_sums, own_squares)
        self.arrivals.sight(rows, squares, row.units, self.learner.now_ms)
        for metric, count in sightings.unmatched.items():
            self.arrivals.unmatched[metric] += count
        if sightings.similar_names:
            row.similar_names = add_similar_names(row.similar_names, sightings.similar_names)

    def settle(self, at_ms: int) -> bool:
        row, learner = self._row, self.learner
        has_ended = row.state in FINAL_STATES
        if learner.advance(at_ms, has_ended=has_ended) and not has_ended:
            for metric, arm in np.argwhere(learner.past_guardrails()[0]).tolist():
                row.tripped.setdefault(arm, metric)
        return True

    def store(self) -> None:
        _store(self._row, self.learner)
        self._row.arrivals = pack_arrays(self.arrivals.save(""))


def arrivals_of(row: ExperimentRow) -> Arrivals:
    arrivals = Arrivals(len(row.config.arms), len(row.config.metrics))
    if row.arrivals:
        arrivals.load("", unpack_arrays(row.arrivals))
    else:
        arrivals.closed[:] = row.closed
        arrivals.first_drawn_ms = row.created_ms if any(row.units) else 0
    return arrivals


def _store(row: ExperimentRow, learner: Learner) -> None:
    row.algorithm, row.statistics = ALGORITHM_VERSION, pack_arrays(learner.state())


def _steps(row: ExperimentRow) -> Floats:
    return np.array([[metric.steps_per_unit] for metric in row.config.metrics])


def _closed(numbers: cells.Cells, steps: Floats) -> tuple[Floats, Floats, Floats]:
    counts = numbers[:, cells.CLOSED].astype(np.float64)
    return counts, cells.sums_of(numbers).T / steps, cells.squares_of(numbers).T / steps**2
