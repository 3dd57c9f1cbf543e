"""The per-row work of assign. Each loop takes rows one at a time, so no result depends on batching."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream_app.engine import keys
from stream_app.engine.assign.decisions import (
    DISABLED,
    LEFT_OUT,
    NEW,
    OVERRIDE,
    REPEAT,
    SHIPPED,
    STICKY,
    STOPPED,
)
from stream_app.engine.assign.external import variation
from stream_app.engine.assign.fates import arrival_of
from stream_app.engine.assign.joins import has_closed, metric_for
from stream_app.engine.assign.prefetching import prefetch_chain, turns_ahead
from stream_app.engine.assign.tables import CLOSED_BIT, EPOCH_ARM_BITS, MAX_TS_S, SEGMENT_ROWS, Heads
from stream_app.engine.assign.targeting import NO_OVERRIDE, override_of, point_of, takes_part
from stream_app.engine.compiled import compiled, inlined
from stream_app.engine.hashing import TICKETS
from stream_app.engine.log.records import EXCLUDED, EXPOSURE_ROW, NEVER_MS, OUTCOME_ROW, RESPELT, Rows
from stream_app.engine.texts import Integers


@inlined
def _answer(
    exposure: tuple[np.uint64, Any, Any, Any, bool],
    slot: int,
    overrides: tuple[Rows, Rows],
    experiments: Rows,
    epoch_arms: Rows,
    units: Rows,
    heads: Heads,
) -> tuple[int, int]:
    """Its epoch arm and reason. `given` is 0, or an external experiment's arm plus 1."""
    (key, ticket, given, segment, is_excluded), experiment = exposure, experiments[slot]
    first_arm, reason = np.int64(experiment["first_arm"]), np.int64(experiment["reason"])
    epoch_arm = first_arm + (given - 1 if given else np.int64(experiment["fixed_arm"][segment]))
    link, forced = (
        heads[key & np.uint64(len(heads) - 1)],
        override_of(key, experiment, overrides[0], overrides[1]),
    )
    if forced != NO_OVERRIDE:
        epoch_arm, reason = first_arm + forced, np.int64(OVERRIDE)
    while link and forced == NO_OVERRIDE:
        unit = units[link - 1]
        if unit["key"] == key and epoch_arms[unit["epoch_arm"] & EPOCH_ARM_BITS]["experiment"] == slot:
            if reason != SHIPPED or not unit["epoch_arm"] & CLOSED_BIT:
                epoch_arm, reason = unit["epoch_arm"] & EPOCH_ARM_BITS, np.int64(STICKY)
            break
        link = unit["next"]
    if reason in (STICKY, OVERRIDE):
        if not epoch_arms[first_arm + epoch_arms[epoch_arm]["arm"]]["tickets"]:
            epoch_arm, reason = first_arm, np.int64(DISABLED)
    elif reason == NEW and (is_excluded or not takes_part(key, experiment)):
        reason = np.int64(LEFT_OUT)
    elif reason == NEW and not given:
        epoch_arm += segment * experiment["segment_stride"]
        if experiment["run_salt"]:
            ticket = point_of(key, experiment["run_salt"])
        while ticket >= epoch_arms[epoch_arm]["tickets"]:
            ticket -= epoch_arms[epoch_arm]["tickets"]
            epoch_arm += 1
    return int(epoch_arm), int(reason)


@compiled
def foresee(
    unit: bytes,
    given: int,
    segment: int,
    is_excluded: bool,
    slot: int,
    overrides: tuple[Rows, Rows],
    experiments: Rows,
    epoch_arms: Rows,
    units: Rows,
    heads: Heads,
) -> tuple[int, int]:
    text = np.frombuffer(unit, np.uint8)
    key = keys.shard_and_key(text, 0, len(text), 1)[1]
    ticket = int(np.int64(keys.ticket(text, 0, len(text), experiments[slot]["salt"])))
    exposure = key, ticket, given, segment, is_excluded
    return _answer(exposure, slot, overrides, experiments, epoch_arms, units, heads)


