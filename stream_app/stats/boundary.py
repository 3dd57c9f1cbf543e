"""The gamma-exponential mixture boundary.

Howard, Ramdas, McAuliffe and Sekhon (2021), "Time-uniform, nonparametric, nonasymptotic confidence
sequences", Theorem 4. Let each observation fall at most `scale` below a prediction fixed before it, and let
`variance` sum the squared prediction errors. Then the observations' sum ever exceeds the sum of their
conditional means by more than `boundary(variance, level)` with probability at most `level`.
"""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import gammainc, gammaln

from stream_app.stats.arrays import Floats

DEFAULT_RHO = 10.0

_NEWTON_STEPS = 12
_TABLE_TOP = 1e16
_TABLE_RATIO = 1.05
# The boundary is concave, so a chord runs below it: by under 1e-4 of its height at this ratio.
_BOUND_MARGIN = 1.0002
# The rebate falls like 1 / variance, so a chord runs above it: by under 1e-3.
_REBATE_MARGIN = 0.998


def log_evidence(
    excess: ArrayLike, variance: ArrayLike, rho: float = DEFAULT_RHO, scale: float = 1.0
) -> Floats:
    """The log of the mixture supermartingale, for a sum that is `excess` >= 0 above its mean."""
    prior = np.float64(rho / scale**2)
    shape = np.asarray(variance, dtype=np.float64) / scale**2 + prior
    shift = np.asarray(excess, dtype=np.float64) / scale
    result: Floats = _log_integral(shape, shift) - _log_integral(np.asarray(prior), np.zeros(()))
    return result


def boundary(variance: ArrayLike, level: float, rho: float = DEFAULT_RHO, scale: float = 1.0) -> Floats:
    """The excess at which the evidence reaches 1 / `level`. One-sided, and exact to rounding."""
    prior = rho / scale**2
    shape = np.asarray(variance, dtype=np.float64) / scale**2 + prior
    target = _log_integral(np.asarray(prior), np.zeros(())) - math.log(level)
    exponent = np.log(shape / prior) - 2 * math.log(level)
    shift = np.sqrt(shape * exponent) + exponent
    # The log evidence is convex and rising, so after one step Newton's method descends to the root.
    for _ in range(_NEWTON_STEPS):
        value = _log_integral(shape, shift)
        shift = shift - (value - target) / _mean_bet(shape, shift, value)
    result: Floats = shift * scale
    return result


def tabulated_boundary(
    variance: ArrayLike, level: float, rho: float = DEFAULT_RHO, slack: Floats | None = None
) -> Floats:
    """`boundary` at scale 1 from a cached table: never below it, and at most 0.02% above.

    If each observation could fall at most c <= 1 below its prediction, `slack` may sum (1 - c) times its
    squared error. That takes back part of the allowance for skew; docs/methods.md has the proof.
    """
    variances, bounds, rebates = _table(level, rho)
    variance = np.asarray(variance, dtype=np.float64)
    bound = np.asarray(np.interp(variance, variances, bounds, right=np.inf))
    return bound if slack is None else bound - slack * np.interp(variance, variances, rebates)


@lru_cache(maxsize=1024)
def _table(level: float, rho: float) -> tuple[Floats, Floats, Floats]:
    nodes = math.ceil(math.log(_TABLE_TOP / rho, _TABLE_RATIO))
    variances = rho * np.expm1(np.arange(nodes + 1) * math.log(_TABLE_RATIO))
    bounds = boundary(variances, level, rho)
    bet = _mean_bet(variances + rho, bounds, _log_integral(variances + rho, bounds))
    # (-log(1 - bet) - bet - bet^2 / 2) / bet as a series, since it cancels. Stopping early errs safely.
    rebates = sum(bet ** (power - 1) / power for power in range(3, 40))
    return variances, bounds * _BOUND_MARGIN, np.asarray(rebates) * _REBATE_MARGIN


def _mean_bet(shape: Floats, shift: Floats, log_integral: Floats) -> Floats:
    """The mixture's posterior mean of lambda, which is also the log evidence's slope."""
    bet: Floats = (shift + np.exp(-log_integral)) / (shape + shift)
    return bet


def _log_integral(shape: Floats, shift: Floats) -> Floats:
    """log(lower_gamma(a, x) e^x / x^a) at a = shape and x = shape + shift, without cancellation."""
    stirling = np.where(
        shape < 1e4,
        gammaln(shape) - shape * np.log(shape) + shape,
        np.log(2 * np.pi / shape) / 2 + 1 / (12 * shape),
    )
    result: Floats = (
        stirling + (shift - shape * np.log1p(shift / shape)) + np.log(gammainc(shape, shape + shift))
    )
    return result
