"""A fixed split."""

import numpy as np

from stream_app.stats.arrays import Bools, Floats
from stream_app.stats.contest import Contest
from stream_app.stats.evidence import Evidence
from stream_app.stats.policies.base import Policy


class Uniform(Policy):
    """A classic A/B test: even, or by the weights."""

    def shares(self, evidence: Evidence, contest: Contest) -> Floats:
        return np.full(evidence.counts.shape, self.settings.weights or 1 / evidence.arms)

    def allocate(self, evidence: Evidence, contest: Contest) -> tuple[Floats, Bools]:
        return self.shares(evidence, contest), contest.active
