"""Tells an arm whose outcomes are not being sent from one that has only been unlucky."""

import numpy as np

from stream_app.stats.arrays import Bools, Floats, ratio

EXPECTED_OUTCOMES = 12


def scoring_units(sums: Floats, squares: Floats) -> Floats:
    """For a conversion, the units that converted. For values that differ, somewhat fewer than had one."""
    return ratio(sums * sums, squares)


def silent_arms(units: Floats, sums: Floats, squares: Floats) -> Bools:
    """Those that have scored nothing, although even the lowest rate of the others says that they should."""
    rates = np.where(squares > 0, ratio(scoring_units(sums, squares), units), np.inf).min(
        axis=-1, keepdims=True
    )
    silent: Bools = (squares <= 0) & (units * np.where(np.isfinite(rates), rates, 0) >= EXPECTED_OUTCOMES)
    return silent
