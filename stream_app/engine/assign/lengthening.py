"""Gives open windows back the time that armstream itself took: by a late decision, or by an outage."""

import numpy as np

from stream_app.engine.assign.fates import added_s, arrival_of, decided_from
from stream_app.engine.assign.joins import find_window
from stream_app.engine.assign.state import ShardState
from stream_app.engine.assign.tables import EPOCH_ARM_BITS, MAX_TS_S
from stream_app.engine.compiled import compiled, inlined
from stream_app.engine.log.records import MIN_DELAY_MS, NEVER_MS, Delayed, Outage, Rows
from stream_app.engine.log.snapshots import ShardHeader

MAX_DOUBT_MS = 2**32 - 1


def await_confirmation(state: ShardState, position: int, first_unit: int, arrival_ms: int) -> None:
    """The block at `position` drew the units from `first_unit` on."""
    row = position + state.header.id_offset, first_unit, state.units.size, arrival_ms
    state.unconfirmed.add(row)


def confirm(state: ShardState, published: int) -> None:
    if len(confirmed := _blocks(state, 0, published)):
        state.unconfirmed.replace(state.unconfirmed.rows[len(confirmed) :].copy())


def earliest_unconfirmed_ms(state: ShardState, first_position: int = 0) -> int:
    blocks = state.unconfirmed
    return _earliest_ms(blocks.store, blocks.size, _first_place(state, first_position))


def renumber(state: ShardState, kept_units: Rows) -> None:
    blocks, kept_before = state.unconfirmed.rows, np.append(0, kept_units.cumsum())
    for column in ("first_unit", "stop_unit"):
        blocks[column] = kept_before[blocks[column]]


def delay(state: ShardState, record: Delayed) -> None:
    blocks, windows = _blocks(state, record.first, record.stop), state.windows
    if not len(blocks):
        return
    first = find_window(windows.rows, int(blocks["first_unit"][0]), 0)
    stop = find_window(windows.rows, int(blocks["stop_unit"][-1]), 0)
    _delay(windows.rows[first:stop], record.since_ms, record.until_ms, *_stores(state))
    windows.index_rows(first, stop)


def excuse(state: ShardState, outage: Outage) -> None:
    header = state.header
    # A watermark shows that some worker was there, whichever others were not.
    since_ms = max(outage.since_ms or header.heard_ms, header.declared_at_ms, header.excused_until_ms)
    header.excused_until_ms = max(header.excused_until_ms, outage.until_ms)
    _excuse(state.windows.rows, since_ms, outage.until_ms, *_stores(state))
    state.windows.index()
    # Before the very first start, nobody was kept waiting.
    if since_ms and outage.until_ms - since_ms >= MIN_DELAY_MS:
        state.outages.add((since_ms, outage.until_ms))


def pass_outages(state: ShardState) -> None:
    outages = state.outages
    if outages.size and outages.rows["until"][0] <= state.header.watermark_ms:
        outages.keep(outages.rows["until"] > state.header.watermark_ms)


def warm_up() -> None:
    """Compiles the loops, or loads them from numba's cache, before any event waits for them."""
    state = ShardState(ShardHeader(0))
    earliest_unconfirmed_ms(state)
    for loop in (_delay, _excuse):
        loop(state.windows.rows, 0, 0, *_stores(state))


def _blocks(state: ShardState, first_position: int, stop_position: int) -> Rows:
    blocks, offset = state.unconfirmed.rows, state.header.id_offset
    first, stop = blocks["place"].searchsorted([_first_place(state, first_position), stop_position + offset])
    return blocks[first:stop]


def _first_place(state: ShardState, position: int) -> int:
    """A restored shard's positions start afresh, and inherited blocks count as before them all."""
    return position + state.header.id_offset if position else -NEVER_MS


@compiled
def _earliest_ms(blocks: Rows, count: int, first_place: int) -> int:
    earliest_ms = NEVER_MS
    while count and blocks[count - 1]["place"] >= first_place:
        count -= 1
        earliest_ms = min(earliest_ms, blocks[count]["arrival"])
    return earliest_ms


def _stores(state: ShardState) -> tuple[Rows, Rows, Rows]:
    return state.experiments.store, state.epoch_arms.store, state.units.store


@compiled
def _whole_seconds(span_ms: int) -> int:
    return 0 if span_ms < MIN_DELAY_MS else (span_ms + 999) // 1_000


@inlined
def _experiment_of(window: Rows, experiments: Rows, epoch_arms: Rows, units: Rows) -> Rows:
    experiment: Rows = experiments[
        epoch_arms[units[window["unit"]]["epoch_arm"] & EPOCH_ARM_BITS]["experiment"]
    ]
    return experiment


@compiled
def _delay(
    windows: Rows, since_ms: int, until_ms: int, experiments: Rows, epoch_arms: Rows, units: Rows
) -> None:
    for number in range(len(windows)):
        window = windows[number]
        if window["close_at"] == NEVER_MS:
            continue
        experiment = _experiment_of(window, experiments, epoch_arms, units)
        if experiment["external_arms"]:  # nobody waited for its decision
            continue
        window_ms = experiment["window"][window["span"]]
        arrival_ms, added_before_s = arrival_of(window, window_ms), added_s(window)
        delay_s = _whole_seconds(until_ms - arrival_ms)
        if not delay_s:
            continue
        from_ms = min(since_ms, decided_from(window, window_ms)) if window["delay_s"] else since_ms
        delay_s = max(delay_s, int(np.int64(window["delay_s"])))
        window["delay_s"] = delay_s
        window["doubt_ms"] = min(arrival_ms + delay_s * 1_000 - from_ms, MAX_DOUBT_MS)
        window["close_at"] += (added_s(window) - added_before_s) * 1_000
        unit, ts_s = units[window["unit"]], window["ts"] // 1_000 + delay_s
        unit["ts_s"] = ts_s if unit["ts_s"] and ts_s <= MAX_TS_S else 0


@compiled
def excuse_afresh(windows: Rows, outages: Rows, experiments: Rows, epoch_arms: Rows, units: Rows) -> None:
    """For an external unit whose exposure is read after outages that it had to wait out.

    No delay makes up for those, and its outcomes were refused all the same.
    """
    for number in range(len(windows)):
        window = windows[number]
        window["close_at"] -= added_s(window) * 1_000
        window["retried_s"] = window["undated_s"] = 0
    for number in range(len(outages)):
        _excuse(windows, outages[number]["since"], outages[number]["until"], experiments, epoch_arms, units)


@compiled
def _excuse(
    windows: Rows, since_ms: int, until_ms: int, experiments: Rows, epoch_arms: Rows, units: Rows
) -> None:
    for number in range(len(windows)):
        window = windows[number]
        if not since_ms < window["close_at"] < NEVER_MS:
            continue
        window_ms = _experiment_of(window, experiments, epoch_arms, units)["window"][window["span"]]
        delay_s = int(np.int64(window["delay_s"]))
        lost_s = _whole_seconds(until_ms - max(since_ms, arrival_of(window, window_ms) + delay_s * 1_000))
        if not lost_s:
            continue
        # An outage in the grace delays only outcomes that had happened, and those need their own `ts`.
        longer_s = max(delay_s, int(np.int64(window["undated_s"])))
        if since_ms < window["ts"] + window_ms + longer_s * 1_000:
            window["undated_s"] = longer_s + lost_s
        window["retried_s"] = added_s(window) + lost_s
        window["close_at"] += lost_s * 1_000
