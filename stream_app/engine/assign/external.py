"""What is particular to units whose arms another system chose."""

import numpy as np

from stream_app.engine.assign import overdue_units, sightings
from stream_app.engine.assign.decisions import NEW, STICKY
from stream_app.engine.assign.fates import arrival_of
from stream_app.engine.assign.joins import find_window
from stream_app.engine.assign.lengthening import excuse_afresh
from stream_app.engine.assign.state import ShardState
from stream_app.engine.assign.tables import EPOCH_ARM_BITS, MAX_TS_S, SEGMENT_ROWS, Heads
from stream_app.engine.compiled import compiled
from stream_app.engine.log.records import Exposures, Rows
from stream_app.engine.log.snapshots import ShardHeader
from stream_app.engine.texts import Integers

# Units share a variation of an epoch arm if it is among so many of the latest rows.
LOOK_BACK = 64


def note_returns(
    state: ShardState, block: Exposures, arrivals: Integers, answers: Integers
) -> dict[int, Rows]:
    """Counts the units that come back in another arm, and starts each window at its earliest exposure.

    Partitions are read in any order, and a window that began at a later visit would depend on what the unit
    did in between. Nor may it matter whether an outage was logged first. Returns the changes to what was
    sighted, by experiment.
    """
    epoch_arms, windows = state.epoch_arms, state.windows
    epoch_arms.reserve(len(answers))
    epoch_arms.size, moves, before = _returns(
        block.rows,
        block.arms,
        arrivals,
        answers,
        state.experiments.store,
        epoch_arms.store,
        epoch_arms.size,
        state.units.store,
        state.units.heads,
        windows.rows,
        state.outages.rows,
    )
    if not len(moves):
        return {}
    moved, firsts = np.unique(moves, return_index=True)
    for start in (np.unique(moved // SEGMENT_ROWS) * SEGMENT_ROWS).tolist():
        windows.index_rows(start, start + 1)
    is_sighted = windows.rows["unit"][moved] < state.header.sighted_units
    return sightings.sight_again(state, before[firsts[is_sighted]], windows.rows[moved[is_sighted]])


def warm_up() -> None:
    """Compiles the loops, or loads them from numba's cache, before any event waits for them."""
    state, block = ShardState(ShardHeader(0)), Exposures([], b"", [])
    state.experiments.append(np.zeros(1, state.experiments.store.dtype))
    for loop in (overdue_units.count, note_returns):
        loop(state, block, np.zeros(0, np.int64), np.zeros((0, 2), np.int64))
    sightings.sight_again(state, state.windows.rows, state.windows.rows)


@compiled
def variation(epoch_arms: Rows, count: int, like: int, tickets: int, crossed: int) -> tuple[int, int]:
    """The row of the same epoch and arm as `like` with these two columns, and the table's size."""
    original = np.int64(epoch_arms[like]["original"]) or like + 1
    if epoch_arms[original - 1]["tickets"] == tickets and not crossed:
        return int(original - 1), count
    for number in range(count - 1, max(count - LOOK_BACK, 0) - 1, -1):
        row = epoch_arms[number]
        if row["original"] == original and row["tickets"] == tickets and row["crossed"] == crossed:
            return number, count
    epoch_arms[count] = epoch_arms[like]
    row = epoch_arms[count]
    row["original"], row["tickets"], row["crossed"] = original, tickets, crossed
    return count, count + 1


@compiled
def _returns(
    rows: Rows,
    arms: Rows,
    arrivals: Integers,
    answers: Integers,
    experiments: Rows,
    epoch_arms: Rows,
    epoch_arm_count: int,
    units: Rows,
    heads: Heads,
    windows: Rows,
    outages: Rows,
) -> tuple[int, Integers, Rows]:
    """The new number of epoch arms; and for each move, its window's row and what that held before.

    A window moves at once: whether the next exposure is in time must not depend on where its block began.
    """
    moved, count = np.empty(len(rows) * experiments["spans"].max(), np.int64), 0
    before = np.empty(len(moved), windows.dtype)
    for number in range(len(rows)):
        is_new = answers[number, 1] == NEW
        if not arms[number] or not (len(outages) > 0 if is_new else answers[number, 1] == STICKY):
            continue
        row, slot = rows[number], epoch_arms[answers[number, 0]]["experiment"]
        at = np.int64(heads[row["key"] & np.uint64(len(heads) - 1)]) - 1
        while (
            units[at]["key"] != row["key"]
            or epoch_arms[units[at]["epoch_arm"] & EPOCH_ARM_BITS]["experiment"] != slot
        ):
            at = np.int64(units[at]["next"]) - 1
        unit, experiment = units[at], experiments[slot]
        held = int(np.int64(unit["epoch_arm"] & EPOCH_ARM_BITS))
        has_closed = unit["epoch_arm"] > EPOCH_ARM_BITS
        if epoch_arms[held]["arm"] != arms[number] - 1 and not epoch_arms[held]["crossed"]:
            tickets = int(np.int64(epoch_arms[held]["tickets"]))
            crossed, epoch_arm_count = variation(epoch_arms, epoch_arm_count, held, tickets, 1)
            unit["epoch_arm"] += crossed - held
            experiment["crossed"] += 1
        if has_closed:
            continue
        first = find_window(windows, int(at), 0)
        window, shortest = windows[first], windows[first + experiment["spans"] - 1]
        came_earlier = arrivals[number] < arrival_of(window, experiment["window"][0])
        if is_new or ((came_earlier or row["ts"] < window["ts"]) and arrivals[number] < shortest["close_at"]):
            stop = first + experiment["spans"]
            for place in range(first, stop):
                moved[count], before[count] = place, windows[place]
                count += 1
                _move(windows[place], experiment, row["ts"], arrivals[number])
            if is_new or came_earlier:
                excuse_afresh(windows[first:stop], outages, experiments, epoch_arms, units)
            unit["ts_s"] = window["ts"] // 1_000 if window["ts"] // 1_000 <= MAX_TS_S else 0
    return epoch_arm_count, moved[:count], before[:count]


@compiled
def _move(window: Rows, experiment: Rows, ts: int, arrival_ms: int) -> None:
    window["close_at"] -= max(arrival_of(window, experiment["window"][window["span"]]) - arrival_ms, 0)
    window["ts"] = min(window["ts"], ts)
