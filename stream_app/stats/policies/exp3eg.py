"""The default policy."""

import numpy as np

from stream_app.stats.arrays import Floats, normalised
from stream_app.stats.contest import Contest
from stream_app.stats.evidence import Evidence
from stream_app.stats.policies.base import Policy


class Exp3eg(Policy):
    """EXP3EG (Simchi-Levi and Wang 2023) with an elimination threshold measured from the data.

    It keeps the paper's exponential weights, elimination and decaying floor. docs/methods.md gives the
    reasons for the rest, and docs/results.md what each part gains.
    """

    steers = True
    focus = 4.0  # how fast a challenger's weight falls as it trails the runner-up
    boldness = 1.0  # how fast the leader's weight grows with its lead
    thin_share = 0.6  # an arm with less than this share of the second busiest arm's units is thin
    top_up = 0.6  # what a thin arm gets on top of the floor, in floors

    def shares(self, evidence: Evidence, contest: Contest) -> Floats:
        racing = self._race(contest)
        # The worst pair's error is set by the thinnest arms, so that is where exploration buys the most.
        thin = evidence.counts < self.thin_share * np.sort(evidence.counts, axis=-1)[..., -2:-1]
        floor = self.settings.floor(evidence.units)
        spare = np.maximum(1 - evidence.arms * floor, 1e-9)
        extra = thin * np.minimum(self.top_up * floor / spare, 1 / evidence.arms)
        shares: Floats = extra + (1 - extra.sum(axis=-1, keepdims=True)) * racing
        return shares

    def _race(self, contest: Contest) -> Floats:
        deficit = np.minimum(contest.deficit, 1.0)
        runner_up = np.sort(deficit, axis=-1)[..., 1:2]
        # Exponential weights about the runner-up, who is what stands between the leader and a verdict.
        ahead = runner_up - deficit
        return normalised(np.exp(ahead * np.where(ahead > 0, self.boldness, self.focus)) * contest.active)
