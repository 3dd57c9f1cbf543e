"""The per-row work of assign. Each loop takes rows one at a time, so no result depends on batching.

numba caches by this file's date: after changing a constant that it imports, save this file again.
"""

import numpy as np
from numpy.typing import NDArray

from stream_app.engine.assign.decisions import NEW, REPEAT, STICKY
from stream_app.engine.assign.tables import CLOSED_BIT, EPOCH_ARM_BITS, SEGMENT_ROWS
from stream_app.engine.compiled import compiled
from stream_app.engine.log.records import NEVER_MS, Rows
from stream_app.engine.texts import Integers

Heads = NDArray[np.uint32]


@compiled
def enrol(
    rows: Rows,
    arrivals: Integers,
    salts: NDArray[np.uint64],
    by_salt: Integers,
    experiments: Rows,
    epoch_arms: Rows,
    units: Rows,
    heads: Heads,
    unit_count: int,
    windows: Rows,
    earliest: Integers,
    window_count: int,
) -> tuple[Integers, int]:
    """Each exposure's epoch arm and reason, and how many units were added."""
    answers = np.empty((len(rows), 2), np.int64)
    mask = np.uint64(len(heads) - 1)
    added = 0
    # Look-ups that do not wait for each other bring the rows into the cache many at a time.
    for number in range(len(rows)):
        answers[number, 0] = units[max(heads[rows[number]["key"] & mask], 1) - 1]["next"]
    for number in range(len(rows)):
        row = rows[number]
        if arrivals[number] == REPEAT:
            answers[number, 0], answers[number, 1] = 0, REPEAT
            continue
        low, high = 0, len(salts)
        while low < high:
            middle = (low + high) >> 1
            low, high = (middle + 1, high) if salts[middle] < row["salt"] else (low, middle)
        if low == len(salts) or salts[low] != row["salt"]:
            raise KeyError
        slot = by_salt[low]
        experiment = experiments[slot]
        epoch_arm, reason = (
            experiment["first_arm"] + experiment["fixed_arm"],
            np.int64(experiment["reason"]),
        )
        bucket = row["key"] & mask
        link = heads[bucket]
        while link:
            unit = units[link - 1]
            if (
                unit["key"] == row["key"]
                and epoch_arms[unit["epoch_arm"] & EPOCH_ARM_BITS]["experiment"] == slot
            ):
                epoch_arm, reason = unit["epoch_arm"] & EPOCH_ARM_BITS, np.int64(STICKY)
                break
            link = unit["next"]
        if reason == NEW:
            ticket = np.int64(row["ticket"]) - epoch_arms[epoch_arm]["tickets"]
            while ticket >= 0:
                epoch_arm += 1
                ticket -= epoch_arms[epoch_arm]["tickets"]
            experiment["drawn"] = 1
            unit = units[unit_count + added]
            unit["key"], unit["epoch_arm"], unit["next"] = row["key"], epoch_arm, heads[bucket]
            heads[bucket] = unit_count + added + 1
            window = windows[window_count + added]
            window["close_at"] = arrivals[number] + experiment["window"] + experiment["grace"]
            window["ts"], window["unit"], window["grace"] = row["ts"], unit_count + added, experiment["grace"]
            segment = (window_count + added) // SEGMENT_ROWS
            earliest[segment] = min(earliest[segment], window["close_at"])
            added += 1
        answers[number, 0], answers[number, 1] = epoch_arm, reason
    return answers, added


@compiled
def _metric_index(experiment: Rows, metric: np.uint64) -> int:
    for index in range(experiment["metrics"]):
        if experiment["metric"][index] == metric:
            return index
    return -1


