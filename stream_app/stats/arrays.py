"""Array types. Arms are the last axis (the last two for pairs); any leading axes are runs or metrics."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]
Ints = NDArray[np.int64]


def normalised(weights: Floats | Bools) -> Floats:
    shares: Floats = weights / weights.sum(axis=-1, keepdims=True)
    return shares


def highest(scores: Floats) -> Floats:
    """All the probability on the highest score, with ties sharing it."""
    return normalised(scores == scores.max(axis=-1, keepdims=True))


def ratio(above: Floats, below: Floats) -> Floats:
    """0 where `below` is not positive."""
    quotient: Floats = above / np.where(below > 0, below, np.inf)
    return quotient
