"""What outcomes have done since the last report, long before their windows close.

Each pair of a window and an outcome is visited once, at the first watermark that finds both.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

import numpy as np

from stream_app.engine.assign import joins
from stream_app.engine.assign.decisions import NEW
from stream_app.engine.assign.fates import Fate, allowances, arrival_of, delay_for, fate_of, waits_for
from stream_app.engine.assign.joins import METRIC, NO_WINDOW, OUTCOME, UNIT, WINDOW, metric_id
from stream_app.engine.assign.state import ShardState
from stream_app.engine.assign.tables import EPOCH_ARM_BITS, Heads, KeyedTable, find_or_add, mixed
from stream_app.engine.compiled import compiled, inlined
from stream_app.engine.log.cells import PARTS_OF_A_STEP
from stream_app.engine.log.records import SIGHTING_ROW, Rows, Sightings
from stream_app.engine.texts import Integers

# A repeated id is looked for among so many of a unit's outcomes. Closing misses none.
LOOK_BACK = 256
MIN_JUST_AFTER_MS = 60_000
MAX_ROWS_TOGETHER = 4_096
_CELL = np.dtype([("key", "<u8"), *SIGHTING_ROW.descr, ("experiment", "<u4"), ("next", "<u4")])
_NO_COPY = -1


def sight(state: ShardState) -> dict[int, Rows]:
    """The rows to report, by experiment."""
    cells = None
    for windows, pairs in _new_pairs(state):
        cells = cells or KeyedTable(_CELL)
        _add(state, pairs, windows, cells, state.totals)
    state.header.sighted_units, state.header.sighted_outcomes = state.units.size, state.outcomes.size
    state.experiments.rows["just_upgraded"] = 0
    return _by_experiment(cells.rows) if cells and cells.size else {}


def sight_again(state: ShardState, before: Rows, after: Rows) -> dict[int, Rows]:
    """The changes that moving these windows makes to what has been reported of them."""
    cells, old_totals = KeyedTable(_CELL), KeyedTable(state.totals.store.dtype)

    def add_sighted(windows: Rows, totals: KeyedTable) -> None:
        for pairs in joins.pairs_of_windows(state, windows, np.ones(state.experiments.size, bool)):
            _add(state, pairs[pairs[:, OUTCOME] < state.header.sighted_outcomes], windows, cells, totals)

    add_sighted(before, old_totals)
    for name in ("sum", "squares", "counted", "late", "early", "just_after"):
        cells.rows[name] *= -1
    state.totals.reserve(old_totals.size)
    state.totals.size = _clear(old_totals.rows, state.totals.store, state.totals.heads, state.totals.size)
    add_sighted(after, state.totals)
    return _by_experiment(cells.rows) if cells.size else {}


def unmatched_by_metric(experiments: Rows, metrics: Rows) -> dict[int, dict[int, int]]:
    """How often `metrics` has the key of each metric that has never had a counted outcome, by experiment."""
    if not len(metrics):
        return {}
    keys = experiments["metric"]
    running = (experiments["sights"] != 0) & (experiments["reason"] == NEW)
    starved = running[:, None] & (keys != 0) & (experiments["has_counted"] == 0)
    if not starved.any():
        return {}
    ordered, wanted = np.sort(metrics), np.stack([keys[starved], experiments["own_metric"][starved]])
    counts = (ordered.searchsorted(wanted, "right") - ordered.searchsorted(wanted, "left")).sum(axis=0)
    found: dict[int, dict[int, int]] = {}
    for (slot, metric), count in zip(np.argwhere(starved).tolist(), counts.tolist(), strict=True):
        if count:
            found.setdefault(slot, {})[metric] = count
    return found


def packed(
    state: ShardState,
    rows: dict[int, Rows],
    unmatched: dict[int, dict[int, int]],
    similar_names: dict[int, dict[str, int]],
) -> list[Sightings]:
    """Each of bounded size, so an experiment may have several."""
    sightings = []
    for slot in sorted({*rows, *unmatched, *similar_names}):
        name, own = state.header.configs[slot].name, rows.get(slot, np.zeros(0, SIGHTING_ROW))
        starts = range(0, max(len(own), 1), MAX_ROWS_TOGETHER)
        first, *others = (own[start : start + MAX_ROWS_TOGETHER].tobytes() for start in starts)
        sightings.append(Sightings(name, first, unmatched.get(slot, {}), similar_names.get(slot, {})))
        sightings += (Sightings(name, more) for more in others)
    return sightings


def _new_pairs(state: ShardState) -> Iterator[tuple[Rows, Integers]]:
    """Batches of pairs, each with the windows that it refers to."""
    header, windows, experiments = state.header, state.windows.rows, state.experiments.rows
    sights, upgraded = experiments["sights"] != 0, experiments["just_upgraded"] != 0
    if not state.outcomes.size or not sights.any():
        return
    for pairs in joins.pairs_of_outcomes(
        state, header.sighted_outcomes, header.sighted_units, sights & ~upgraded
    ):
        yield windows, pairs
    first_new = joins.find_window(windows, header.sighted_units, 0)
    for some, wanted in ((windows[:first_new], upgraded), (windows[first_new:], sights)):
        for pairs in joins.pairs_of_windows(state, some, wanted) if wanted.any() else ():
            yield some, pairs


def _add(state: ShardState, pairs: Integers, windows: Rows, cells: KeyedTable, totals: KeyedTable) -> None:
    cells.reserve(len(pairs))
    totals.reserve(len(pairs))
    cells.size, totals.size = _add_pairs(
        pairs,
        windows,
        state.experiments.store,
        state.epoch_arms.store,
        state.units.store,
        state.outcomes.store,
        (cells.store, cells.heads, cells.size),
        (totals.store, totals.heads, totals.size),
    )


@compiled
def _clear(named: Rows, totals: Rows, heads: Heads, count: int) -> int:
    for number in range(len(named)):
        row, count = find_or_add(totals, heads, count, named[number]["key"])
        totals[row]["parts"] = 0
    return count


def _by_experiment(cells: Rows) -> dict[int, Rows]:
    cells = cells[np.lexsort([cells[name] for name in ("metric", "arm", "segment", "epoch", "experiment")])]
    rows = cells[list(SIGHTING_ROW.names or ())].astype(SIGHTING_ROW)
    counts = Counter(cells["experiment"].tolist())
    ends = accumulate(counts.values())
    return {slot: rows[end - count : end] for (slot, count), end in zip(counts.items(), ends, strict=True)}


@compiled
def _add_pairs(
    pairs: Integers,
    windows: Rows,
    experiments: Rows,
    epoch_arms: Rows,
    units: Rows,
    outcomes: Rows,
    cell_table: tuple[Rows, Heads, int],
    total_table: tuple[Rows, Heads, int],
) -> tuple[int, int]:
    """Returns the new sizes of the two tables."""
    (cells, cell_heads, cell_count), (totals, total_heads, total_count) = cell_table, total_table
    for number in range(len(pairs)):
        unit, outcome = units[pairs[number, UNIT]], outcomes[pairs[number, OUTCOME]]
        draw, metric = epoch_arms[unit["epoch_arm"] & EPOCH_ARM_BITS], pairs[number, METRIC]
        experiment = experiments[draw["experiment"]]
        window_ms = experiment["window"][experiment["span_of"][metric]]
        counted = late = early = just_after = False
        before = after = 0.0
        segment = np.int64(0)
        if pairs[number, WINDOW] == NO_WINDOW:
            late, just_after = _after_close(outcome, int(np.int64(unit["ts_s"])), experiment, window_ms)
        else:
            window = windows[pairs[number, WINDOW]]
            segment = np.int64(window["segment"])
            copy = _first_copy(outcome, metric, window, experiment, outcomes) if outcome["id"] else _NO_COPY
            fate = fate_of(outcome, window, window_ms, copy >= 0 and not _precedes(outcome, outcomes[copy]))
            counted = fate == Fate.COUNTED
            # One that also arrived first did happen first, and is no sign of a wrong clock.
            early = fate == Fate.BEFORE_EXPOSURE and outcome["arrival"] >= arrival_of(window, window_ms)
            if fate == Fate.AFTER_WINDOW:
                longer_ms, _ = allowances(outcome, window, window_ms)
                just_after = _is_just_after(outcome["ts"] - window["ts"] - longer_ms, window_ms)
            change = _parts(outcome, experiment, metric) if counted else 0.0
            if fate == Fate.LATE:
                start_s = window["ts"] // 1_000 + delay_for(outcome, window, window_ms) if unit["ts_s"] else 0
                late, just_after = _after_close(outcome, start_s, experiment, window_ms)
            elif fate != Fate.REPEATED_ID and copy >= 0:
                # It takes the place of a copy that was read before it. An id is in each counter once.
                replaced = fate_of(outcomes[copy], window, window_ms, False)
                change -= _parts(outcomes[copy], experiment, metric) if replaced == Fate.COUNTED else 0.0
                if replaced == fate:
                    counted = early = just_after = False
            if change:
                key = total_key(unit["key"], int(np.int64(draw["experiment"])), metric)
                row, total_count = find_or_add(totals, total_heads, total_count, key)
                total = totals[row]
                before = _capped(total["parts"], experiment, metric)
                total["parts"], total["close_at"] = total["parts"] + change, window["close_at"]
                total["experiment"], total["metric"] = draw["experiment"], metric
                after = _capped(total["parts"], experiment, metric)
        if counted or late or early or just_after or after != before:
            # Closed units are of any past epoch, so a row for each would be many.
            epoch = np.int64(draw["epoch"]) if counted or after != before else 0
            of_epoch = epoch << 16 | np.int64(draw["experiment"])
            key = mixed(of_epoch << 20 | segment << 12 | np.int64(draw["arm"]) << 5 | metric)
            row, cell_count = find_or_add(cells, cell_heads, cell_count, key)
            cell = cells[row]
            cell["experiment"], cell["epoch"] = draw["experiment"], epoch
            cell["arm"], cell["segment"], cell["metric"] = draw["arm"], segment, metric
            cell["sum"] += after - before
            cell["squares"] += after * after - before * before
            cell["counted"] += counted
            cell["late"] += late
            cell["early"] += early
            cell["just_after"] += just_after
            experiment["has_counted"][metric] |= counted
    return cell_count, total_count


@compiled
def total_key(unit_key: np.uint64, experiment: int, metric: int) -> np.uint64:
    return np.uint64(unit_key ^ mixed(experiment << 8 | metric))


@compiled
def _after_close(outcome: Rows, start_s: int, experiment: Rows, window_ms: int) -> tuple[bool, bool]:
    """Whether it is late, and whether just after the window, of whose start only the second is known."""
    if not start_s:
        return False, False
    delay_ms = outcome["ts"] - start_s * 1_000
    may_be_inside = -experiment["skew"] <= delay_ms < window_ms + 999
    late = may_be_inside and outcome["arrival"] - outcome["ts"] > experiment["grace"]
    return late, not late and _is_just_after(delay_ms, window_ms)


@compiled
def _is_just_after(delay_ms: int, window_ms: int) -> bool:
    return 0 <= delay_ms - window_ms < max(window_ms, MIN_JUST_AFTER_MS)


@inlined
def _first_copy(outcome: Rows, metric: int, window: Rows, experiment: Rows, outcomes: Rows) -> int:
    """Of the rows with its id that were held before it, the one that closing would take."""
    first, link, seen = _NO_COPY, np.int64(outcome["next"]), 0
    while link and seen < LOOK_BACK:
        other = outcomes[link - 1]
        # Other units' rows are not counted: which of them share a chain depends on the table's size.
        if other["key"] == outcome["key"]:
            seen += 1
            is_copy = other["id"] == outcome["id"] and metric_id(experiment, other["metric"]) == metric
            if is_copy and waits_for(other, window, experiment):
                first = int(link - 1) if first < 0 or not _precedes(outcomes[first], other) else first
        link = np.int64(other["next"])
    return first


@compiled
def _precedes(one: Rows, other: Rows) -> bool:
    if one["arrival"] != other["arrival"]:
        return bool(one["arrival"] < other["arrival"])
    return bool(one["ts"] < other["ts"] if one["ts"] != other["ts"] else one["value"] < other["value"])


@compiled
def _parts(outcome: Rows, experiment: Rows, metric: int) -> float:
    """A conversion is a sum of ones, capped at one."""
    value = outcome["value"] if experiment["is_sum"][metric] else np.float64(outcome["value"] > 0)
    return float(np.rint(value * (experiment["steps"][metric] * PARTS_OF_A_STEP)))


@compiled
def _capped(parts: float, experiment: Rows, metric: int) -> float:
    scale = experiment["steps"][metric] * PARTS_OF_A_STEP
    low, high = np.rint(experiment["low"][metric] * scale), np.rint(experiment["high"][metric] * scale)
    return float(min(max(parts, low), high))
