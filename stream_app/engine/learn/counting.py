"""Hands an experiment's tallies to its learner, as the experiment's rules say."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from stream_app.engine.hashing import TICKETS
from stream_app.engine.learn.arrivals import Arrivals, add_similar_names
from stream_app.engine.learn.gathering import gathered
from stream_app.engine.log import cells
from stream_app.engine.log.records import NEVER_MS, SIGHTING_ROW, Sightings, Tally
from stream_app.engine.log.rows import ExperimentRow, PackedArray, pack_arrays, unpack_arrays
from stream_app.errors import FormatError
from stream_app.model.reasons import FINAL_STATES
from stream_app.stats.arrays import Floats
from stream_app.stats.calendar_learner import CalendarLearner
from stream_app.stats.learner import ALGORITHM_VERSION, Learner
from stream_app.stats.segment_learner import PersonalLearner

Counted = tuple[Tally, cells.Cells]


class FirstRules:
    """Only closed units count. Those of equal propensities are folded as one, until the data has doubled."""

    def __init__(self, row: ExperimentRow) -> None:
        self._row, self.learner = row, row.learner()
        self._pending: dict[tuple[int, ...], cells.Cells] = {}  # by tickets
        self._pending_closed, self._folded = 0, False

    def count(self, tallies: list[Tally], sightings: list[Sightings]) -> None:
        if sightings:
            raise FormatError(f"{self._row.config.name!r} has sightings, which its rules do not make")
        for tally in tallies:
            numbers, key = cells.cells_of(tally), tuple(tally.tickets)
            self._pending[key] = self._pending[key] + numbers if key in self._pending else numbers
            self._pending_closed += sum(numbers[:, cells.CLOSED].tolist())
            if self._pending_closed > sum(self._row.closed):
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
            _add_to_row(self._row, range(len(self._row.config.metrics)), numbers)
            if numbers[:, cells.CLOSED].any():
                self._folded = True
                self.learner.fold(np.array(tickets) / TICKETS, *_closed(numbers, _steps(self._row)))
        self._pending, self._pending_closed = {}, 0


class CurrentRules:
    """Units count from the moment that they enter. The shards' reports are taken together, at a tick."""

    def __init__(self, row: ExperimentRow) -> None:
        learner = row.learner()
        assert isinstance(learner, CalendarLearner)
        self._row, self.learner, self.arrivals, self._steps = row, learner, arrivals_of(row), _steps(row)
        self._by_segment = row.by_segment() if row.config.segments else None
        self._groups = row.config.metric_groups()
        self._tallies: list[tuple[int, Tally]] = []  # each with its place in its record
        self._sightings: list[Sightings] = []

    def count(self, tallies: list[Tally], sightings: list[Sightings]) -> None:
        self._tallies += enumerate(tallies)
        self._sightings += sightings

    def settle(self, at_ms: int) -> bool:
        row, learner = self._row, self.learner
        # In the order of their draws, as nearly as that is known.
        self._tallies.sort(key=lambda placed: (placed[1].drawn_ms, placed[0]))
        tallies = [(tally, cells.cells_of(tally)) for _, tally in self._tallies]
        entered_before = row.units_by_metric()
        self._enter([each for each in tallies if any(each[1][:, cells.ENTERED].tolist())])
        self._sight(at_ms, entered_before)
        closed = [each for each in tallies if any(each[1][:, cells.CLOSED].tolist())]
        lengths = [{row.config.window_of(row.config.metrics[id_]) for id_ in t.metrics} for t, _ in closed]
        if any(len(each) != 1 for each in lengths):
            raise FormatError(f"a tally of {row.config.name!r} is of no one window's metrics")
        for window, (_, first_epoch, ids) in enumerate(self._groups):
            own = [
                cells.with_metrics(t, ids)
                for t, _ in closed
                if ids[0] in t.metrics and t.epoch >= first_epoch
            ]
            self._close(window, [(tally, cells.cells_of(tally)) for tally in own])
        self._tallies, self._sightings = [], []
        has_ended = row.state in FINAL_STATES
        if learner.advance(at_ms, has_ended=has_ended) and not (has_ended or row.config.is_external):
            for metric, arm in np.argwhere(learner.past_guardrails()[0]).tolist():
                row.tripped.setdefault(arm, metric)
        # With no more traffic, nothing else would end the cycle.
        look_ms = learner.next_look_ms
        row.wake_ms = look_ms if look_ms and look_ms > at_ms and not has_ended else NEVER_MS
        return True

    def store(self) -> None:
        _store(self._row, self.learner)
        self._row.arrivals = pack_arrays(self.arrivals.save(""))
        self._row.segment_cells = None if self._by_segment is None else PackedArray.of(self._by_segment)

    def _enter(self, tallies: list[Counted]) -> None:
        together: dict[tuple[int, int], list[Tally]] = defaultdict(list)
        for tally, _ in tallies:
            # Shards adopt an appended metric at different times, so one epoch's tallies may differ in theirs.
            place = tally.epoch, self.learner.cycle.slot_start(tally.drawn_ms)
            together[place].append(cells.with_metrics(tally, []))
        for (epoch, _), own in together.items():
            propensities, numbers, inverse, _ = gathered(own, self._row.config)
            counts, drawn_ms = numbers[..., cells.ENTERED], own[0].drawn_ms or self.learner.now_ms
            self.learner.enter(epoch, propensities, counts.astype(np.float64), drawn_ms, inverse)
            if self._by_segment is not None:
                self._by_segment[..., cells.ENTERED] += counts
                counts = counts.sum(axis=0)
            self.arrivals.enter(drawn_ms)
            self._row.units = (counts + self._row.units).tolist()
            for metric, before in self._row.units_before.items():
                if epoch < self._row.config.first_epoch_of(metric):
                    self._row.units_before[metric] = (counts + before).tolist()

    def _sight(self, at_ms: int, entered_before: Floats) -> None:
        row, (metrics, arms) = self._row, self.arrivals.counted.shape
        segments = row.config.segment_count
        rows = np.frombuffer(b"".join(each.packed_rows for each in self._sightings), SIGHTING_ROW)
        named = [int(rows["metric"].max(initial=0)), *(m for each in self._sightings for m in each.unmatched)]
        is_known = rows["arm"].max(initial=0) < arms and rows["segment"].max(initial=0) < segments
        if not (is_known and all(0 <= metric < metrics for metric in named)):
            raise FormatError(f"sightings of {row.config.name!r} are of other arms or metrics than it has")
        for each in self._sightings:
            for metric, count in each.unmatched.items():
                self.arrivals.unmatched[metric] += count
            if each.similar_names:
                row.similar_names = add_similar_names(row.similar_names, each.similar_names)
        if not len(rows):
            return
        parts = self._steps[rows["metric"], 0] * cells.PARTS_OF_A_STEP
        sums, squares = rows["sum"] / parts, rows["squares"] / parts / parts
        epochs, epoch_of_row = np.unique(rows["epoch"], return_inverse=True)
        changes = np.zeros((2, len(epochs), segments, metrics, arms))
        for change, amounts in zip(changes, [sums, squares], strict=True):
            np.add.at(change, (epoch_of_row, rows["segment"], rows["metric"], rows["arm"]), amounts)
        by_epoch = changes if row.config.segments else changes[:, :, 0]
        for epoch, own_sums, own_squares in zip(epochs.tolist(), *by_epoch, strict=True):
            self.learner.sight(epoch, own_sums, own_squares)
        arrivals, counted = self.arrivals, self.arrivals.counted.copy()
        arrivals.sight(rows)
        entered = entered_before, row.units_by_metric()
        times = arrivals.first_drawn_ms, at_ms, row.config.grace_ms
        heard, head_starts_ms = arrivals.counted > counted, row.head_starts_ms(arrivals.first_drawn_ms)
        ended = arrivals.silences.hear(
            changes.sum(axis=(1, 2)), heard, entered, times, head_starts_ms, thinning_of(row, self.learner)
        )
        for metric, arm in np.argwhere(ended).tolist():
            if not (row.state in FINAL_STATES or arm in row.disabled or row.config.is_watched_harm(metric)):
                self.learner.start_afresh(arm, [metric])

    def _close(self, window: int, tallies: list[Counted]) -> None:
        if not tallies:
            return
        learner, metrics = self.learner, self._groups[window].ids
        stacked = np.array([numbers for _, numbers in tallies])
        stacked[..., cells.ENTERED] = 0
        _add_to_row(self._row, metrics, stacked.sum(axis=0))
        self.arrivals.close(metrics, stacked)
        sizes = stacked[..., cells.CLOSED].sum(axis=1)
        before = int(learner.windows[window].cohorts.closed) + sizes.cumsum() - sizes
        together: dict[tuple[int, int, int], list[int]] = defaultdict(list)
        for index, ((tally, _), closed) in enumerate(zip(tallies, before.tolist(), strict=True)):
            together[tally.epoch, learner.cycle.slot_start(tally.drawn_ms), closed.bit_length()].append(index)
        for indices in together.values():
            own = [tallies[index][0] for index in indices]
            first, (propensities, numbers, inverse, more) = own[0], gathered(own, self._row.config)
            if self._by_segment is not None:
                # Only the first metric's window counts a unit as closed.
                counted = slice(cells.width(0) if window else cells.CLOSED, None)
                self._by_segment[..., cells.columns_of(metrics)[counted]] += numbers[..., counted]
            learner.close(
                window,
                first.epoch,
                first.drawn_ms,
                propensities,
                *_closed(numbers, self._steps[metrics]),
                # A shard that has yet to hear of the upgrade closes units that it has told nothing of.
                was_sighted=first.drawn_ms > 0,
                inverse=inverse,
                more=more,
            )


