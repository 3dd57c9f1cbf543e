"""From limits on the unit scale to arms and effects in the reward's own units."""

import math
from itertools import combinations
from typing import Any

import numpy as np

from stream_app.analysis.result import ArmResult
from stream_app.model.status import Effect
from stream_app.stats.arrays import Floats
from stream_app.stats.evidence import Scale
from stream_app.stats.offline.designs import Fit
from stream_app.stats.summary import Interval, lift_of


def arm_results(arms: list[str], counts: Floats, fit: Fit, scale: Scale) -> list[ArmResult]:
    means = _nullable(_means(fit, scale).T)
    effective = fit.sums.w**2 / np.where(counts > 0, fit.sums.ww, 1)
    return [
        ArmResult(arm, int(units), mean, lower, upper, float(size))
        for arm, units, (mean, lower, upper), size in zip(arms, counts, means, effective, strict=True)
    ]


def pair_effects(metric: str, arms: list[str], totals: Floats, fit: Fit, scale: Scale) -> list[Effect]:
    """`totals` are the arms' summed rewards."""
    pairs = list(combinations(range(len(arms)), 2))
    earlier, later = np.array(pairs).T
    shown = fit.sums.w > 0
    effect = scale.span * _interval(
        fit.means[later] - fit.means[earlier],
        fit.limits.pair_low[later, earlier],
        -fit.limits.pair_low[earlier, later],
        shown[later] & shown[earlier],
    )
    baseline = Interval(*_means(fit, scale)[:, earlier])
    lift = lift_of(Interval(*effect), baseline, totals[earlier] == 0, scale.low)
    rows: list[Any] = _nullable(np.vstack([*effect, *lift]).T)
    return [Effect(metric, arms[j], arms[i], *row) for (i, j), row in zip(pairs, rows, strict=True)]


def _means(fit: Fit, scale: Scale) -> Floats:
    return scale.low + scale.span * _interval(fit.means, fit.limits.low, fit.limits.high, fit.sums.w > 0)


def _interval(estimate: Floats, lower: Floats, upper: Floats, known: np.ndarray) -> Floats:
    """Limits cross only where the log contradicts its own split or propensities, and are then withheld."""
    crossed = lower > upper
    held = np.where(crossed, estimate, np.clip(estimate, lower, upper))
    return np.where(known, [held, *np.where(crossed, np.nan, [lower, upper])], np.nan)


def _nullable(table: Floats) -> list[list[float | None]]:
    return [[number if math.isfinite(number) else None for number in row] for row in table.tolist()]
