"""Pairs windows with the outcomes of their units and metrics, starting from either side."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from stream_app.engine.assign.fates import waits_for
from stream_app.engine.assign.prefetching import prefetch_chain, turns_ahead
from stream_app.engine.assign.state import ShardState
from stream_app.engine.assign.tables import CLOSED_BIT, EPOCH_ARM_BITS, Heads
from stream_app.engine.compiled import compiled
from stream_app.engine.log.records import NEVER_MS, Rows
from stream_app.engine.texts import Integers

# The columns of a pair: three rows of tables, and a metric's id.
WINDOW, UNIT, OUTCOME, METRIC = range(4)
NO_WINDOW = -1  # it has closed
NO_PAIRS = np.zeros((0, 4), np.int64)
PAIRS_AT_ONCE = 16_384
Wanted = NDArray[np.bool_]  # by experiment


def pairs_of_windows(state: ShardState, windows: Rows, wanted: Wanted) -> Iterator[Integers]:
    """Those of `windows` that are open, in order, with every held outcome."""
    return (pairs for _, pairs in _window_batches(state, windows, wanted) if len(pairs))


def runs_of_windows(state: ShardState, windows: Rows) -> Iterator[tuple[slice, Integers]]:
    """All of `windows`, in runs that have few pairs or one window. Each run's pairs count from its start."""
    for some, pairs in _window_batches(state, windows, np.ones(state.experiments.size, bool)):
        pairs[:, WINDOW] -= some.start
        yield some, pairs


def pairs_of_outcomes(state: ShardState, first: int, unit_count: int, wanted: Wanted) -> Iterator[Integers]:
    """The outcomes from `first` on, with the windows, open or closed, of the first `unit_count` units."""
    tables = state.windows.rows, state.experiments.rows, state.epoch_arms.store, state.units.rows
    outcomes, heads = state.outcomes.rows, state.units.heads
    batches = _in_batches(
        lambda rows, pairs: _join_outcomes(
            rows.start, pairs, outcomes[: rows.stop], unit_count, wanted, *tables, heads
        ),
        range(first, len(outcomes) if unit_count else 0),
    )
    return (pairs for _, pairs in batches if len(pairs))


def _window_batches(state: ShardState, windows: Rows, wanted: Wanted) -> Iterator[tuple[slice, Integers]]:
    if not state.outcomes.size:
        return iter([(slice(0, len(windows)), NO_PAIRS)])
    tables = state.experiments.rows, state.epoch_arms.store, state.units.store, state.outcomes.store
    heads = state.outcomes.heads
    return _in_batches(
        lambda rows, pairs: _join_windows(rows.start, pairs, windows[: rows.stop], wanted, *tables, heads),
        range(len(windows)),
    )


def _in_batches(
    join: Callable[[range, Integers], tuple[int, int]], rows: range
) -> Iterator[tuple[slice, Integers]]:
    """`join` returns the first row whose pairs did not fit, and the number of pairs before it."""
    room = PAIRS_AT_ONCE
    while rows:
        pairs = np.empty((room, 4), np.int64)
        stop, count = join(rows if room == PAIRS_AT_ONCE else rows[:1], pairs)
        if stop == rows.start:
            room *= 8  # which takes no memory until it is written
        else:
            yield slice(rows.start, stop), pairs[:count]
            rows, room = range(stop, rows.stop), PAIRS_AT_ONCE


@compiled
def metric_id(experiment: Rows, metric: np.uint64) -> int:
    for index in range(experiment["metrics"]):
        if experiment["metric"][index] == metric or experiment["own_metric"][index] == metric:
            return index
    return -1


@compiled
def metric_for(draw: Rows, experiment: Rows, metric: np.uint64) -> int:
    """The metric's id, if it counts the units of this epoch arm; and otherwise -1."""
    index = metric_id(experiment, metric)
    return index if index >= 0 and draw["epoch"] >= experiment["first_epoch"][index] else -1


