"""What an experiment reports: effects, lifts, regret and health, in the metrics' own units."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stream_app.stats.arrays import Bools, Floats
from stream_app.stats.boundary import tabulated_boundary
from stream_app.stats.evidence import Evidence
from stream_app.stats.sample_ratio import MISMATCH_LEVEL, sample_ratio_p

# The part of a metric's error budget that bounds the lifts' denominators. The effects have the rest.
BASELINE_BUDGET = 0.1
# As a share of that of the first arms. The effects of all arms together then have the whole budget.
APPENDED_BUDGET = BASELINE_BUDGET / (1 - BASELINE_BUDGET)
# Of the way to the interval's nearer end: about one standard error.
_INDIRECT_REACH = 0.25


class Interval(NamedTuple):
    estimate: Floats
    lower: Floats
    upper: Floats


@dataclass(frozen=True)
class Summary:
    """[m, i, j] is arm i against arm j on metric m. What is not known yet is NaN, or an infinite limit."""

    estimate: Floats
    lower: Floats
    upper: Floats
    lift: Floats  # the effect over the size of arm j's mean
    lift_lower: Floats
    lift_upper: Floats
    means: Floats  # [m, a] plain sample means: drift biases their differences, so compare by `estimate`
    variances: Floats
    regret: Interval
    even_split_regret: Floats
    sample_ratio_p: Floats
    sample_ratio_mismatch: Bools
    paper_estimate: Floats | None
    paper_bound: Floats | None


def pair_level(arms: int, budget: float) -> float:
    """The chance that one side of one pair's interval ever misses, out of `budget` for a whole metric."""
    return budget * (1 - BASELINE_BUDGET) / (arms * (arms - 1))


def boundaries(evidence: Evidence, budget: float, variance: Floats, slack: Floats | None = None) -> Floats:
    """[..., i, j], for one side of each. `budget` is what those of the first arms have together.

    The n-th appended arm has, for its pairs with the arms before it, a further APPENDED_BUDGET / (n (n + 1)).
    """
    first = evidence.first_arms
    bounds = tabulated_boundary(variance, budget / (first * (first - 1)), slack=slack)
    for number, arm in enumerate(range(first, evidence.arms), 1):
        level = budget * APPENDED_BUDGET / (number * (number + 1)) / (2 * arm)
        for own in (np.s_[..., arm, :arm], np.s_[..., :arm, arm]):
            bounds[own] = tabulated_boundary(
                variance[own], level, slack=None if slack is None else slack[own]
            )
    return bounds


def effects(evidence: Evidence, confidence: float) -> Interval:
    total = evidence.pair_total - evidence.pair_total.mT
    variance, budget = (
        evidence.pair_variance + evidence.pair_variance.mT,
        (1 - confidence) * (1 - BASELINE_BUDGET),
    )
    margin = boundaries(evidence, budget, variance, evidence.pair_slack) * (1 - np.eye(evidence.arms))
    spans = evidence.spans[..., None]
    direct, lower, upper = _averaged(evidence, total, margin, margin.mT, -spans, spans)
    # Two arms that had their traffic at different times compare better through the busiest arm. That is
    # biased if effects change over time, so it may only move the estimate a little.
    relative = evidence.against_reference(direct)
    indirect = relative[..., None] - relative[..., None, :]
    indirect = np.where(np.isnan(indirect), direct, indirect)  # one of them never ran beside that arm
    reach = _INDIRECT_REACH * np.minimum(direct - lower, upper - direct)
    return Interval(np.clip(indirect, direct - reach, direct + reach), lower, upper)


def lift_of(effect: Interval, baseline: Interval, earned_nothing: Bools, low: Floats | float) -> Interval:
    """An effect over the size of its baseline's mean. `low` is the least that a unit can be worth."""
    least = np.maximum(np.maximum(baseline.lower, -baseline.upper), 0.0) + 0.0  # never -0.0
    most = np.maximum(baseline.upper, -baseline.lower)
    # Predictions and rounding leave the baseline of an arm that has earned nothing near zero, but not at it.
    no_baseline = (baseline.estimate == 0) | earned_nothing
    with np.errstate(divide="ignore", invalid="ignore"):
        estimate = np.where(no_baseline, np.nan, effect.estimate / np.abs(baseline.estimate))
        lower = effect.lower / np.where(effect.lower < 0, least, most)
        upper = effect.upper / np.where(effect.upper > 0, least, most)
    # A metric that is never negative cannot fall by more than all of itself.
    limit = np.where(low >= 0, -1.0, -np.inf)
    return Interval(np.maximum(estimate, limit), np.maximum(lower, limit), np.maximum(upper, limit))


