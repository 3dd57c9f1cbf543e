"""Tunes the boundary to a size that is known beforehand, as the engine never can."""

import math


def tuned_rho(variance: float, level: float) -> float:
    """The mixture precision that makes a one-sided boundary about tightest at `variance`."""
    exponent = 2 * math.log(1 / (2 * level))
    return variance / (exponent + math.log1p(exponent))
