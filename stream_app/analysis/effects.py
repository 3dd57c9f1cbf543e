"""From limits on the unit scale to arms and effects in the reward's own units."""

import math
from itertools import combinations

import numpy as np

from stream_app.analysis.inference.designs import Fit
from stream_app.analysis.result import ArmResult
from stream_app.model.status import Effect
from stream_app.stats.arrays import Floats
from stream_app.stats.evidence import Scale


def arm_results(arms: list[str], counts: Floats, fit: Fit, scale: Scale) -> list[ArmResult]:
    columns = _nullable(_means(fit, scale))
    effective = fit.sums.w**2 / np.where(counts > 0, fit.sums.ww, 1)
    return [
        ArmResult(arm, int(counts[a]), columns[0][a], columns[1][a], columns[2][a], float(effective[a]))
        for a, arm in enumerate(arms)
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
    base, base_low, base_high = _means(fit, scale)[:, earlier]
    # Rounding or predictions can leave the mean of an arm that earned nothing a little off zero.
    base = np.where(totals[earlier] == 0, np.nan, base)
    least = np.maximum(np.maximum(base_low, -base_high), 0.0) + 0.0  # never -0.0
    most = np.maximum(base_high, -base_low)
    divisors = [np.abs(base), np.where(effect[1] < 0, least, most), np.where(effect[2] > 0, least, most)]
    with np.errstate(divide="ignore", invalid="ignore"):
        lift = np.maximum(effect / divisors, -1.0 if scale.low >= 0 else -np.inf)
    rows = _nullable(np.vstack([effect, lift]).T)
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
