"""Makes room in a shard's tables for the arms and the lengths of window that an experiment has gained.

Afterwards they look as if it had always had them, so nothing else need know.
"""

import numpy as np

from stream_app.engine.assign.designs import spans_of
from stream_app.engine.assign.state import ShardState
from stream_app.engine.assign.tables import CLOSED_BIT, EPOCH_ARM_BITS
from stream_app.engine.log.records import NEVER_MS
from stream_app.model.config import ExperimentConfig


def grow(state: ShardState, slot: int, old: ExperimentConfig, new: ExperimentConfig) -> None:
    if len(new.arms) > len(old.arms):
        _add_arms(state, slot, len(old.arms), len(new.arms))
    before, after = ([length_ms for length_ms, _ in spans_of(config)] for config in (old, new))
    if before != after:
        _add_spans(state, slot, before, after)


def _add_arms(state: ShardState, slot: int, had: int, has: int) -> None:
    """To each past epoch, with no tickets."""
    rows = state.epoch_arms.rows
    is_last = (rows["experiment"] == slot) & (rows["original"] == 0) & (rows["arm"] == had - 1)
    extra = is_last * (has - had)
    moved_by = (extra.cumsum() - extra).astype(np.uint32)
    units, experiments, originals = state.units.rows, state.experiments.rows, rows["original"]
    units["epoch_arm"] += moved_by[units["epoch_arm"] & EPOCH_ARM_BITS]
    experiments["first_arm"] += moved_by[experiments["first_arm"]]
    originals[originals > 0] += moved_by[originals[originals > 0] - 1]
    grown = rows.repeat(1 + extra)
    added = (np.flatnonzero(is_last) + moved_by[is_last])[:, None] + np.arange(1, has - had + 1)
    grown["arm"][added], grown["tickets"][added] = np.arange(had, has), 0
    state.epoch_arms.replace(grown)


def _add_spans(state: ShardState, slot: int, before: list[int], after: list[int]) -> None:
    """An open unit gets a window of each new length, in which nothing will count."""
    units, windows = state.units.rows, state.windows.rows
    is_own = state.epoch_arms.rows["experiment"][units["epoch_arm"] & EPOCH_ARM_BITS] == slot
    held = units["epoch_arm"][is_own]
    bits = held & EPOCH_ARM_BITS
    for span, length_ms in enumerate(after):
        was = before.index(length_ms) if length_ms in before else 0
        bits |= ((held & (CLOSED_BIT >> was)) != 0) * np.uint32(CLOSED_BIT >> span)
    units["epoch_arm"][is_own] = bits

    windows = windows.compress(windows["close_at"] != NEVER_MS)
    own = is_own[windows["unit"]]
    longest, parts = windows.compress(own & (windows["span"] == 0)), [windows]
    places = np.array([after.index(length_ms) for length_ms in before])
    windows["span"][own] = places[windows["span"][own]]
    for length_ms in sorted(set(after) - set(before)):
        parts.append(longest.copy())
        parts[-1]["span"] = after.index(length_ms)
        parts[-1]["close_at"] += length_ms - before[0]
    windows = np.concatenate(parts)
    state.windows.replace(windows.take(np.lexsort((windows["span"], windows["unit"]))))
    state.header.closed_windows = 0

    closed = state.experiments.rows["closed"][slot]
    counts, closed[:] = closed[: len(before)].copy(), 0
    closed[places] = counts
