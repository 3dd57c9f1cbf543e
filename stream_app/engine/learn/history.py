"""A bounded sketch of how an experiment went, kept in its row."""

import numpy as np

from stream_app.engine.log.rows import ExperimentRow, HistoryPoint
from stream_app.stats.learner import Learner

MAX_POINTS = 40
GROWTH_BETWEEN_POINTS = 1.05


def history_point(row: ExperimentRow, learner: Learner, at_ms: int) -> HistoryPoint:
    against_control = [column[0, :, 0] for column in learner.effects()]
    columns = np.array([row.closed, row.split(), *against_control], "<f4")
    return HistoryPoint(at_ms, sum(row.closed), columns.tobytes())


def widen_history(row: ExperimentRow) -> None:
    """For arms that were appended since its points."""
    for point in row.history:
        columns = point.columns()
        added = np.tile([[0], [0], [np.nan], [np.nan], [np.nan]], len(row.config.arms) - columns.shape[1])
        point.packed = np.hstack([columns, added]).astype("<f4").tobytes()


def extend_history(row: ExperimentRow, learner: Learner, at_ms: int) -> None:
    history = row.history
    if history and sum(row.closed) <= history[-1].closed * GROWTH_BETWEEN_POINTS:
        return
    history.append(history_point(row, learner, at_ms))
    if len(history) > MAX_POINTS:
        # Spacing by the square root keeps detail early on, when estimates move fastest.
        places = np.sqrt([moment.closed for moment in history])
        del history[1 + int((places[2:] - places[:-2]).argmin())]
