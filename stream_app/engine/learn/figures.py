"""What can be read off an experiment's row without building its learner."""

import numpy as np

from stream_app.engine.log.cells import PARTS_OF_A_STEP
from stream_app.engine.log.rows import ExperimentRow, Figures
from stream_app.model.config import FIRST_RULES
from stream_app.model.reasons import FINAL_STATES
from stream_app.stats.arrays import Floats
from stream_app.stats.calendar_learner import CLAIMS, CalendarLearner, open_sums


def so_far_of(row: ExperimentRow) -> Floats:
    """[metric, arm]: the total over all units, open windows included."""
    steps = np.array(row.sums, float) + np.array(row.remainders, float) / PARTS_OF_A_STEP
    closed: Floats = steps / [[metric.steps_per_unit] for metric in row.config.metrics]
    if row.config.rules == FIRST_RULES:
        return closed
    return np.asarray(closed + open_sums_of(row).sum(axis=0))


def open_sums_of(row: ExperimentRow) -> Floats:
    """[segment, metric, arm]"""
    sums = open_sums(row.config, lambda name: row.statistics[name].array())
    return sums.reshape(-1, *sums.shape[-2:])


def figures_of(row: ExperimentRow) -> Figures:
    """The latest that the row has."""
    if row.fresh:
        return row.fresh
    # Whole numbers are stored in fewer bytes.
    so_far = [
        [int(x) if x.is_integer() and abs(x) < 2**53 else x for x in by_arm]
        for by_arm in so_far_of(row).tolist()
    ]
    return Figures(row.epoch_ms, row.units, so_far)


def open_units(row: ExperimentRow) -> int:
    """Those with a window that has not closed."""
    if row.state in FINAL_STATES:
        return 0
    closed = sum(row.closed)
    if isinstance(learner := row.learner(), CalendarLearner):
        closed = sum(row.units) - max(round(window.cohorts.units.sum()) for window in learner.windows)
    return sum(figures_of(row).units) - closed


def standing_of(row: ExperimentRow) -> tuple[object, ...]:
    """Whatever changes this must show at once: a command, a claim, a guardrail or the first unit."""
    commanded = row.config, row.state, row.shipped_arm, row.segment_arms, row.disabled
    claims = row.winner, row.winner_beaten, row.active, [row.statistics.get(name) for name in CLAIMS]
    return *commanded, *claims, row.tripped, row.due, row.is_deleted, any(row.units)
