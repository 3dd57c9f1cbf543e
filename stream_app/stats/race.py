"""By closed units, names a winner or an arm that is good enough, and withdraws a winner."""

import numpy as np

from stream_app.stats import pairs
from stream_app.stats.arrays import Bools, Floats, Ints, ratio
from stream_app.stats.contest import Contest, contest_of, winner_level
from stream_app.stats.memory import Remembered
from stream_app.stats.pairs import TOTAL, VARIANCE, WEIGHT, row_of
from stream_app.stats.stretches import Stretches

NOBODY = -1
# For each arm. It is strict since many stretches are tested, for as long as the experiment runs.
CHANGE_LEVEL = 0.001
# A winner's lead may sink to this share of what named it.
_FADED_LEAD = 1 / 3
# An arm that leads by more tolerances than this is about to win outright.
_NEAR_TIE = 2.0
# The standard errors that a winner must trail by over the last cycle, so that a weekend cannot unseat it.
_TRAILING = 1.0


class Race(Remembered):
    """`total` is always the first metric's pair sums over all closed units."""

    REMEMBERED = (
        "start",
        "start_units",
        "is_waiting",
        "restarts",
        "winner",
        "good_enough",
        "withdrawn",
        "rival",
    )

    def __init__(
        self, arms: int, sign: float, confidence: float, tolerance: float, runs: tuple[int, ...]
    ) -> None:
        self._arms, self._sign, self._confidence, self._tolerance = arms, sign, confidence, tolerance
        self.start, self.start_units = np.zeros((*runs, 4, arms, arms)), np.zeros(runs)
        self.is_waiting = np.zeros(runs, bool)  # for a cycle to begin
        self.restarts = np.zeros(runs, np.int64)
        # `withdrawn` lost its claim to `rival`, and there has been no winner since.
        self.winner, self.good_enough, self.withdrawn, self.rival = (np.full(runs, NOBODY) for _ in range(4))

    def adopt(self, winner: int, total: Floats) -> None:
        """Takes the first rules' winner, which was named for good. One that is now beaten is withdrawn."""
        self.winner = np.array(winner)
        against = self.leads(total)[:, winner]
        self._withdraw((self.winner >= 0) & (against.max() > 1), np.array(against.argmax()), total, 0)

    def pass_over(self, total: Floats, where: Bools) -> None:
        """Leaves the units so far out of the race."""
        self.start = np.where(where[..., None, None, None], total, self.start)

    def contest(self, total: Floats, enabled: Bools) -> Contest:
        return contest_of(self.leads(total), enabled)

    def leads(self, total: Floats) -> Floats:
        sums = total - self.start
        return pairs.advantages(sums, self._sign) / self._margins(sums)

    def look(self, total: Floats, enabled: Bools, units: float) -> Bools:
        """At the end of a cycle or, without one, at any time. Returns where a winner was withdrawn."""
        rivals = enabled[..., None, :] & ~np.eye(self._arms, dtype=bool)
        lead = np.where(rivals, self.leads(total), np.inf)
        own = row_of(lead, self.winner)
        faded: Bools = (self.winner >= 0) & (own.min(axis=-1) < _FADED_LEAD)
        beats_all = enabled & (lead.min(axis=-1) > 1) & rivals.any(axis=-1)
        named = (self.winner < 0) & beats_all.any(axis=-1)
        self.winner = np.where(named, beats_all.argmax(axis=-1), self.winner)
        self.withdrawn = np.where(named, NOBODY, self.withdrawn)
        self._find_good_enough(total - self.start, enabled, rivals)
        self._withdraw(faded, own.argmin(axis=-1), total, units)
        return faded

    def review(self, total: Floats, recent: Stretches, last_cycle: Floats | None, enabled: Bools) -> Bools:
        """Withdraws a named arm that trails on some stretch, and provably does worse there than before it."""
        named = np.maximum(self.winner, self.good_enough)
        if not (named >= 0).any():
            return np.zeros_like(self.is_waiting)
        level, after, in_race = (
            CHANGE_LEVEL / self._arms,
            recent.since_each(),
            recent.from_on(self.start_units),
        )
        first = in_race.argmax(axis=0)[None, ..., None, None, None]
        before = recent.past - np.take_along_axis(recent.past, first, axis=0)
        was_at_least = np.maximum(row_of(pairs.lower_limits(before, level, self._sign), named), 0)
        is_at_most = -row_of(pairs.lower_limits(after, level, self._sign).mT, named)
        allowed = self._allowed(total - self.start) * (self.winner < 0)[..., None]
        trails = row_of(ratio(pairs.advantages(after, self._sign), after[WEIGHT]), named) <= -allowed
        lost = (in_race[..., None] & trails & (is_at_most < was_at_least)).any(axis=0) & enabled
        if last_cycle is not None:
            lost &= row_of(self._sign * last_cycle, named) < -_TRAILING
        gone: Bools = (named >= 0) & lost.any(axis=-1)
        self._withdraw(gone, lost.argmax(axis=-1), total, recent.units)
        return gone

    def drop_claims(self, total: Floats, enabled: Bools, switched: int) -> None:
        """A claim does not outlast its arm, nor extend to an arm that it has not beaten."""
        untested = enabled[..., switched] & (row_of(self.leads(total), self.winner)[..., switched] <= 1)
        alone = enabled.sum(axis=-1) < 2
        self.winner = np.where((self.winner == switched) | untested | alone, NOBODY, self.winner)
        lapsed = (self.good_enough == switched) | enabled[..., switched] | alone
        self.good_enough = np.where(lapsed, NOBODY, self.good_enough)

    def lead_of(self, total: Floats, arm: Ints) -> tuple[Floats, Floats, Floats]:
        """Over each other arm: the advantage, less what picking a leader adds; its lower limit; and that
        arm's mean. docs/methods.md has the correction."""
        sums = total - self.start
        advantage, weight = pairs.advantages(sums, self._sign), sums[WEIGHT]
        variance = sums[VARIANCE] + sums[VARIANCE].mT
        margin = self._margins(sums)
        lowest = advantage - margin
        # The further a lead is past the margin, the less did passing that select it.
        bias = 2 * ratio(variance, advantage) * np.minimum(ratio(margin, advantage), 1)
        # An arm that is only good enough was not picked for a lead.
        corrected = advantage - bias * (self.good_enough < 0)[..., None, None]
        estimate, least, mean = (
            row_of(ratio(x, weight), arm) for x in (np.maximum(corrected, lowest), lowest, sums[TOTAL].mT)
        )
        return estimate, least, mean

    def _margins(self, sums: Floats) -> Floats:
        """The best arm needs no share of the first race's budget, so the later races divide that share."""
        first = winner_level(self._arms, self._confidence)
        result = np.empty_like(sums[WEIGHT])
        for count in set(np.ravel(self.restarts).tolist()):
            level = first / ((self._arms - 1) * count * (count + 1)) if count else first
            np.copyto(
                result,
                pairs.margins(sums, level, self._sign),
                where=(self.restarts == count)[..., None, None],
            )
        return result

    def _allowed(self, sums: Floats) -> Floats:
        """[..., 1]: the tolerance, for each unit."""
        control = ratio(sums[TOTAL][..., 0, 1:].sum(axis=-1), sums[WEIGHT][..., 0, 1:].sum(axis=-1))
        return np.asarray(self._tolerance * np.abs(control))[..., None]

    def _find_good_enough(self, sums: Floats, enabled: Bools, rivals: Bools) -> None:
        weight, advantage = sums[WEIGHT], pairs.advantages(sums, self._sign)
        allowed = self._allowed(sums)
        limits = np.where(weight > 0, ratio(advantage - self._margins(sums), weight), -np.inf)
        least, estimate = (
            np.where(rivals, x, np.inf).min(axis=-1) for x in (limits, ratio(advantage, weight))
        )
        within = enabled & (least > -allowed) & (estimate <= _NEAR_TIE * allowed)
        # A limit that has once been passed holds for good, unless the arms have changed.
        is_named = np.arange(self._arms) == self.good_enough[..., None]
        stands = (is_named & (estimate > -allowed)).any(axis=-1)
        best = np.where(within.any(axis=-1), np.where(within, least, -np.inf).argmax(axis=-1), NOBODY)
        self.good_enough = np.where(self.winner >= 0, NOBODY, np.where(stands, self.good_enough, best))

    def _withdraw(self, where: Bools, rival: Ints, total: Floats, units: float) -> None:
        had_won = where & (self.winner >= 0)
        self.withdrawn = np.where(had_won, self.winner, self.withdrawn)
        self.rival = np.where(had_won, rival, self.rival)
        self.winner, self.good_enough = (np.where(where, NOBODY, x) for x in (self.winner, self.good_enough))
        self.restarts = self.restarts + where
        self.start_units = np.where(where, units, self.start_units)
        self.pass_over(total, where)


def has_changed(recent: Stretches) -> Bools:
    """Whether some pair's effect provably differs before and after some moment."""
    arms = recent.total.shape[-1]
    before, after = (
        pairs.lower_limits(sums, CHANGE_LEVEL / arms, 1.0)
        for sums in (recent.past - recent.past[0], recent.since_each())
    )
    return np.asarray((before + after.mT > 0).any(axis=(0, -2, -1)))
