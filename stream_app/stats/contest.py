"""Which arms beat which on the optimised metric."""

from dataclasses import dataclass

from stream_app.stats.arrays import Bools, Floats
from stream_app.stats.evidence import Evidence


@dataclass(frozen=True)
class Contest:
    deficit: Floats  # the greatest lead of any arm over this one, as a share of what it takes to beat it
    active: Bools


def judge(evidence: Evidence, confidence: float) -> Contest:
    """An arm is active unless an unbeaten arm beats it, so a sole active arm has beaten every other.

    To be left alone wrongly, an arm must beat one particular arm that is no worse. That makes K one-sided
    tests, where the intervals need K (K - 1).
    """
    total = evidence.pair_total[..., 0, :, :]
    lead = (total - total.mT) / evidence.margins((1 - confidence) / evidence.arms, 0)
    if not evidence.scales[0].higher_is_better:
        lead = lead.mT
    deficit = lead.max(axis=-2)
    return Contest(deficit, ~((lead > 1) & (deficit <= 1)[..., None]).any(axis=-2))
