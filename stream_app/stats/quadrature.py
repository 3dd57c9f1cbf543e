"""The chance that each of several independent normal draws is the highest, without drawing."""

import numpy as np
from scipy.special import ndtr

from stream_app.stats.arrays import Floats, normalised

_NODES = np.linspace(0, 1, 40)
_REACH = 4.5  # standard deviations


def chance_highest(means: Floats, deviations: Floats) -> Floats:
    """Accurate to 0.005 if deviations differ by up to 100 times, and to 0.015 at 10,000 times."""
    means = means - means.max(axis=-1, keepdims=True)
    deviations = np.maximum(deviations, 1e-5 * deviations.max(axis=-1, keepdims=True) + 1e-100)
    # The highest draw lies in [start, end], and a narrow arm matters only just above start.
    # So cells begin at the narrowest arm's width and grow geometrically.
    start = (means - _REACH * deviations).max(axis=-1, keepdims=True)
    end = (means + _REACH * deviations).max(axis=-1, keepdims=True)
    width = 2 * _REACH * deviations.min(axis=-1, keepdims=True)
    edges = start + width * np.expm1(_NODES * np.log1p((end - start) / width))
    log_below = np.log(ndtr((edges[..., None, :] - means[..., None]) / deviations[..., None]))
    log_all_below = log_below.sum(axis=-2)
    # The chance that the highest draw is in a cell goes to the arms in proportion to their hazards there.
    per_hazard = np.diff(np.exp(log_all_below)) / np.maximum(np.diff(log_all_below), 1e-300)
    return normalised(np.maximum((np.diff(log_below) @ per_hazard[..., None])[..., 0], 0.0))
