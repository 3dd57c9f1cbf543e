"""EXP3EG and EXP3E exactly as their paper gives them.

Simchi-Levi and Wang (2023), "Multi-armed Bandit Experimental Design: Online Decision-making and Adaptive
Inference", Algorithms 2 and 1.
"""

import math

import numpy as np

from stream_app.errors import ArmstreamError
from stream_app.stats.arrays import Bools, Floats, normalised
from stream_app.stats.contest import Contest
from stream_app.stats.evidence import Evidence
from stream_app.stats.policies.base import Policy, Settings


class PaperExp3eg(Policy):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.memory["eliminated"] = np.zeros((*settings.runs, settings.arms), dtype=np.bool_)
        self.root_c = self._factor() * math.log(2 / (1 - settings.confidence))

    def _factor(self) -> float:
        """sqrt(C) / log(2 / delta)."""
        return 4 * self.settings.arms**2 * (math.e**2 + 1) + 2

    def _bound_factor(self) -> float:
        """Theorem 8."""
        return 4 * (2 + 2 * self.settings.arms**2 * (1 + math.e**2))

    def shares(self, evidence: Evidence, contest: Contest) -> Floats:
        scale, eliminated = evidence.scales[0], self.memory["eliminated"]
        totals = evidence.inverse_weighted * (scale.sign * scale.span / _magnitude(evidence))
        # The best is taken over active arms, or one lucky reward on a rare arm could empty the set.
        totals = np.where(eliminated, -np.inf, totals)
        behind = totals.max(axis=-1, keepdims=True) - totals
        root_ct = self.root_c * np.sqrt(np.maximum(evidence.units, 1))
        eliminated |= behind > 2 * root_ct
        return normalised(np.exp(-behind / root_ct) * ~eliminated)

    def allocate(self, evidence: Evidence, contest: Contest) -> tuple[Floats, Bools]:
        shares = self.shares(evidence, contest)
        eliminated = self.memory["eliminated"]
        forced = eliminated * self.settings.floor(evidence.units + 1)
        return forced + (1 - forced.sum(axis=-1, keepdims=True)) * shares, ~eliminated

    def paper_result(self, evidence: Evidence) -> tuple[Floats, Floats]:
        units = evidence.units
        means = evidence.inverse_weighted * evidence.scales[0].span / np.where(units > 0, units, np.nan)
        numerator = self._bound_factor() * math.log(2 / (1 - self.settings.confidence))
        decay = np.maximum(units, 1) ** ((self.settings.exploration_decay - 1) / 2)
        bound = np.where(units > 0, _magnitude(evidence) * numerator * decay, np.inf)
        return means[..., None] - means[..., None, :], bound[..., 0][()]


class PaperExp3e(PaperExp3eg):
    """The same steps for two arms, with smaller constants."""

    def __init__(self, settings: Settings) -> None:
        if settings.arms != 2:
            raise ArmstreamError(f"policy exp3e-paper needs 2 arms, not {settings.arms}; use exp3eg-paper")
        super().__init__(settings)

    def _factor(self) -> float:
        return 2 * (math.e**2 + 2)

    def _bound_factor(self) -> float:
        """Theorem 5."""
        return 8 * math.e**2 + 16


def _magnitude(evidence: Evidence) -> float:
    """What rewards are divided by to lie in [-1, 1], as the paper assumes."""
    return max(-evidence.scales[0].low, evidence.scales[0].high)
