"""A bounded sketch of how an experiment went, kept in its standing."""

import numpy as np

from stream_app.engine.hashing import TICKETS
from stream_app.engine.standing import Moment, Standing
from stream_app.stats.learner import Learner

MAX_MOMENTS = 40
GROWTH_BETWEEN_MOMENTS = 1.05


def moment_of(standing: Standing, learner: Learner, at_ms: int) -> Moment:
    against_control = [column[0, :, 0] for column in learner.effects()]
    columns = np.array([standing.closed, np.divide(standing.tickets, TICKETS), *against_control], "<f4")
    return Moment(at_ms, sum(standing.closed), columns.tobytes())


def extend_history(standing: Standing, learner: Learner, at_ms: int) -> None:
    history = standing.history
    if history and sum(standing.closed) <= history[-1].closed * GROWTH_BETWEEN_MOMENTS:
        return
    history.append(moment_of(standing, learner, at_ms))
    if len(history) > MAX_MOMENTS:
        # Spacing by the square root keeps detail early on, when estimates move fastest.
        places = np.sqrt([moment.closed for moment in history])
        del history[1 + int((places[2:] - places[:-2]).argmin())]
