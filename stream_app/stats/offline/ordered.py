"""A known split in a known order: Corollary 2 of Howard, Ramdas, McAuliffe and Sekhon (2021).

Each arm is predicted by its mean over earlier rows, and a unit's error is weighted by its inverse propensity.
"""

from typing import NamedTuple

import numpy as np

from stream_app.stats.arrays import Floats
from stream_app.stats.boundary import tabulated_boundary
from stream_app.stats.offline.bounded import RHO
from stream_app.stats.offline.limits import Limits, arm_level, limits
from stream_app.stats.offline.sums import Rows
from stream_app.stats.summary import pair_level

# Nothing predicts the first step, which coarse times make large. Units are usually worth nothing, so
# zero has most of the error budget as the guess for it. These share the rest, so the data may pick any.
_OTHER_GUESSES = (0.0, 0.25, 0.5, 0.75, 1.0)
_ZERO_SHARE = 0.9


class Predicted(NamedTuple):
    units: float
    means: Floats
    squared_errors: Floats  # not weighted


def fit_ordered(
    rows: Rows, order: Floats, split: Floats, zero: float, budget: float
) -> tuple[Floats, Limits]:
    """The means and limits under the guess for the first step that gives the narrowest intervals."""
    if rows.count[order == order.min()].sum() <= 1:
        guesses, shares = [0.5], [1.0]  # the paper's
    else:
        guesses = [zero, *_OTHER_GUESSES]
        shares = [_ZERO_SHARE] + [(1 - _ZERO_SHARE) / len(_OTHER_GUESSES)] * len(_OTHER_GUESSES)
    fits = [
        (predicted.means, ordered_limits(predicted, split, budget * share))
        for predicted, share in zip(predict(rows, order, split, zero, guesses), shares, strict=True)
    ]
    return max(fits, key=lambda fit: fit[1].pair_low.sum() - fit[1].pair_low.trace())


def predict(rows: Rows, order: Floats, split: Floats, zero: float, guesses: list[float]) -> list[Predicted]:
    """One result for each guess at the first step's rewards.

    Rows that tie in `order` do not see each other, so their order in the file does not matter.
    """
    _, step = np.unique(order, return_inverse=True)
    units_so_far = np.bincount(step, rows.count).cumsum()
    units, squares = float(units_so_far[-1]), rows.squares()
    totals, squared_errors = np.zeros(rows.arms), np.zeros(rows.arms)
    by_arm = np.lexsort((step, rows.arm))
    edges = np.searchsorted(rows.arm[by_arm], np.arange(1, rows.arms))
    for arm, own in enumerate(np.split(by_arm, edges)):
        steps, count, reward = step[own], rows.count[own], rows.reward[own]
        # running[k] is the mean of the arm's first k rows. The first step's guess is added below.
        running = np.append(zero, (count * reward).cumsum() / count.cumsum())
        predicted = np.where(steps == 0, 0.0, running[np.searchsorted(steps, steps)])
        served = np.diff(np.concatenate([units_so_far[:1], units_so_far[steps], [units]]))
        totals[arm] = served @ running + count @ (reward - predicted) / split[arm]
        squared_errors[arm] = count @ (squares[own] - 2 * reward * predicted + predicted**2)
    first = rows.count * (step == 0)
    first_units, first_sums = rows.by_arm(first), rows.by_arm(first * rows.reward)
    return [
        Predicted(
            units,
            (totals + guess * (units_so_far[0] - first_units / split)) / units,
            np.maximum(squared_errors + guess * (guess * first_units - 2 * first_sums), 0.0),
        )
        for guess in guesses
    ]


def ordered_limits(predicted: Predicted, split: Floats, budget: float) -> Limits:
    units, means, squared_errors = predicted
    radius = tabulated_boundary(squared_errors, arm_level(len(split), budget), RHO) / (split * units)
    rarer = np.minimum(split[:, None], split)
    variance = (rarer / split[:, None]) ** 2 * squared_errors[:, None]
    margin = tabulated_boundary(variance + variance.T, pair_level(len(split), budget), RHO)
    return limits(means - radius, means + radius, means[:, None] - means - margin / (rarer * units))
