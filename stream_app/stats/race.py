"""By closed units, names a winner or an arm that is good enough, and withdraws a winner."""

import copy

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
    """Holds the first metric's pair sums over its units: `judged` as of the last look, and those since."""

    REMEMBERED = (
        *("judged", "unjudged", "start_units", "is_waiting", "restarts"),
        *("winner", "proven_lead", "good_enough", "withdrawn", "rival"),
    )

    def __init__(
        self, arms: int, sign: float, confidence: float, tolerance: float, runs: tuple[int, ...]
    ) -> None:
        self._arms, self._sign, self._confidence, self._tolerance = arms, sign, confidence, tolerance
        self.judged, self.unjudged = np.zeros((2, *runs, 4, arms, arms))
        self.start_units = np.zeros(runs)  # on the recent stretches' count
        self.is_waiting = np.zeros(runs, bool)  # for a cycle to begin
        self.restarts = np.zeros(runs, np.int64)
        # `withdrawn` lost its claim to `rival`, and there has been no winner since.
        self.winner, self.good_enough, self.withdrawn, self.rival = (np.full(runs, NOBODY) for _ in range(4))
        self.proven_lead = np.zeros(
            (*runs, arms)
        )  # the winner's latest lower limit above zero, over each arm

    @property
    def sums(self) -> Floats:
        return np.asarray(self.judged + self.unjudged)

    def of(self, index: int) -> "Race":
        """One of those along its first axis."""
        own = copy.copy(self)
        for name in self.REMEMBERED:
            setattr(own, name, getattr(self, name)[index, ...])
        return own

    def adopt(self, winner: int, total: Floats) -> None:
        """Takes the first rules' winner, which was named for good. One that is now beaten is withdrawn."""
        self.judged, self.winner = total, np.array(winner)
        against = self._leads(total)[:, winner]
        self._withdraw((self.winner >= 0) & (against.max() > 1), np.array(against.argmax()), 0)

    def add(self, sums: Floats) -> None:
        self.unjudged = self.unjudged + sums * ~self.is_waiting[..., None, None, None]

    def contest(self, enabled: Bools, besides: Floats | float = 0.0) -> Contest:
        return contest_of(self._leads(self.sums + besides), enabled)

    def look(self, enabled: Bools, units: float) -> None:
        """At the end of a cycle or, without one, at any time."""
        self.judged, self.unjudged = self.sums, np.zeros_like(self.unjudged)
        self.is_waiting = np.zeros_like(self.is_waiting)
        sums, rivals = self.judged, enabled[..., None, :] & ~np.eye(self._arms, dtype=bool)
        advantage, margin, weight = pairs.advantages(sums, self._sign), self._margins(sums), sums[WEIGHT]
        lead = np.where(rivals, advantage / margin, np.inf)
        own = row_of(lead, self.winner)
        faded = (self.winner >= 0) & (own.min(axis=-1) < _FADED_LEAD)
        beats_all = enabled & (lead.min(axis=-1) > 1) & rivals.any(axis=-1)
        named = (self.winner < 0) & beats_all.any(axis=-1)
        self.winner = np.where(named, beats_all.argmax(axis=-1), self.winner)
        self.withdrawn = np.where(named, NOBODY, self.withdrawn)
        limits = np.where(weight > 0, ratio(advantage - margin, weight), -np.inf)
        least = row_of(limits, self.winner)
        self.proven_lead = np.where(least > 0, least, self.proven_lead) * (self.winner >= 0)[..., None]
        worst = [np.where(rivals, x, np.inf).min(axis=-1) for x in (limits, ratio(advantage, weight))]
        self._find_good_enough(worst[0], worst[1], enabled)
        self._withdraw(faded, own.argmin(axis=-1), units)

    def review(self, recent: Stretches, last_cycle: Floats | None, enabled: Bools) -> None:
        """Withdraws a named arm that trails on some stretch, and provably does worse there than before it."""
        named = np.maximum(self.winner, self.good_enough)
        if not (named >= 0).any():
            return
        level, after = CHANGE_LEVEL / self._arms, recent.since_each()
        in_race = recent.from_on(self.start_units)
        first = in_race.argmax(axis=0)[None, ..., None, None, None]
        before = recent.past - np.take_along_axis(recent.past, first, axis=0)
        was_at_least = np.maximum(row_of(pairs.lower_limits(before, level, self._sign), named), 0)
        is_at_most = -row_of(pairs.lower_limits(after, level, self._sign).mT, named)
        allowed = self._allowed() * (self.winner < 0)[..., None]
        trails = row_of(ratio(pairs.advantages(after, self._sign), after[WEIGHT]), named) <= -allowed
        lost = (in_race[..., None] & trails & (is_at_most < was_at_least)).any(axis=0) & enabled
        if last_cycle is not None:
            lost &= row_of(self._sign * last_cycle, named) < -_TRAILING
        gone = (named >= 0) & lost.any(axis=-1)
        self._withdraw(gone, lost.argmax(axis=-1), recent.units)
        self.is_waiting = self.is_waiting | (gone & (last_cycle is not None))

    def disqualify(self, arm: int, enabled: Bools) -> None:
        """A claim does not outlast its arm, or all of its rivals."""
        alone = enabled.sum(axis=-1) < 2
        self.winner, self.good_enough = (
            np.where((named == arm) | alone, NOBODY, named) for named in (self.winner, self.good_enough)
        )

    def restart(self, where: Bools) -> None:
        """A race that has been looked at has spent its share of the error budget."""
        self.restarts = self.restarts + (where & self.judged.any(axis=(-3, -2, -1)))
        self.winner, self.good_enough = (np.where(where, NOBODY, x) for x in (self.winner, self.good_enough))
        self.judged, self.unjudged = (x * ~where[..., None, None, None] for x in (self.judged, self.unjudged))

    def lead_of(self, arm: Ints) -> tuple[Floats, Floats, Floats]:
        """Over each other arm: the advantage, less what picking a leader adds; its lower limit; and that
        arm's mean. A named arm's are as of the last look. docs/methods.md has the correction."""
        is_named = np.maximum(self.winner, self.good_enough) >= 0
        sums = np.where(is_named[..., None, None, None], self.judged, self.sums)
        advantage, margin = pairs.advantages(sums, self._sign), self._margins(sums)
        # The further a lead is past the margin, the less did passing that select it.
        bias = 2 * ratio(sums[VARIANCE] + sums[VARIANCE].mT, np.maximum(advantage, margin))
        bias *= np.minimum(ratio(margin, advantage), 1) * (self.good_enough < 0)[..., None, None]
        estimate, least, mean = (
            row_of(ratio(x, sums[WEIGHT]), arm)
            for x in (advantage - bias, advantage - margin, sums[TOTAL].mT)
        )
        # A limit holds at all times, so one that was above zero stands until the winner is withdrawn.
        least = np.where((self.winner >= 0)[..., None] & (least <= 0), self.proven_lead, least)
        return np.maximum(estimate, least), least, mean

    def advantages(self) -> tuple[Floats, Floats]:
        """[i, j], of one race: by how much a unit i is better than j, and lower limits that hold together."""
        sums, level = self.sums, self._level_after(max(int(self.restarts), 1))
        estimate = ratio(pairs.advantages(sums, self._sign), sums[WEIGHT])
        return np.where(sums[WEIGHT] > 0, estimate, np.nan), pairs.lower_limits(sums, level, self._sign)

    def _leads(self, sums: Floats) -> Floats:
        return pairs.advantages(sums, self._sign) / self._margins(sums)

    def _margins(self, sums: Floats) -> Floats:
        result = np.empty_like(sums[WEIGHT])
        for count in set(np.ravel(self.restarts).tolist()):
            own = (self.restarts == count)[..., None, None]
            np.copyto(result, pairs.margins(sums, self._level_after(count), self._sign), where=own)
        return result

    def _level_after(self, restarts: int) -> float:
        """The best arm needs no share of the first race's budget, so the later races divide that share."""
        first = winner_level(self._arms, self._confidence)
        return first / ((self._arms - 1) * restarts * (restarts + 1)) if restarts else first

    def _allowed(self) -> Floats:
        """[..., 1]: the tolerance, for each unit."""
        total, weight = (self.judged[part][..., 0, 1:].sum(axis=-1) for part in (TOTAL, WEIGHT))
        return np.asarray(self._tolerance * np.abs(ratio(total, weight)))[..., None]

    def _find_good_enough(self, least: Floats, estimate: Floats, enabled: Bools) -> None:
        """From each arm's worst lower limit and estimate against any other."""
        allowed = self._allowed()
        within = enabled & (least > -allowed) & (estimate <= _NEAR_TIE * allowed)
        # A limit that has once been passed holds for good, unless the arms have changed.
        is_named = np.arange(self._arms) == self.good_enough[..., None]
        stands = (is_named & (estimate > -allowed)).any(axis=-1)
        best = np.where(within.any(axis=-1), np.where(within, least, -np.inf).argmax(axis=-1), NOBODY)
        self.good_enough = np.where(self.winner >= 0, NOBODY, np.where(stands, self.good_enough, best))

    def _withdraw(self, where: Bools, rival: Ints, units: float) -> None:
        had_won = where & (self.winner >= 0)
        self.withdrawn = np.where(had_won, self.winner, self.withdrawn)
        self.rival = np.where(had_won, rival, self.rival)
        self.start_units = np.where(where, units, self.start_units)
        self.restart(where)


def has_changed(recent: Stretches) -> Bools:
    """Whether some pair's effect provably differs before and after some moment."""
    arms = recent.total.shape[-1]
    before, after = (
        pairs.lower_limits(sums, CHANGE_LEVEL / arms, 1.0)
        for sums in (recent.past - recent.past[0], recent.since_each())
    )
    return np.asarray((before + after.mT > 0).any(axis=(0, -2, -1)))
