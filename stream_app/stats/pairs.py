"""The weighted sums that compare every two arms, as one array [..., 4, K, K]. Those of any units add up.

For arms i and j, a unit drawn under pi has a weight w of at most pi(i) and pi(j), and arm i's part of its
prediction error is z = w [arm = i] (reward - m(i)) / pi(i). Rewards are divided by their range's width.
"""

import numpy as np

from stream_app.stats.arrays import Floats, Ints, ratio
from stream_app.stats.boundary import tabulated_boundary

# The sums of w; of z + w m(i); of z^2; and of (1 - c) z^2 of both arms, where c is the furthest that z could
# have gone against i and for j.
WEIGHT, TOTAL, VARIANCE, SLACK = (np.s_[..., index, :, :] for index in range(4))


def efficient_shares(propensities: Floats) -> Floats:
    """[i, j]: w / pi(i), where a unit weighs what it says of the pair: pi(i) pi(j) / (pi(i) + pi(j))."""
    other = propensities[..., None, :]
    return ratio(other * (propensities[..., None] > 0), propensities[..., None] + other)


def level_shares(propensities: Floats, floors: Floats) -> Floats:
    """[i, j]: w / pi(i), where every unit weighs the lower of the two floors, however traffic has moved."""
    least = np.minimum(propensities, floors)
    return ratio(np.minimum(least[..., None], least[..., None, :]), propensities[..., None])


def pair_sums(
    shares: Floats,
    expected: Floats,
    errors: Floats,
    squared_errors: Floats,
    predicted: Floats,
    lows: Floats | float,
    reach: tuple[Floats | float, Floats | float] = (0.0, 0.0),
) -> Floats:
    """All but `shares` are by arm. `expected` is the units that the propensities promise it.

    `predicted` is the mean of the units' predictions, which `reach` so far below it and above it.
    """
    variance = shares * shares * squared_errors[..., None]
    least_fall, fall = (shares * (predicted + x - lows)[..., None] for x in (-reach[0], reach[1]))
    return np.stack(
        np.broadcast_arrays(
            shares * expected[..., None],
            shares * (errors + expected * predicted)[..., None],
            variance,
            variance * (1 - fall) + (variance * (1 - shares + least_fall)).mT,
        ),
        axis=-3,
    )


def advantages(pairs: Floats, sign: Floats | float) -> Floats:
    """[i, j]: the weighted sum by which i is better than j."""
    total = pairs[TOTAL]
    advantage: Floats = sign * (total - total.mT)
    return advantage


def margins(pairs: Floats, level: float, sign: Floats | float) -> Floats:
    """[i, j]: what i's advantage ever overshoots by with probability at most `level`."""
    # A difference of running sums can round to just under zero.
    variance, slack = np.maximum(pairs[VARIANCE], 0), pairs[SLACK]
    return margins_of(variance, np.where(sign > 0, slack, slack.mT), level)


def margins_of(variance: Floats, slack: Floats, level: float) -> Floats:
    """[i, j]: what the weighted sum for i minus j ever overshoots by with probability at most `level`."""
    return tabulated_boundary(variance + variance.mT, level, slack=slack)


def leads(pairs: Floats, level: float, sign: float) -> Floats:
    """[i, j]: i's advantage as a share of what it takes to beat j."""
    return advantages(pairs, sign) / margins(pairs, level, sign)


def lower_limits(pairs: Floats, level: float, sign: Floats | float) -> Floats:
    """[i, j]: the least by which i is better than j, for each unit."""
    weight = pairs[WEIGHT]
    return np.where(weight > 0, ratio(advantages(pairs, sign) - margins(pairs, level, sign), weight), -np.inf)


def row_of(matrix: Floats, arm: Ints) -> Floats:
    """[..., j] from [..., i, j], where `arm` has the last of the leading axes."""
    index = np.broadcast_to(arm, matrix.shape[:-2])[..., None, None]
    return np.take_along_axis(matrix, index, axis=-2)[..., 0, :]