@compiled
def has_closed(unit: Rows, experiment: Rows, metric: int) -> bool:
    return bool(unit["epoch_arm"] & (CLOSED_BIT >> experiment["span_of"][metric]))


@compiled
def find_window(windows: Rows, unit: int, span: int) -> int:
    """The first row that is not before this one. Rows are in order of unit and span."""
    low, high = 0, len(windows)
    while low < high:
        middle = (low + high) >> 1
        window = windows[middle]
        before = window["unit"] < unit or (window["unit"] == unit and window["span"] < span)
        low, high = (middle + 1, high) if before else (low, middle)
    return low


@compiled
def _join_windows(
    start: int,
    pairs: Integers,
    windows: Rows,
    wanted: Wanted,
    experiments: Rows,
    epoch_arms: Rows,
    units: Rows,
    outcomes: Rows,
    heads: Heads,
) -> tuple[int, int]:
    count, mask = 0, np.uint64(len(heads) - 1)
    for number in range(start, len(windows)):
        near, far = turns_ahead(number, len(windows))
        prefetch_chain(
            outcomes, heads, units[windows[near]["unit"]]["key"], units[windows[far]["unit"]]["key"]
        )
        window, count_before = windows[number], count
        unit = units[window["unit"]]
        link = heads[unit["key"] & mask]
        while link:
            row = link - 1
            outcome = outcomes[row]
            link = outcome["next"]
            if outcome["key"] != unit["key"]:
                continue
            draw = epoch_arms[unit["epoch_arm"] & EPOCH_ARM_BITS]
            slot = draw["experiment"]
            if not wanted[slot] or window["close_at"] == NEVER_MS:
                break
            experiment = experiments[slot]
            metric = metric_for(draw, experiment, outcome["metric"])
            if metric < 0 or experiment["span_of"][metric] != window["span"]:
                continue
            if waits_for(outcome, window, experiment):
                if count == len(pairs):
                    return number, count_before
                pairs[count, WINDOW], pairs[count, UNIT] = number, window["unit"]
                pairs[count, OUTCOME], pairs[count, METRIC] = row, metric
                count += 1
    return len(windows), count


@compiled
def _join_outcomes(
    start: int,
    pairs: Integers,
    outcomes: Rows,
    unit_count: int,
    wanted: Wanted,
    windows: Rows,
    experiments: Rows,
    epoch_arms: Rows,
    units: Rows,
    heads: Heads,
) -> tuple[int, int]:
    count, mask = 0, np.uint64(len(heads) - 1)
    for number in range(start, len(outcomes)):
        near, far = turns_ahead(number, len(outcomes))
        prefetch_chain(units, heads, outcomes[near]["key"], outcomes[far]["key"])
        outcome, count_before = outcomes[number], count
        link = heads[outcome["key"] & mask]
        while link:
            row = int(np.int64(link)) - 1
            unit = units[row]
            link = unit["next"]
            if unit["key"] != outcome["key"] or row >= unit_count:
                continue
            draw = epoch_arms[unit["epoch_arm"] & EPOCH_ARM_BITS]
            experiment = experiments[draw["experiment"]]
            metric = metric_for(draw, experiment, outcome["metric"]) if wanted[draw["experiment"]] else -1
            if metric < 0:
                continue
            found, span = NO_WINDOW, experiment["span_of"][metric]
            if not has_closed(unit, experiment, metric):
                # Right if every later unit has as many windows, and none of those has been freed.
                found = max(len(windows) - (len(units) - row) * experiment["spans"] + span, 0)
                if windows[found]["unit"] != row or windows[found]["span"] != span:
                    found = find_window(windows, row, span)
                if not waits_for(outcome, windows[found], experiment):
                    continue
            if count == len(pairs):
                return number, count_before
            pairs[count, WINDOW], pairs[count, UNIT] = found, row
            pairs[count, OUTCOME], pairs[count, METRIC] = number, metric
            count += 1
    return len(outcomes), count
