"""Frees the outcomes and totals that nothing can count any more."""

import numpy as np
from numpy.typing import NDArray

from stream_app.engine.assign.decisions import STOPPED
from stream_app.engine.assign.joins import has_closed, metric_for
from stream_app.engine.assign.overdue_units import note_expired
from stream_app.engine.assign.prefetching import prefetch_chain, turns_ahead
from stream_app.engine.assign.sightings import total_key
from stream_app.engine.assign.state import ShardState
from stream_app.engine.assign.tables import CLOSED_BIT, EPOCH_ARM_BITS, Heads
from stream_app.engine.compiled import compiled
from stream_app.engine.log.records import NEVER_MS, Rows
from stream_app.engine.texts import Integers

MIN_SWEEP_ROWS = 4_096


def sweep(state: ShardState, by_metric: bool) -> Rows:
    """Returns the metrics of the outcomes that found no unit."""
    header, outcomes, now_ms = state.header, state.outcomes, state.header.watermark_ms
    # A sweep visits every row, so it waits for twice the rows, or for a millisecond a row.
    grown = outcomes.size >= max(2 * header.swept_rows, MIN_SWEEP_ROWS)
    if not outcomes.size or not (grown or now_ms - header.swept_at_ms >= outcomes.size):
        return outcomes.rows["metric"][:0]
    note_expired(state)
    stores = state.experiments.rows, state.epoch_arms.store, state.units.store, state.units.heads
    needed = _still_needed(outcomes.rows, *_waiting_since(state, by_metric), *stores)
    in_use = _totals_in_use(state.totals.rows, now_ms, *stores)
    unmatched: Rows = outcomes.rows["metric"][~needed & (outcomes.rows["matched"] == 0)]
    for table, keep in ((outcomes, needed), (state.totals, in_use)):
        if not keep.all():
            table.keep(keep)
    header.swept_at_ms, header.swept_rows, header.sighted_outcomes = now_ms, outcomes.size, outcomes.size
    return unmatched


def _waiting_since(state: ShardState, by_metric: bool) -> tuple[NDArray[np.uint64], Integers]:
    """Metrics in order, and for each the earliest arrival that an exposure to come can still meet.

    The columns are for a producer's stamp and for an exact arrival. The last row is for all other metrics.
    """
    experiments = state.experiments.rows
    live = np.flatnonzero(experiments["reason"] < STOPPED)
    grace_ms, skew_ms = (
        np.maximum(experiments["grace"], experiments["least_wait"])[live],
        experiments["skew"][live],
    )
    keys = np.hstack([experiments["metric"][live], experiments["own_metric"][live]])
    patience_ms = np.stack([np.maximum(grace_ms, skew_ms), grace_ms], axis=1)
    if not by_metric:
        return np.zeros(0, np.uint64), state.header.watermark_ms - patience_ms.max(0, initial=0)[None]
    metrics, places = np.unique(keys[keys != 0], return_inverse=True)
    since_ms = np.full((len(metrics) + 1, 2), NEVER_MS)
    np.minimum.at(since_ms, places, state.header.exposed_ms - patience_ms[keys.nonzero()[0]])
    return metrics, since_ms


@compiled
def _still_needed(
    outcomes: Rows,
    metrics: NDArray[np.uint64],
    waiting_since_ms: Integers,
    experiments: Rows,
    epoch_arms: Rows,
    units: Rows,
    heads: Heads,
) -> NDArray[np.bool_]:
    """Whether each outcome may yet meet its exposure, or has an open window that could count it."""
    needed = np.empty(len(outcomes), np.bool_)
    for number in range(len(outcomes)):
        near, far = turns_ahead(number, len(outcomes))
        prefetch_chain(units, heads, outcomes[near]["key"], outcomes[far]["key"])
        outcome = outcomes[number]
        place = int(np.searchsorted(metrics, outcome["metric"]))
        if place < len(metrics) and metrics[place] != outcome["metric"]:
            place = len(metrics)
        needed[number] = outcome["arrival"] >= waiting_since_ms[place, outcome["exact_arrival"]]
        link = heads[outcome["key"] & np.uint64(len(heads) - 1)]
        while not needed[number] and link:
            unit = units[link - 1]
            if unit["key"] == outcome["key"] and not unit["epoch_arm"] & CLOSED_BIT:
                draw = epoch_arms[unit["epoch_arm"] & EPOCH_ARM_BITS]
                experiment = experiments[draw["experiment"]]
                metric = metric_for(draw, experiment, outcome["metric"])
                needed[number] = metric >= 0 and not has_closed(unit, experiment, metric)
            link = unit["next"]
    return needed


@compiled
def _totals_in_use(
    totals: Rows, now_ms: int, experiments: Rows, epoch_arms: Rows, units: Rows, heads: Heads
) -> Rows:
    """One that is past its time may be of a window that has been lengthened since."""
    in_use = np.empty(len(totals), np.bool_)
    for number in range(len(totals)):
        total = totals[number]
        in_use[number] = total["close_at"] > now_ms
        if in_use[number]:
            continue
        slot, metric = int(np.int64(total["experiment"])), int(np.int64(total["metric"]))
        key = total_key(total["key"], slot, metric)  # it is its own inverse
        link = heads[key & np.uint64(len(heads) - 1)]
        while link:
            unit = units[link - 1]
            if unit["key"] == key and epoch_arms[unit["epoch_arm"] & EPOCH_ARM_BITS]["experiment"] == slot:
                in_use[number] = not has_closed(unit, experiments[slot], metric)
                break
            link = unit["next"]
    return in_use
