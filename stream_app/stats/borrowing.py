"""How far a segment steers by the other segments' units. It proves nothing."""

import numpy as np

from stream_app.stats.arrays import Floats


def borrowed(sums: Floats, sign: float) -> Floats:
    return np.asarray(sums + 0.3 * (sums.sum(axis=-4, keepdims=True) - sums))
