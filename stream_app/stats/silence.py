"""Tells an arm whose outcomes are not being sent from one that has only been unlucky."""

import numpy as np

from stream_app.stats.arrays import Bools, Floats, ratio

EXPECTED_OUTCOMES = 12
# An arm with under so many outcomes is nearly silent if each stands for this many more that were expected.
_STRAY_OUTCOMES, _EXPECTED_FOR_A_STRAY = 10, 8


def scoring_units(sums: Floats, squares: Floats) -> Floats:
    """For a conversion, the units that converted. For values that differ, somewhat fewer than had one."""
    return ratio(sums * sums, squares)


def surprise(scoring: Floats, units: Floats, quiet: Floats) -> Floats:
    """Minus the log of the chance that, at a steady rate, all who scored are in `units`, not `quiet`."""
    return scoring * np.log1p(ratio(quiet, units))


def silent_arms(units: Floats, sums: Floats, squares: Floats, *, or_nearly: bool = False) -> Bools:
    """Those that have scored nothing, although even the lowest rate of the others says that they should.

    `or_nearly` allows for a few strays, such as a tester's.
    """
    scoring = scoring_units(sums, squares)
    is_heard = scoring >= _STRAY_OUTCOMES if or_nearly else squares > 0
    rates = np.where(is_heard, ratio(scoring, units), np.inf).min(axis=-1, keepdims=True)
    expected = units * np.where(np.isfinite(rates), rates, 0)
    silent: Bools = ~is_heard & (expected >= EXPECTED_OUTCOMES + _EXPECTED_FOR_A_STRAY * scoring)
    return silent
