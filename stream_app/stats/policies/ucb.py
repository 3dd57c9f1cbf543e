"""Upper confidence bounds."""

import numpy as np

from stream_app.stats.arrays import Floats, highest
from stream_app.stats.contest import Contest
from stream_app.stats.evidence import Evidence
from stream_app.stats.policies.base import Policy


class Ucb(Policy):
    """UCB1 (Auer, Cesa-Bianchi and Fischer 2002): untried arms, then the top mean + sqrt(2 log N / n)."""

    def shares(self, evidence: Evidence, contest: Contest) -> Floats:
        horizon = np.maximum(evidence.units, self.settings.planned_units or 1)
        bonus = np.sqrt(2 * np.log(horizon) / np.maximum(evidence.counts, 1))
        return highest(np.where(evidence.counts > 0, evidence.rewards() + bonus, np.inf))
