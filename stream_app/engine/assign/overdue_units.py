"""Counts the external units whose exposures came after outcomes of their time had stopped waiting.

An old `ts` alone is no sign of a loss, since history may come together with its outcomes.
"""

import numpy as np

from stream_app.engine.assign.decisions import NEW
from stream_app.engine.assign.state import ShardState
from stream_app.engine.log.records import Exposures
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


def count(state: ShardState, block: Exposures, answers: Integers) -> None:
    experiments, is_new = state.experiments.rows, answers[:, 1] == NEW
    slots = state.epoch_arms.rows["experiment"][answers[is_new, 0]]
    is_overdue = block.rows["ts"][is_new] <= experiments["expired_ts"][slots]
    experiments["overdue"] += np.bincount(slots[is_overdue], minlength=len(experiments))
