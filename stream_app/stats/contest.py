"""Which arms beat which on the optimised metric."""

from dataclasses import dataclass

import numpy as np

from stream_app.stats.arrays import Bools, Floats
from stream_app.stats.evidence import Evidence


@dataclass(frozen=True)
class Contest:
    deficit: Floats  # the greatest lead of any arm over this one, as a share of what it takes to beat it
    active: Bools


def winner_level(arms: int, confidence: float) -> float:
    """To be left alone wrongly, an arm must beat one particular arm that is no worse. That makes K one-sided
    tests, where the intervals need K (K - 1)."""
    return (1 - confidence) / arms


def judge(evidence: Evidence, confidence: float) -> Contest:
    total = evidence.pair_total[..., 0, :, :]
    lead = (total - total.mT) / evidence.margins(winner_level(evidence.arms, confidence), 0)
    return contest_of(lead if evidence.scales[0].higher_is_better else lead.mT, np.ones(evidence.arms, bool))


def contest_of(lead: Floats, enabled: Bools) -> Contest:
    """An arm is active unless an unbeaten arm beats it, so a sole active arm has beaten every other."""
    lead = lead * enabled[..., None]
    deficit = np.where(enabled, lead.max(axis=-2), np.inf)
    return Contest(deficit, enabled & ~((lead > 1) & (deficit <= 1)[..., None]).any(axis=-2))