@compiled
def hold_outcomes(
    rows: Rows,
    arrivals: Integers,
    first_place: int,
    experiments: Rows,
    epoch_arms: Rows,
    units: Rows,
    unit_heads: Heads,
    outcomes: Rows,
    heads: Heads,
    count: int,
) -> int:
    """Keep outcomes until their windows close, and count those whose window already has."""
    for number in range(len(rows)):
        if arrivals[number] == REPEAT:
            continue
        row, held = rows[number], outcomes[count]
        held["key"], held["metric"], held["id"] = row["key"], row["metric"], row["id"]
        held["value"], held["ts"], held["arrival"] = row["value"], row["ts"], arrivals[number]
        held["place"], held["matched"] = first_place + number, 0
        bucket = row["key"] & np.uint64(len(heads) - 1)
        held["next"] = heads[bucket]
        count += 1
        heads[bucket] = count
        link = unit_heads[row["key"] & np.uint64(len(unit_heads) - 1)]
        while link:
            unit = units[link - 1]
            if unit["key"] == row["key"] and unit["epoch_arm"] & CLOSED_BIT:
                experiment = experiments[epoch_arms[unit["epoch_arm"] & EPOCH_ARM_BITS]["experiment"]]
                if _metric_index(experiment, row["metric"]) >= 0:
                    experiment["late"] += 1
                    held["matched"] = 1
            link = unit["next"]
    return count


@compiled
def take_due(windows: Rows, earliest: Integers, watermark_ms: int, due: Rows) -> int:
    """Move windows that the watermark has passed into `due`, as many as fit, in order of enrolment."""
    count = 0
    for segment in range(len(earliest)):
        if earliest[segment] > watermark_ms:
            continue
        if count + SEGMENT_ROWS > len(due):
            break
        earliest[segment] = NEVER_MS
        for number in range(segment * SEGMENT_ROWS, min((segment + 1) * SEGMENT_ROWS, len(windows))):
            if windows[number]["close_at"] <= watermark_ms:
                due[count] = windows[number]
                windows[number]["close_at"] = NEVER_MS
                count += 1
            earliest[segment] = min(earliest[segment], windows[number]["close_at"])
    return count


@compiled
def close_and_join(
    due: Rows, experiments: Rows, epoch_arms: Rows, units: Rows, outcomes: Rows, heads: Heads, pairs: Integers
) -> tuple[Integers, int]:
    """Close units, and pair each with the outcomes that waited for it or came after it.

    Returns each unit's epoch arm and the number of pairs (unit, metric, outcome). If that is more than
    `pairs` holds, call again with more room.
    """
    closed = np.empty(len(due), np.int64)
    count = 0
    for number in range(len(due)):
        window = due[number]
        unit = units[window["unit"]]
        unit["epoch_arm"] |= CLOSED_BIT
        closed[number] = unit["epoch_arm"] & EPOCH_ARM_BITS
        experiment = experiments[epoch_arms[closed[number]]["experiment"]]
        waiting_since = window["close_at"] - experiment["window"] - 2 * np.int64(window["grace"])
        link = heads[unit["key"] & np.uint64(len(heads) - 1)]
        while link:
            outcome = outcomes[link - 1]
            if outcome["key"] == unit["key"] and outcome["arrival"] >= waiting_since:
                metric = _metric_index(experiment, outcome["metric"])
                if metric >= 0:
                    outcome["matched"] = 1
                    if count < len(pairs):
                        pairs[count, 0], pairs[count, 1], pairs[count, 2] = number, metric, link - 1
                    count += 1
            link = outcome["next"]
    return closed, count


@compiled
def still_needed(
    outcomes: Rows, waiting_since_ms: int, experiments: Rows, epoch_arms: Rows, units: Rows, heads: Heads
) -> NDArray[np.bool_]:
    """Whether each outcome may yet meet its exposure, or has an open window that could count it."""
    needed = np.empty(len(outcomes), np.bool_)
    for number in range(len(outcomes)):
        outcome = outcomes[number]
        needed[number] = outcome["arrival"] >= waiting_since_ms
        link = heads[outcome["key"] & np.uint64(len(heads) - 1)]
        while not needed[number] and link:
            unit = units[link - 1]
            if unit["key"] == outcome["key"] and not unit["epoch_arm"] & CLOSED_BIT:
                experiment = experiments[epoch_arms[unit["epoch_arm"]]["experiment"]]
                needed[number] = _metric_index(experiment, outcome["metric"]) >= 0
            link = unit["next"]
    return needed
