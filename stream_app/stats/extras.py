"""The sums that a tally has for covariates and ratios, by name. The last axis of each is the arm.

Moments are [..., power, column, K]. Where another system drew the units, each counts one over its propensity
to the powers 0, 1 and 2. Otherwise an arm's units all count alike, and there is only the first power.
"""

import numpy as np

from stream_app.stats.arrays import Floats

Extras = dict[str, Floats]
POWERS = 3
# The first word of a name. A reach is [..., 2, K]: minus the least that a covariate can be, and the most.
COVARIATE, REACH, RATIO = "covariate", "reach", "ratio"


def name_of(kind: str, index: int) -> str:
    """`index` is a metric's id, or a ratio's."""
    return f"{kind}{index}"


def merged(one: Extras, other: Extras) -> Extras:
    both = one | other
    for name in one.keys() & other.keys():
        both[name] = (np.maximum if name.startswith(REACH) else np.add)(one[name], other[name])
    return both


def by_power(moments: Floats, floors: Floats) -> Floats:
    """[power, column, ..., K], with each unit counting floor / propensity to that power."""
    columns = np.moveaxis(moments, (-3, -2), (0, 1))
    if len(columns) < POWERS:
        return np.broadcast_to(columns, (POWERS, *columns.shape[1:]))
    return np.stack([own * floors**power for power, own in enumerate(columns)])
