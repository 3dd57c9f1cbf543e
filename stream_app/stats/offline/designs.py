"""Chooses the method that fits what is known about how arms were assigned."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from stream_app.stats.arrays import Floats, normalised
from stream_app.stats.offline.bounded import bounded_limits, unknown_split_limits
from stream_app.stats.offline.limits import Limits
from stream_app.stats.offline.ordered import fit_ordered
from stream_app.stats.offline.ratio_checks import RatioCheck, check_split, check_weights
from stream_app.stats.offline.sums import Rows, Sums
from stream_app.stats.offline.weighted import capped_sums, weighted_limits

Design = Literal["assumed-split", "known-split", "ordered", "inverse-weighted"]

# Lets three arms at 0.33 count as a whole split.
_ROUNDING = 0.011


@dataclass(frozen=True)
class Fit:
    design: Design
    sums: Sums
    means: Floats
    limits: Limits
    check: RatioCheck | None
    note: str


def fit_split(rows: Rows, split: Floats | None, order: Floats | None, budget: float, zero: float = 0) -> Fit:
    """`zero` is the point of the unit scale that is nearest to no reward."""
    sums = rows.sums()
    if split is None:
        note = (
            "Assumes a fixed split: each unit had the same chances of each arm. If they changed, give "
            "--propensity. Give --split to have the sample ratio checked."
        )
        return Fit("assumed-split", sums, sums.means(), unknown_split_limits(sums, budget), None, note)
    check, note = check_split(sums.w, split), "Assumes that the split was fixed for the whole log."
    if order is None:
        return Fit("known-split", sums, sums.means(), bounded_limits(sums, budget, split), check, note)
    return Fit("ordered", sums, *fit_ordered(rows, order, split, zero, budget), check, note)


def fit_propensities(rows: Rows, propensity: Floats, floor: float | None, budget: float) -> Fit:
    split = np.zeros(rows.arms)
    split[rows.arm] = propensity
    if split.all() and abs(split.sum() - 1) < _ROUNDING and np.array_equal(split[rows.arm], propensity):
        return fit_split(rows, normalised(split), None, budget)
    note = "Rows are weighted by their inverse propensities. "
    if floor is not None:
        note += f"Assumes that no arm's propensity was ever below {floor:g}."
    elif rows.arms == 2:
        note += "Assumes that the system had only these two arms."
    else:
        note += (
            "Intervals allow for any arm's having had no chance on some rows; --min-propensity narrows them."
        )
    sums, capped = rows.sums(1 / propensity), capped_sums(rows, propensity)
    limits = weighted_limits(rows, propensity, capped, floor, budget)
    check = check_weights(sums, capped, float(rows.count.sum()), floor)
    return Fit("inverse-weighted", sums, sums.means(), limits, check, note)
