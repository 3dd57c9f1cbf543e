"""Thompson sampling."""

import numpy as np

from stream_app.stats.arrays import Floats
from stream_app.stats.contest import Contest
from stream_app.stats.evidence import Evidence
from stream_app.stats.policies.base import Policy
from stream_app.stats.quadrature import chance_highest

# An arm's variance is shrunk towards the pooled one, or an arm with no conversion yet would look certain.
_SHRINK_UNITS = 100.0
_WIDEST_VARIANCE = 0.25


class Thompson(Policy):
    """Thompson (1933), with normal posteriors: each arm gets its chance of being the best.

    Posteriors are centred on the effects against the most-used arm, which drift cannot bias as it does means.
    """

    def shares(self, evidence: Evidence, contest: Contest) -> Floats:
        counts, total = evidence.counts, evidence.pair_total[..., :1, :, :]
        effects = (total - total.mT) / np.maximum(evidence.pair_weight[..., None, :, :], 1e-300)
        centres = evidence.against_reference(effects)[..., 0, :] * evidence.scales[0].sign
        spread = evidence.variances()[..., 0, :] * counts
        pooled = (spread.sum(axis=-1, keepdims=True) + _WIDEST_VARIANCE) / (evidence.units + 1)
        variances = (spread + _SHRINK_UNITS * pooled) / (counts + _SHRINK_UNITS)
        return chance_highest(np.clip(centres, -1, 1), np.sqrt(variances / (counts + 1)))
