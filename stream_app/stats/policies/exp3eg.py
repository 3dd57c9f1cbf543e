"""The default policy."""

import numpy as np

from stream_app.stats.arrays import Floats, normalised
from stream_app.stats.contest import Contest
from stream_app.stats.evidence import Evidence
from stream_app.stats.policies.base import Policy


class Exp3eg(Policy):
    """EXP3EG (Simchi-Levi and Wang 2023) with an elimination threshold measured from the data."""

    def shares(self, evidence: Evidence, contest: Contest) -> Floats:
        deficit = contest.deficit - contest.deficit.min(axis=-1, keepdims=True)
        return normalised(np.exp(-2 * deficit) * contest.active)
