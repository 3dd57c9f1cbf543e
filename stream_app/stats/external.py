"""Units that another system drew. Each tells the propensity of its own arm, and no other.

The engine's sums weigh a unit by the propensities of both arms of a pair. Here each arm's *floor*, the least
propensity that it has lately had, stands in for those, and a unit counts floor / propensity times. With fixed
weights that is once. docs/methods.md says what is proven.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from stream_app.model.config import MAX_EXTERNAL_WAIT_MS
from stream_app.stats.arrays import Floats
from stream_app.stats.evidence import Errors, Evidence
from stream_app.stats.memory import Remembered
from stream_app.stats.sample_ratio import MISMATCH_LEVEL, sample_ratio_p

# The rows of a tally's inverse sums, [row, arm], where v is 1 / propensity and r a reward: the least
# propensity, or 1 if it has no unit; the sums of v and of v^2; and by metric those of rv, rv^2 and (rv)^2.
LEAST, V, VV = range(3)
RV, RVV, RRVV = (slice(first, None, 3) for first in range(3, 6))

# A floor is the least propensity in an arm's latest draws: so many, or up to twice as many.
_DRAWS_REMEMBERED = 500
# With three arms or more, a floor is at most this many times the tally's own least propensity,
_MOST_OVER_LEAST = 4
# and this many times the arm's share of the units since it was last seen.
_MOST_OVER_SHARE = 8


def rows_of(metrics: Iterable[int]) -> list[int]:
    """Those that the sums of these metrics take from the sums of all."""
    return [LEAST, V, VV, *(3 * (metric + 1) + row for metric in metrics for row in range(3))]


def added(one: Floats, other: Floats) -> Floats:
    both = one + other
    both[..., LEAST, :] = np.minimum(one[..., LEAST, :], other[..., LEAST, :])
    return both


def pooled(inverse: Floats) -> Floats:
    """Over its segments, if it has any."""
    each = inverse.reshape(-1, *inverse.shape[-2:])
    together: Floats = each.sum(axis=0)
    together[LEAST] = each[:, LEAST].min(axis=0)
    return together


class Floors(Remembered):
    REMEMBERED = ("least", "draws", "unseen")

    def __init__(self, arms: int) -> None:
        self.least = np.ones((2, arms))  # in the last whole run of draws, and in the current one
        self.draws, self.unseen = np.zeros((2, arms))

    def take(self, counts: Floats, inverse: Floats, weights: Floats | None) -> Floats:
        """Those for this tally, which then joins the earlier ones."""
        floors, own, units = self.least.min(axis=0), inverse[LEAST], counts.sum()
        if len(counts) == 2:  # every unit tells both propensities, so its own draw cannot move them
            floors, counts = np.minimum(floors, own), np.full(2, units)
        else:
            floors = floors * (floors < 1) if weights is None else np.minimum(floors, weights)
            floors = np.minimum(floors, _MOST_OVER_LEAST * own)
            if weights is None:
                floors = np.minimum(floors, _MOST_OVER_SHARE * (counts + 1) / (units + self.unseen))
        self.least[1], self.draws = np.minimum(self.least[1], own), self.draws + counts
        self.unseen = (self.unseen + units) * (counts == 0)
        whole = self.draws >= _DRAWS_REMEMBERED
        self.least[0, whole], self.least[1, whole], self.draws[whole] = self.least[1, whole], 1, 0
        return np.asarray(floors)

    def errors_of(
        self,
        evidence: Evidence,
        plain: tuple[Floats, Floats, Floats],
        inverse: Floats,
        weights: Floats | None,
    ) -> Errors:
        """`plain` is the tally's counts, sums and squares. The floors become its propensities."""
        counts, spans = plain[0], evidence.spans
        floors = self.take(counts.reshape(-1, evidence.arms).sum(axis=0), pooled(inverse), weights)
        tally = evidence.errors_of(np.broadcast_to(floors, counts.shape), *plain)
        predicted = tally.predicted
        v, vv, rv, rvv, rrvv = (inverse[..., rows, :] for rows in ([V], [VV], RV, RVV, RRVV))
        errors = rv / spans - predicted * v
        squares = rrvv / spans**2 - 2 * predicted * rvv / spans + predicted**2 * vv
        return replace(tally, errors=floors * errors, squared_errors=floors**2 * np.maximum(squares, 0))


class SplitCheck(Remembered):
    """The sample-ratio test of the other system. It takes units as they enter, and so waits for no window."""

    REMEMBERED = ("floors", "counts", "expected", "variance")

    def __init__(self, arms: int) -> None:
        self.floors = Floors(arms)
        self.counts, self.expected, self.variance = np.zeros((3, arms))

    def enter(self, counts: Floats, inverse: Floats, weights: Floats | None) -> None:
        floors = self.floors.take(counts, inverse, weights)
        if len(counts) > 2 and weights is None:  # the units that are least likely to get an arm go unseen
            floors = floors / _MOST_OVER_LEAST
        expected = counts.sum() * floors
        seen = floors**2 * (inverse[VV] - inverse[V]) * (inverse[LEAST] < floors)
        self.counts, self.expected = self.counts + floors * inverse[V], self.expected + expected
        self.variance = self.variance + np.maximum(expected * (1 - floors), seen)

    def p_value(self) -> Floats:
        return sample_ratio_p(self.counts, self.expected, self.variance)


class LastingMismatch(Remembered):
    """The same test of the units that are evidence, in the order of their draws, and with a memory.

    A ramp falls short of its average share and then exceeds it, so its totals come to fit while its effects
    stay biased. A brief mismatch is forgotten, since a batch may bring one arm's units before another's.
    """

    REMEMBERED = ("check", "since_ms", "p_value")

    def __init__(self, arms: int) -> None:
        self.check, self.since_ms, self.p_value = SplitCheck(arms), -1, 1.0

    def add(self, counts: Floats, inverse: Floats, weights: Floats | None, drawn_ms: int) -> None:
        self.check.enter(counts, inverse, weights)
        if (p_value := float(self.check.p_value())) >= MISMATCH_LEVEL:
            self.since_ms = -1
        elif self.since_ms < 0:
            self.since_ms = drawn_ms
        elif drawn_ms - self.since_ms > MAX_EXTERNAL_WAIT_MS:
            self.p_value = min(self.p_value, p_value)
