"""Epsilon-greedy."""

import numpy as np

from stream_app.stats.arrays import Bools, Floats, highest
from stream_app.stats.contest import Contest
from stream_app.stats.evidence import Evidence
from stream_app.stats.policies.base import Policy

EPSILON = 0.1


class EpsilonGreedy(Policy):
    """A tenth of the traffic is split evenly. The rest goes to untried arms, then to the best mean."""

    def shares(self, evidence: Evidence, contest: Contest) -> Floats:
        greedy = highest(np.where(evidence.counts > 0, evidence.rewards(), np.inf))
        return EPSILON / evidence.arms + (1 - EPSILON) * greedy

    def allocate(self, evidence: Evidence, contest: Contest) -> tuple[Floats, Bools]:
        # Epsilon is a floor already.
        return self.shares(evidence, contest), contest.active