def thinning_of(row: ExperimentRow, learner: Learner) -> Floats:
    if not (isinstance(learner, PersonalLearner) and row.segment_tickets):
        return np.ones(())
    return learner.thinning(np.array(row.segment_tickets) / TICKETS)


def arrivals_of(row: ExperimentRow) -> Arrivals:
    arrivals = Arrivals(len(row.config.arms), len(row.config.metrics))
    if row.arrivals:
        arrivals.load("", unpack_arrays(row.arrivals))
    else:
        arrivals.silences.closed[:] = [*row.closed, sum(row.closed)]
        arrivals.first_drawn_ms = row.created_ms if any(row.units) else 0
    return arrivals


def _add_to_row(row: ExperimentRow, metrics: Sequence[int], numbers: cells.Cells) -> None:
    row.units = (numbers[:, cells.ENTERED] + row.units).tolist()
    if metrics[0] == 0:
        row.closed = (numbers[:, cells.CLOSED] + row.closed).tolist()
    for place, metric in enumerate(metrics):
        row.sums[metric] = (numbers[:, cells.SUMS][:, place] + row.sums[metric]).tolist()
        row.remainders[metric] = (numbers[:, cells.REMAINDERS][:, place] + row.remainders[metric]).tolist()
        row.capped[metric] += int(numbers[:, cells.CAPPED][:, place].sum())


def _store(row: ExperimentRow, learner: Learner) -> None:
    row.algorithm, row.statistics = ALGORITHM_VERSION, pack_arrays(learner.state())


def _steps(row: ExperimentRow) -> Floats:
    return np.array([[metric.steps_per_unit] for metric in row.config.metrics])


def _closed(numbers: cells.Cells, steps: Floats) -> tuple[Floats, Floats, Floats]:
    counts = numbers[..., cells.CLOSED].astype(np.float64)
    return counts, cells.sums_of(numbers).mT / steps, cells.squares_of(numbers).mT / steps**2
