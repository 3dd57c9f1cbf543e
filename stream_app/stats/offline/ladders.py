"""Settings that the data may choose.

The theorems need a range, a split or a floor that was fixed beforehand. So each has a fixed ladder of
candidates whose shares of the error budget sum to at most 1: all rungs hold at once, whichever is picked.
"""

import math

import numpy as np

from stream_app.stats.arrays import Floats, Ints

# The usual case, 0-or-1 rewards or an even split, is rung 0.
_USUAL_SHARE = 0.8
_SPREAD = 6
_SPLIT_RUNGS_PER_DOUBLING = 4
_SMALLEST_RANGE = 1e-15


def rung_share(rung: int, above: float = 0.5) -> float:
    """Sums to 1 over all integers. `above` is the positive rungs' part of what rung 0 leaves."""
    if rung == 0:
        return _USUAL_SHARE
    distance = _SPREAD + abs(rung)
    return (1 - _USUAL_SHARE) * (above if rung > 0 else 1 - above) * _SPREAD / ((distance - 1) * distance)


def covering_range(least: float, most: float) -> tuple[tuple[float, float], float]:
    """The first of ... 0.3, 1, 3, 10, 30 ... that holds the rewards, from 0 or about 0, and its share."""
    size = max(most, -least, _SMALLEST_RANGE) if least or most else 1.0
    rung = 2 * math.floor(math.log10(size))
    while (top := float(f"{3 if rung % 2 else 1}e{rung // 2}")) < size:
        rung += 1
    share = rung_share(rung, above=0.8)
    return ((0.0, top), 0.9 * share) if least >= 0 else ((-top, top), 0.1 * share)


def nearest_split_rungs(counts: Floats) -> Ints:
    """[i, j]: the rung whose ratio is nearest to arm i's units over arm j's."""
    doublings = np.log2(np.maximum(counts, 1))
    return np.asarray(np.rint((doublings[:, None] - doublings) * _SPLIT_RUNGS_PER_DOUBLING), dtype=np.int64)


def split_ratios(rungs: Ints) -> Floats:
    return np.asarray(2.0 ** (rungs / _SPLIT_RUNGS_PER_DOUBLING))


def floor_below(least: float) -> tuple[float, float]:
    """The first of 1/3, 1/9, 1/27 ... that is at most `least`, and its share."""
    rung = math.ceil(-math.log(least, 3))
    return 3.0**-rung, 3 / ((rung + 2) * (rung + 3))
