"""Which arms beat which on the optimised metric."""

from dataclasses import dataclass

from stream_app.stats.arrays import Bools, Floats
from stream_app.stats.boundary import tabulated_boundary
from stream_app.stats.evidence import Evidence


@dataclass(frozen=True)
class Contest:
    lead: Floats  # [i, j]: how far i is ahead of j, as a share of what it takes to beat j
    deficit: Floats  # the greatest lead that any arm has over this one
    active: Bools


def judge(evidence: Evidence, level: float) -> Contest:
    """Tests every ordered pair, one-sided at `level`."""
    total = evidence.pair_total[..., 0, :, :]
    variance = evidence.pair_variance[..., 0, :, :]
    threshold = tabulated_boundary(variance + variance.mT, level)
    lead = (total - total.mT if evidence.scales[0].higher_is_better else total.mT - total) / threshold
    deficit = lead.max(axis=-2)
    unbeaten = deficit <= 1
    # Pairs weigh time differently, so effects that change can leave every arm beaten.
    return Contest(lead, deficit, unbeaten | ~unbeaten.any(axis=-1, keepdims=True))
