"""What the default policy steers by: open windows and recent units as well as closed ones. It proves nothing.

Intervals hold under any propensities that were fixed before the draw, so this may use whatever helps.
"""

import numpy as np

from stream_app.stats import pairs
from stream_app.stats.arrays import Bools, Floats, Ints, ratio
from stream_app.stats.cohorts import Cohorts
from stream_app.stats.contest import Contest, contest_of
from stream_app.stats.evidence import Scale

# A stretch steers if it has the leader trailing by this share of what beats an arm.
DOUBT = 0.6
_AGE_POWER = 2.5
_YOUNGEST_MS = 1_000


def open_sums(
    cohorts: Cohorts, scale: Scale, window_ms: int, now_ms: int, *, level: bool, by_segment: bool
) -> Floats:
    """Arms are compared within a cohort, where all units are of one age.

    A young cohort has only its quick outcomes, and those may favour another arm than all outcomes do. So a
    cohort weighs a power of its age over the oldest's.
    """
    ages = np.clip(now_ms - cohorts.drawn_ms, 0, window_ms) + _YOUNGEST_MS
    weights = (ages / ages.max(initial=1)) ** _AGE_POWER
    counts, sums, squares = cohorts.units, cohorts.sums[..., 0, :] / scale.span, cohorts.squares
    propensities, floors = cohorts.propensities, cohorts.floors
    if not by_segment:
        counts, sums, squares = map(cohorts.pooled, (counts, sums, squares))
        propensities, floors = map(cohorts.common, (propensities, floors))
    shares = pairs.level_shares(propensities, floors) if level else pairs.efficient_shares(propensities)
    units = counts.sum(axis=-1, keepdims=True)
    pooled = np.broadcast_to(ratio(sums.sum(axis=-1, keepdims=True), units), counts.shape)
    errors = sums - counts * pooled
    squared_errors = np.maximum(squares / scale.span**2 - pooled * (sums + errors), 0)
    shares = shares * weights.reshape(-1, *[1] * (shares.ndim - 1))
    each = pairs.pair_sums(
        shares, units * propensities, errors, squared_errors, pooled, scale.low / scale.span
    )
    total: Floats = each.sum(axis=0)
    return total


def steering_contest(
    since_each: Floats, in_race: Bools, level: float, sign: float, enabled: Bools
) -> Contest:
    """By all units since the race began, unless a recent stretch speaks against their leader.

    The first two are by moment: the pair sums since then, and whether the race had begun.
    """
    leads = pairs.leads(since_each, level, sign)
    first = np.where(in_race.any(axis=0), in_race.argmax(axis=0), len(in_race) - 1)
    leader = contest_of(_pick(leads, first), enabled).deficit.argmin(axis=-1)
    against = (pairs.row_of(leads.mT, leader) * enabled).max(axis=-1) * in_race
    chosen = np.where(against.max(axis=0) > DOUBT, against.argmax(axis=0), first)
    return contest_of(_pick(leads, chosen), enabled)


def _pick(by_moment: Floats, moment: Ints) -> Floats:
    picked: Floats = np.take_along_axis(by_moment, moment[None, ..., None, None], axis=0)[0]
    return picked
