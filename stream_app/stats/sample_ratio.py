"""A sequential test that arms receive the units that their propensities promise."""

import numpy as np

from stream_app.stats.arrays import Floats
from stream_app.stats.boundary import log_evidence

# Strict, because a deployment watches hundreds of experiments and an alarm discredits one.
MISMATCH_LEVEL = 1e-4

# An increment of [arm = a] - pi(a) is at most 1 either way, so Bennett's bound e^x - 1 - x applies to it,
# and that is below the sub-exponential bound of scale 1/2, term by term.
_SCALE = 0.5
_RHO = 50.0


def sample_ratio_p(counts: Floats, expected: Floats, variance: Floats) -> Floats:
    """A p-value that stays valid however often it is read. Arms are the last axis.

    Over all units, `expected` sums each arm's propensity pi and `variance` sums pi (1 - pi).
    """
    logs = log_evidence(np.abs(counts - expected), variance, _RHO, _SCALE)
    # The mean of 2K supermartingales, one for each arm and direction; the K lesser ones are left out.
    log_mean = np.logaddexp.reduce(logs, axis=-1) - np.log(2 * counts.shape[-1])
    return np.asarray(np.exp(-np.maximum(log_mean, 0.0)))
