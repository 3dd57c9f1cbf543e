"""The even split."""

import numpy as np

from stream_app.stats.arrays import Floats
from stream_app.stats.contest import Contest
from stream_app.stats.evidence import Evidence
from stream_app.stats.policies.base import Policy


class Uniform(Policy):
    """A classic A/B test."""

    def shares(self, evidence: Evidence, contest: Contest) -> Floats:
        return np.full(evidence.counts.shape, 1 / evidence.arms)
