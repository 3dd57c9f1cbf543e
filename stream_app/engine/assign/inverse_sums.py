"""The sums of an external experiment's tallies, in which each unit is divided by its own propensity."""

import numpy as np

from stream_app.engine.assign.attribution import Rewards
from stream_app.engine.hashing import TICKETS
from stream_app.engine.log.records import Rows
from stream_app.engine.texts import Integers
from stream_app.stats.external import LEAST, RRVV, RV, RVV, VV, V, rows_of


class InverseSums:
    """They are added in the order of the units, so they are the same on any machine."""

    def __init__(self, cell: Integers, tickets: Rows, cells: int, metrics: int) -> None:
        """`cell` and `tickets` are by unit. A cell is one arm of one tally."""
        self._cell, self._inverse, self._has_rewards = cell, TICKETS / tickets, metrics > 0
        self._sums = np.zeros((len(rows_of(range(metrics))), cells))
        self._sums[V] = np.bincount(cell, self._inverse, cells)
        self._sums[VV] = np.bincount(cell, self._inverse**2, cells)
        self._sums[LEAST], self._least_of_other = 1, np.ones(cells)
        np.minimum.at(self._sums[LEAST], cell, tickets / TICKETS)
        np.minimum.at(self._least_of_other, cell, (TICKETS - tickets) / TICKETS)

    def add(self, rewards: Rewards) -> None:
        inverse, cell = self._inverse[rewards.unit], self._cell[rewards.unit]
        weighted = rewards.values * inverse
        for rows, amounts in ((RV, weighted), (RVV, weighted * inverse), (RRVV, weighted * weighted)):
            np.add.at(self._sums[rows], (rewards.metric, cell), amounts)

    def packed(self, first: int, arms: int, metrics: list[int]) -> bytes:
        own = self._sums[rows_of(metrics if self._has_rewards else []), first : first + arms]
        if arms == 2:
            own[LEAST] = np.minimum(own[LEAST], self._least_of_other[first : first + 2][::-1])
        return own.astype("<f8").tobytes()