@compiled
def enrol(
    packed_rows: bytes,
    arms: bytes,
    flags: bytes,
    segments: bytes,
    overrides: tuple[Rows, Rows],
    arrivals: Integers,
    salts: NDArray[np.uint64],
    by_salt: Integers,
    experiments: Rows,
    epoch_arms: Rows,
    epoch_arm_count: int,
    units: Rows,
    heads: Heads,
    unit_count: int,
    windows: Rows,
    earliest: Integers,
    window_count: int,
) -> tuple[Integers, int, int, int, int]:
    """Each exposure's epoch arm and reason; the earliest arrival of a unit that it drew; and the new numbers
    of epoch arms, of units and of windows."""
    rows, drawn_ms = np.frombuffer(packed_rows, EXPOSURE_ROW), NEVER_MS
    answers = np.empty((len(rows), 2), np.int64)
    mask = np.uint64(len(heads) - 1)
    for number in range(len(rows)):
        near, far = turns_ahead(number, len(rows))
        prefetch_chain(units, heads, rows[near]["key"], rows[far]["key"])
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
        given = np.int64(arms[number]) if len(arms) else 0
        if (given or experiment["external_arms"]) and not (
            0 < given <= experiment["external_arms"] and row["ticket"] < TICKETS
        ):  # it was routed for a deleted experiment of this name
            answers[number, 0], answers[number, 1] = experiment["first_arm"], STOPPED
            continue
        own_segment = max(
            experiment["segments"] - 1 - (np.int64(segments[number]) if len(segments) else 0), 0
        )
        is_excluded = len(flags) > 0 and flags[number] & EXCLUDED != 0
        exposure = row["key"], np.int64(row["ticket"]), given, own_segment, is_excluded
        epoch_arm, reason = _answer(exposure, slot, overrides, experiments, epoch_arms, units, heads)
        if reason == NEW:
            if not given:
                drawn_ms = min(drawn_ms, arrivals[number])
            elif row["ticket"]:
                chance = int(np.int64(row["ticket"]))
                epoch_arm, epoch_arm_count = variation(epoch_arms, epoch_arm_count, epoch_arm, chance, 0)
            bucket = row["key"] & mask
            experiment["drawn"] = 1
            unit, ts_s = units[unit_count], row["ts"] // 1_000
            unit["key"], unit["epoch_arm"], unit["next"] = row["key"], epoch_arm, heads[bucket]
            unit["ts_s"] = ts_s if experiment["sights"] and ts_s <= MAX_TS_S else 0
            for span in range(experiment["spans"]):
                window, segment = windows[window_count], window_count // SEGMENT_ROWS
                window["close_at"] = arrivals[number] + experiment["window"][span] + experiment["grace"]
                window["ts"], window["unit"], window["span"] = row["ts"], unit_count, span
                window["segment"] = own_segment
                window["grace"], window["skew"] = experiment["grace"], experiment["skew"]
                window["delay_s"] = window["doubt_ms"] = window["retried_s"] = window["undated_s"] = 0
                earliest[segment] = min(earliest[segment], window["close_at"])
                window_count += 1
            unit_count += 1
            heads[bucket] = unit_count
        answers[number, 0], answers[number, 1] = epoch_arm, reason
    return answers, drawn_ms, epoch_arm_count, unit_count, window_count


@compiled
def hold_outcomes(
    packed_rows: bytes,
    arrivals: Integers,
    flags: bytes,
    first_place: int,
    exact_arrivals: bool,
    experiments: Rows,
    epoch_arms: Rows,
    units: Rows,
    unit_heads: Heads,
    outcomes: Rows,
    heads: Heads,
    count: int,
) -> int:
    """Keep outcomes until their windows close, and count those whose window already has."""
    rows = np.frombuffer(packed_rows, OUTCOME_ROW)
    for number in range(len(rows)):
        near, far = turns_ahead(number, len(rows))
        prefetch_chain(units, unit_heads, rows[near]["key"], rows[far]["key"])
        if arrivals[number] == REPEAT:
            continue
        row, held = rows[number], outcomes[count]
        held["key"], held["metric"], held["id"] = row["key"], row["metric"], row["id"]
        held["value"], held["ts"], held["arrival"] = row["value"], row["ts"], arrivals[number]
        held["place"], held["exact_arrival"] = first_place + number, exact_arrivals
        held["flags"] = flags[number] if len(flags) else 0
        held["matched"] = held["flags"] & RESPELT != 0  # a copy is not expected to find a unit
        bucket = row["key"] & np.uint64(len(heads) - 1)
        held["next"] = heads[bucket]
        count += 1
        heads[bucket] = count
        link = unit_heads[row["key"] & np.uint64(len(unit_heads) - 1)]
        while link:
            unit = units[link - 1]
            if unit["key"] == row["key"] and unit["epoch_arm"] > EPOCH_ARM_BITS:
                draw = epoch_arms[unit["epoch_arm"] & EPOCH_ARM_BITS]
                experiment = experiments[draw["experiment"]]
                metric = metric_for(draw, experiment, row["metric"])
                if metric >= 0 and has_closed(unit, experiment, metric):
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
def draws_of(windows: Rows, closing: bool, experiments: Rows, epoch_arms: Rows, units: Rows) -> Integers:
    """Three lists: each window's epoch arm, its experiment, and when its unit arrived."""
    draws = np.empty((3, len(windows)), np.int64)
    for number in range(len(windows)):
        window = windows[number]
        unit = units[window["unit"]]
        if closing:
            unit["epoch_arm"] |= CLOSED_BIT >> window["span"]
        epoch_arm = unit["epoch_arm"] & EPOCH_ARM_BITS
        slot = epoch_arms[epoch_arm]["experiment"]
        draws[0, number], draws[1, number] = epoch_arm, slot
        draws[2, number] = arrival_of(window, experiments[slot]["window"][window["span"]])
    return draws
