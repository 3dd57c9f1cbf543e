"""Counts the external units whose exposures came after outcomes of their time had stopped waiting.

An old `ts` alone is no sign of a loss, since history may come together with its outcomes.
"""

import numpy as np

from stream_app.engine.assign.decisions import NEW
from stream_app.engine.assign.joins import metric_id
from stream_app.engine.assign.state import ShardState
from stream_app.engine.assign.tables import Heads
from stream_app.engine.compiled import compiled
from stream_app.engine.log.records import Exposures, Rows
from stream_app.engine.texts import Integers


def note_expired(state: ShardState) -> None:
    """Call it before outcomes are freed. One that another experiment holds has stopped waiting too."""
    experiments, outcomes = state.experiments.rows, state.outcomes.rows
    for slot in np.flatnonzero((experiments["external_arms"] > 0) & (experiments["ended"] == 0)).tolist():
        row = experiments[slot]
        since_ms = state.header.exposed_ms - max(row["grace"], row["least_wait"])
        keys = np.append(row["metric"][: row["metrics"]], row["own_metric"][: row["metrics"]])
        expired = (outcomes["arrival"] < since_ms) & np.isin(outcomes["metric"], keys)
        times = np.minimum(outcomes["ts"], outcomes["arrival"])  # a sender's clock may be years ahead
        row["expired_ts"] = times.max(where=expired, initial=row["expired_ts"])


def count(state: ShardState, block: Exposures, arrivals: Integers, answers: Integers) -> None:
    stores = state.experiments.store, state.epoch_arms.store, state.outcomes.store, state.outcomes.heads
    _count(block.rows, arrivals, answers, *stores)


@compiled
def _count(
    rows: Rows,
    arrivals: Integers,
    answers: Integers,
    experiments: Rows,
    epoch_arms: Rows,
    outcomes: Rows,
    heads: Heads,
) -> None:
    """Sweeps can be minutes apart, so it first looks for expired outcomes of the late units themselves."""
    new = np.flatnonzero(answers[:, 1] == NEW)
    for number in new:
        row, experiment = rows[number], experiments[epoch_arms[answers[number, 0]]["experiment"]]
        since_ms = arrivals[number] - max(experiment["grace"], experiment["least_wait"])
        if not experiment["external_arms"] or row["ts"] >= since_ms:
            continue
        link = heads[row["key"] & np.uint64(len(heads) - 1)]
        while link:
            outcome = outcomes[link - 1]
            is_own = outcome["key"] == row["key"] and metric_id(experiment, outcome["metric"]) >= 0
            if is_own and outcome["arrival"] < since_ms:
                ts = min(outcome["ts"], outcome["arrival"])
                experiment["expired_ts"] = max(experiment["expired_ts"], ts)
            link = outcome["next"]
    for number in new:
        experiment = experiments[epoch_arms[answers[number, 0]]["experiment"]]
        experiment["overdue"] += rows[number]["ts"] <= experiment["expired_ts"]