def baselines(evidence: Evidence, confidence: float) -> Interval:
    """[..., i, j]: arm j's mean under the pair's weights."""
    low, high = _ranges(evidence)
    bound = boundaries(evidence, (1 - confidence) * BASELINE_BUDGET / 2, evidence.pair_variance.mT)
    return _averaged(evidence, evidence.pair_total.mT, bound, bound, low, high)


def lifts_over(evidence: Evidence, effect: Interval, baseline: Interval) -> Interval:
    return lift_of(effect, baseline, (evidence.sums == 0)[..., None, :], _ranges(evidence)[0])


def lifts(evidence: Evidence, confidence: float, effect: Interval) -> Interval:
    return lifts_over(evidence, effect, baselines(evidence, confidence))


def _ranges(evidence: Evidence) -> Floats:
    return np.array([(s.low, s.high) for s in evidence.scales], dtype=np.float64).T[..., None, None]


def _averaged(
    evidence: Evidence, total: Floats, below: Floats, above: Floats, low: Floats, high: Floats
) -> Interval:
    """Weighted sums and their bounds as averages in natural units, held to what is possible."""
    weight = evidence.pair_weight[..., None, :, :]
    empty = weight == 0
    unit = evidence.spans[..., None] / np.where(empty, np.nan, weight)
    estimate, lower, upper = (np.clip(x * unit, low, high) for x in (total, total - below, total + above))
    return Interval(estimate, np.where(empty, -np.inf, lower), np.where(empty, np.inf, upper))


def _gaps(evidence: Evidence, effect: Interval) -> Interval:
    """How far each arm is behind the best on the first metric."""
    estimate, lower, upper = (x[..., 0, :, :] for x in effect)
    if not evidence.scales[0].higher_is_better:
        estimate, lower, upper = estimate.mT, lower.mT, upper.mT
    # An arm that was disabled before its first unit closed has no estimate, and no part in the regret.
    absent = evidence.pair_weight.diagonal(axis1=-2, axis2=-1) == 0
    estimate, lower, upper = (
        np.where(absent[..., None] | absent[..., None, :], 0, x) for x in (estimate, lower, upper)
    )
    leader = np.where(absent, np.inf, estimate.max(axis=-2)).argmin(axis=-1)
    behind = np.take_along_axis(estimate, leader[..., None, None], axis=-2)[..., 0, :]
    least, most = lower.max(axis=-2), upper.max(axis=-2)
    started = evidence.units > 0
    return Interval(*(np.where(started, x, 0.0) for x in (np.clip(behind, least, most), least, most)))


def summarise(evidence: Evidence, confidence: float, paper: tuple[Floats, Floats] | None) -> Summary:
    effect = effects(evidence, confidence)
    gaps = _gaps(evidence, effect)
    # An arm with no units cost nothing, even if nothing bounds its gap.
    regrets = (evidence.counts * np.where(evidence.counts > 0, gap, 0) for gap in gaps)
    counts = evidence.counts[..., None, :]
    p_value = sample_ratio_p(evidence.counts, evidence.expected, evidence.count_variance)
    return Summary(
        *effect,
        *lifts(evidence, confidence, effect),
        means=np.where(counts > 0, evidence.means() * evidence.spans, np.nan),
        variances=np.where(counts > 1, evidence.variances() * evidence.spans**2, np.nan),
        regret=Interval(*(each.sum(axis=-1) for each in regrets)),
        even_split_regret=(evidence.units * gaps.estimate).mean(axis=-1),
        sample_ratio_p=p_value[()],
        sample_ratio_mismatch=p_value < MISMATCH_LEVEL,
        paper_estimate=paper[0] if paper else None,
        paper_bound=paper[1] if paper else None,
    )
