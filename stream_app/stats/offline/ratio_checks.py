"""Checks that arms got the units that the split or the propensities promise."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import chdtrc

from stream_app.stats.arrays import Floats
from stream_app.stats.boundary import DEFAULT_RHO, log_evidence
from stream_app.stats.offline.sums import Sums
from stream_app.stats.offline.weighted import RHO, WEIGHT_CAPS
from stream_app.stats.sample_ratio import sample_ratio_p

MISMATCH_LEVEL = 1e-3
# With fewer units expected in some arm, the chi-square's tail is too far from the counts' own.
_CHI_SQUARE_LEAST_UNITS = 20


@dataclass(frozen=True)
class RatioCheck:
    test: Literal["chi-square", "sequential", "weights"]
    p_value: float
    sequential_p_value: float  # valid however often a growing log is checked
    mismatch: bool


def check_split(counts: Floats, split: Floats) -> RatioCheck:
    expected = counts.sum() * split
    sequential = float(sample_ratio_p(counts, expected, expected * (1 - split)))
    if expected.min() < _CHI_SQUARE_LEAST_UNITS:
        return RatioCheck("sequential", sequential, sequential, sequential < MISMATCH_LEVEL)
    p_value = float(chdtrc(len(counts) - 1, ((counts - expected) ** 2 / expected).sum()))
    return RatioCheck("chi-square", p_value, sequential, p_value < MISMATCH_LEVEL)


def check_weights(whole: Sums, capped: list[Sums], units: float, floor: float | None) -> RatioCheck:
    """An arm's weights average 1 over all rows. Less is a fault only under a floor: it may have been off."""

    def evidence(sums: Sums, factor: float, rho: float) -> float:
        excess, variance = factor * (sums.w - units), factor**2 * (sums.ww - 2 * sums.w + units)
        return float(log_evidence(np.maximum(excess, 0), np.maximum(variance, 0), rho).max())

    logs = [evidence(sums, 1.0, RHO) for sums in capped]
    if floor is not None:
        logs.append(evidence(whole, -floor, DEFAULT_RHO))
    tests = (len(WEIGHT_CAPS) + 1) * len(whole.w)
    p_value = math.exp(-max(max(logs) - math.log(tests), 0.0))
    return RatioCheck("weights", p_value, p_value, p_value < MISMATCH_LEVEL)
