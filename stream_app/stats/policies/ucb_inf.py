"""UCB-INF: Gangarapu, McFowland and Bapna, "Multi-Armed Bandits with Inference Considerations"."""

import numpy as np

from stream_app.stats.arrays import Floats, normalised
from stream_app.stats.contest import Contest
from stream_app.stats.evidence import Evidence
from stream_app.stats.policies.base import Settings
from stream_app.stats.policies.ucb import Ucb
from stream_app.stats.quadrature import chance_highest


class UcbInf(Ucb):
    """UCB, but while any arm's sample variance still moves, some traffic goes to the least certain."""

    epsilon = 0.1
    tolerance = 0.05

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        for name in ("seen_counts", "seen_variances", "variance_changes"):
            self.memory[name] = np.zeros((*settings.runs, settings.arms))

    def shares(self, evidence: Evidence, contest: Contest) -> Floats:
        counts, variances = evidence.counts, evidence.variances()[..., 0, :]
        changes = self.memory["variance_changes"]
        moved = counts != self.memory["seen_counts"]
        np.copyto(changes, np.abs(variances - self.memory["seen_variances"]), where=moved)
        self.memory["seen_counts"][...] = counts
        self.memory["seen_variances"][...] = variances

        shares = super().shares(evidence, contest)
        unsettled = ((changes >= self.tolerance) | (counts < 2)).any(axis=-1)
        exploring = unsettled & (counts > 0).all(axis=-1)
        if exploring.any():
            by_variance = self._by_variance(counts[exploring], variances[exploring])
            shares[exploring] += self.epsilon * (by_variance - shares[exploring])
        return shares

    def _by_variance(self, counts: Floats, variances: Floats) -> Floats:
        freedom = np.maximum(counts - 1, 1)
        chances = chance_highest(variances / freedom, variances / np.sqrt(freedom))
        unknown = counts < 2
        return normalised(np.where(unknown.any(axis=-1, keepdims=True), unknown, chances))
