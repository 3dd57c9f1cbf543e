"""Runs of units with no outcome that chance cannot explain, as when an arm's tracking breaks."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream_app.engine.log import cells
from stream_app.model.config import UNIT_MS
from stream_app.stats.arrays import Bools, Floats, Ints, ratio
from stream_app.stats.memory import Remembered
from stream_app.stats.silence import EXPECTED_OUTCOMES, scoring_units, surprise

QUIET_MS = UNIT_MS["h"]
# Open units have had only some of their outcomes, so it takes this many times more of them to show a lack.
OPEN_UNITS_FACTOR = 5
# A day's rhythm can lower a rate several times over, so a well-known rate must miss this many outcomes.
MISSING_OUTCOMES = 40
# Testers nearly all score, so the first real units must not look like a silence.
FEWEST_QUIET_UNITS = 300


class Stopped(NamedTuple):
    everywhere: Bools  # by metric
    alone: Bools  # by metric and arm
    units: Floats  # since the last outcome; the last column is of all arms


class Silences(Remembered):
    """By metric and arm, with one more column for all arms together."""

    REMEMBERED = (
        *("sums", "squares", "closed", "quiet_closed", "entered_by_last", "last_ms", "longest_ms"),
        *("others_by_last", "first_heard_ms", "late_start", "missed_units"),
    )

    def __init__(self, arms: int, metrics: int) -> None:
        shape = metrics, arms + 1
        self.sums, self.squares = np.zeros((2, *shape))  # of rewards so far
        # Closed units: all of them, and those since the last one that scored.
        self.closed, self.quiet_closed = np.zeros((2, *shape))
        self.entered_by_last, self.last_ms, self.longest_ms = np.zeros((3, *shape))  # as of the last outcome
        self.others_by_last = np.zeros((2, *shape))  # likewise the other arms' units that scored, and entered
        self.first_heard_ms = np.zeros((metrics, 1))
        # The units before an arm's first outcome, while other arms had some, until that proves a silence.
        self.late_start = np.zeros(shape)
        self.missed_units = np.zeros((metrics, arms))  # in silences of one arm that have ended

    def stopped(self, entered: Floats, now_ms: int, grace_ms: int, thinning: Floats) -> Stopped:
        """`thinning` is the share of its earlier rate that an arm can expect of the units it now gets."""
        entered = _with_all(entered)
        since = entered - self.entered_by_last
        # Outcomes may come in batches, so a silence is long only beside the earlier ones.
        is_long = now_ms - self.last_ms > np.maximum(QUIET_MS + grace_ms, 3 * self.longest_ms)
        quiet = np.maximum(self.quiet_closed, self.closed - self.entered_by_last)
        scoring = scoring_units(self.sums, self.squares)
        before = np.maximum(entered - np.maximum(quiet, is_long * since), scoring)
        telling = np.maximum(quiet, is_long * since / OPEN_UNITS_FACTOR)
        telling[:, :-1] *= thinning
        score = surprise(scoring, before, telling)
        found = score >= np.minimum(MISSING_OUTCOMES, 6 + 1.5 * scoring)
        units = np.maximum(quiet, since)
        everywhere = found[:, -1] & (units[:, -1] >= FEWEST_QUIET_UNITS)
        # Closed tallies show a silence even if all of it was reported at once, with no rate since to go by.
        meanwhile = self._others(entered) - self.others_by_last
        others_rate = ratio(*np.where(meanwhile[1] > 0, meanwhile, self._others(entered)))
        alone = found & (units * others_rate >= EXPECTED_OUTCOMES) & ~found[:, -1:]
        return Stopped(everywhere, alone[:, :-1], units)

    def is_overdue(self, head_starts_ms: Ints, now_ms: int, grace_ms: int) -> Bools:
        """By metric and arm: whether it has had well over the time that the metric's first outcome took."""
        return np.asarray(now_ms - self.first_heard_ms - head_starts_ms > QUIET_MS + grace_ms)

    def hear(
        self,
        changes: Floats,
        heard: Bools,
        entered: tuple[Floats, Floats],
        times: tuple[int, int, int],
        head_starts_ms: Ints,
        thinning: Floats,
    ) -> Bools:
        """Returns where one arm's silence has ended.

        `changes` are to the sums and squares. `entered` is before this tick and after it. `times` are the
        first unit's, the tick's and the grace.
        """
        (earlier, later), (first_ms, now_ms, grace_ms) = map(_with_all, entered), times
        was = self.stopped(entered[0], now_ms, grace_ms, thinning)
        heard = _with_all(heard) > 0
        ended = was.alone & heard[:, :-1]
        self.missed_units += ended * was.units[:, :-1]
        # While windows are open, an arm may only be slower, so twice as many outcomes must be missing.
        is_long = self.is_overdue(np.pad(head_starts_ms, [(0, 0), (0, 1)]), now_ms, grace_ms)
        expected = np.maximum(self.closed, is_long * earlier / 2) * ratio(*self._others(earlier))
        begins_late = heard & (self.last_ms == 0) & (expected >= EXPECTED_OUTCOMES)
        np.copyto(self.late_start, np.where(is_long, earlier, self.closed), where=begins_late)
        np.copyto(self.first_heard_ms, now_ms, where=heard[:, -1:] & (self.first_heard_ms == 0))
        self.sums += _with_all(changes[0])
        self.squares += _with_all(changes[1])

        scoring = scoring_units(self.sums, self.squares)
        since = np.maximum(later - self.late_start, scoring)
        proven = surprise(scoring, since, self.late_start) >= EXPECTED_OUTCOMES
        self.missed_units += (proven * self.late_start)[:, :-1]
        self.late_start[proven] = 0

        # After a silence of all arms, none is to blame for being heard a moment later than another.
        returned = was.everywhere[:, None] & heard[:, -1:] & (self.last_ms > 0)
        self.quiet_closed[returned | (_with_all(ended) > 0)] = 0
        heard |= returned
        silence_ms = now_ms - np.maximum(self.last_ms, first_ms)
        np.maximum(self.longest_ms, silence_ms, out=self.longest_ms, where=heard)
        np.copyto(self.last_ms, now_ms, where=heard)
        np.copyto(self.entered_by_last, later, where=heard)
        np.copyto(self.others_by_last, self._others(later), where=heard)
        return np.asarray(ended | proven[:, :-1])

    def close(self, metrics: list[int], tallies: cells.Cells) -> None:
        """[tally, arm, column], oldest first."""
        closed = _with_all(tallies[:, None, :, cells.CLOSED])
        scored = _with_all((tallies[..., cells.SQUARES_HIGH] | tallies[..., cells.SQUARES_LOW]).mT > 0) > 0
        is_quiet = ~np.logical_or.accumulate(scored[::-1])[::-1]
        self.closed[metrics] += closed.sum(axis=0)
        self.quiet_closed[metrics] = self.quiet_closed[metrics] * is_quiet[0] + (closed * is_quiet).sum(
            axis=0
        )

    def _others(self, entered: Floats) -> Floats:
        scoring = _with_all(scoring_units(self.sums, self.squares)[:, :-1])
        return np.stack(np.broadcast_arrays(scoring[:, -1:] - scoring, entered[..., -1:] - entered))


def _with_all(by_arm: NDArray[np.generic]) -> Floats:
    return np.concatenate([by_arm, by_arm.sum(axis=-1, keepdims=True)], axis=-1, dtype=np.float64)
