"""A known split in a known order: Corollary 2 of Howard, Ramdas, McAuliffe and Sekhon (2021).

Each arm is predicted by its mean over earlier rows, and a unit's error is weighted by its inverse propensity.
"""

from typing import NamedTuple

import numpy as np

from stream_app.analysis.inference.bounded import RHO
from stream_app.analysis.inference.limits import Limits, arm_level, limits, pair_level
from stream_app.analysis.inference.sums import Rows
from stream_app.stats.arrays import Floats
from stream_app.stats.boundary import tabulated_boundary


class Predicted(NamedTuple):
    units: float
    means: Floats
    squared_errors: Floats  # not weighted


def predict(rows: Rows, order: Floats, split: Floats) -> Predicted:
    """Rows that tie in `order` do not see each other, so their order in the file does not matter."""
    _, step = np.unique(order, return_inverse=True)
    units_so_far = np.bincount(step, rows.count).cumsum()
    units, squares = float(units_so_far[-1]), rows.squares()
    means, squared_errors = np.zeros(rows.arms), np.zeros(rows.arms)
    by_arm = np.lexsort((step, rows.arm))
    edges = np.searchsorted(rows.arm[by_arm], np.arange(1, rows.arms))
    for arm, own in enumerate(np.split(by_arm, edges)):
        steps, count, reward = step[own], rows.count[own], rows.reward[own]
        # running[k] is the mean of the arm's first k rows. The very first step has only the range's middle.
        running = np.append(0.0, (count * reward).cumsum() / count.cumsum())
        predicted = np.where(steps == 0, 0.5, running[np.searchsorted(steps, steps)])
        served = np.diff(np.append(units_so_far[steps], units))
        predictions = 0.5 * units_so_far[0] + served @ running[1:]
        means[arm] = (predictions + count @ (reward - predicted) / split[arm]) / units
        squared_errors[arm] = count @ (squares[own] - 2 * reward * predicted + predicted**2)
    return Predicted(units, means, np.maximum(squared_errors, 0.0))


def ordered_limits(predicted: Predicted, split: Floats, budget: float) -> Limits:
    units, means, squared_errors = predicted
    radius = tabulated_boundary(squared_errors, arm_level(len(split), budget), RHO) / (split * units)
    rarer = np.minimum(split[:, None], split)
    variance = (rarer / split[:, None]) ** 2 * squared_errors[:, None]
    margin = tabulated_boundary(variance + variance.T, pair_level(len(split), budget), RHO)
    return limits(means - radius, means + radius, means[:, None] - means - margin / (rarer * units))
