"""One experiment's statistics: tallies go in; propensities, a winner and intervals come out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream_app.errors import ArmstreamError, FormatError
from stream_app.stats.arrays import Bools, Floats
from stream_app.stats.contest import judge
from stream_app.stats.evidence import Evidence, Scale
from stream_app.stats.policies import POLICIES, Policy, Settings
from stream_app.stats.summary import Interval, Summary, effects, summarise

__all__ = ["ALGORITHM_VERSION", "Allocation", "Interval", "Learner", "Scale", "Summary"]

# Rises whenever the same tallies would give other propensities or results, or the state changes shape.
ALGORITHM_VERSION = 1
# Propensities that moved less than this share of themselves are not worth an epoch.
MIN_PROPENSITY_CHANGE = 0.01


@dataclass(frozen=True)
class Allocation:
    """With `runs`, every field has a leading axis of runs; without, the last two are an int and a bool."""

    propensities: Floats
    active: Bools
    winner: Any  # the first arm to have beaten all others, or -1
    winner_beaten: Any  # whether some arm beats the winner now
    by_segment: Floats | None = None  # each one's own propensities, if it has them

    def calls_for_an_epoch(self, held: "Allocation", *, is_due: bool, may_move: bool) -> Bools:
        """`held` has the current epoch's propensities and active arms, and the last winner."""
        new, old = (
            x.propensities[..., None, :] if x.by_segment is None else x.by_segment for x in (self, held)
        )
        moved = (np.abs(new - old) > old * MIN_PROPENSITY_CHANGE).any(axis=-2)
        has_changed = (moved | (self.active != held.active)).any(axis=-1)
        return np.asarray(is_due | (self.winner != held.winner) | (has_changed & may_move))


class Learner:
    """`scales[0]` is the optimised metric. With `runs`, that many independent experiments advance at once.

    `policy` is a name from `POLICIES` or, for a study of another design, a `Policy` subclass.
    """

    def __init__(
        self,
        arms: int,
        scales: Sequence[Scale],
        policy: str | type[Policy] = "exp3eg",
        exploration_decay: float = 0.25,
        confidence: float = 0.95,
        planned_units: int | None = None,
        runs: int | None = None,
        weights: tuple[float, ...] = (),
    ) -> None:
        if not scales:
            raise ArmstreamError("an experiment needs at least one metric")
        if isinstance(policy, str):
            if policy not in POLICIES:
                raise ArmstreamError(f"policy is {policy!r}; it must be one of {', '.join(POLICIES)}")
            policy = POLICIES[policy]
        shape = () if runs is None else (runs,)
        self.settings = Settings(arms, exploration_decay, confidence, planned_units, shape, weights)
        self.evidence = Evidence(arms, scales, shape)
        self.policy = policy(self.settings)
        self._winner = np.full(shape, -1, dtype=np.int64)

    def fold(self, propensities: Floats, counts: Floats, sums: Floats, squares: Floats) -> None:
        """Adds one whole tally: [K] propensities and counts, [M, K] sums and squares in natural units."""
        self.evidence.fold(propensities, counts, sums, squares)

    def allocate(self) -> Allocation:
        contest = judge(self.evidence, self.settings.confidence)
        named = (self._winner < 0) & (contest.active.sum(axis=-1) == 1)
        np.copyto(self._winner, contest.active.argmax(axis=-1), where=named)
        is_winner = np.arange(self.settings.arms) == self._winner[..., None]
        beaten = (is_winner & (contest.deficit > 1)).any(axis=-1)
        propensities, active = self.policy.allocate(self.evidence, contest)
        if self.settings.runs:
            return Allocation(propensities, active, self._winner.copy(), beaten)
        return Allocation(propensities, active, int(self._winner), bool(beaten))

    def effects(self) -> Interval:
        """The summary's estimate, lower and upper, without the cost of the rest."""
        return effects(self.evidence, self.settings.confidence)

    def summary(self) -> Summary:
        return summarise(self.evidence, self.settings.confidence, self.policy.paper_result(self.evidence))

    def state(self) -> dict[str, NDArray[Any]]:
        """A copy of everything mutable."""
        return {name: array.copy() for name, array in (self._shared() | self.policy.memory).items()}

    def restore(self, state: Mapping[str, NDArray[Any]]) -> None:
        """Takes the state of a learner with the same arms and scales, whatever its policy."""
        remembered = {name: array for name, array in self.policy.memory.items() if name in state}
        for name, array in (self._shared() | remembered).items():
            if name not in state or np.shape(state[name]) != array.shape:
                raise FormatError(f"the saved statistics have no {name!r} of shape {array.shape}")
            array[...] = state[name]

    def _shared(self) -> dict[str, NDArray[Any]]:
        return {name: getattr(self.evidence, name) for name in Evidence.REMEMBERED} | {"winner": self._winner}
