"""The least traffic that the default policy gives an arm, so that proof can catch up with steering."""

from collections.abc import Sequence

import numpy as np

from stream_app.model.config import ExperimentConfig
from stream_app.stats.arrays import Bools, Floats, Ints, ratio
from stream_app.stats.memory import Remembered
from stream_app.stats.summary import effects, lifts
from stream_app.stats.window import Window

# The share of a cycle's traffic that is spread evenly, if all arms are still in the race.
HEDGE = 0.18
# The control's least share while the leader's harm to a watched metric is an open question.
WATCH_FLOOR = 0.12
# A watched metric with no guardrail needs no more traffic once this much harm is excluded.
_HARM_WORTH_WATCHING = 0.1
# With no outcome in so many closed units, there is nothing to watch.
_UNITS_TO_SEE_AN_OUTCOME = 10_000


class CycleFloors(Remembered):
    """What each arm gets throughout a cycle: `current` from `first_epoch` on, and `earlier` before it."""

    REMEMBERED = ("current", "earlier", "first_epoch")

    def __init__(self, arms: int, runs: tuple[int, ...]) -> None:
        self.hedge = np.full((*runs, arms), HEDGE / arms)
        self.current = self.earlier = self.hedge
        self.first_epoch = 0

    def of(self, epoch: int) -> Floats:
        return self.current if epoch >= self.first_epoch else self.earlier

    def promise(self, floors: Floats, epoch: int) -> None:
        if epoch > self.first_epoch:
            self.earlier, self.first_epoch = self.current, epoch
        self.current = floors

    def hedge_all(self, epoch: int) -> None:
        """As cycles begin again, every arm is back in the race."""
        self.promise(np.maximum(self.current, self.hedge), epoch)

    def for_race(self, may_win: Bools, is_unbeaten: Bools, usual: Floats) -> Floats:
        """An arm keeps its hedge while it may yet win, and half of it until its defeat is proven."""
        least = np.minimum(usual, self.hedge)
        return np.where(may_win, self.hedge, np.maximum(self.hedge / 2 * is_unbeaten, least))


def watched_arms(config: ExperimentConfig, windows: Sequence[Window]) -> Bools:
    """Those that are not known to harm a watched metric, or to be safe."""
    undecided = np.zeros(windows[0].evidence.counts.shape, bool)
    for window in (window for window in windows if window.metrics != [0]):
        evidence = window.evidence
        lift = lifts(evidence, config.confidence, effects(evidence, config.confidence))
        for place, index in enumerate(window.metrics):
            if index:
                guardrail, sign = config.metrics[index].guardrail, evidence.scales[place].sign
                ends = [-sign * x[..., place, :, 0] for x in lift[1:]]
                limit = _HARM_WORTH_WATCHING if guardrail is None else guardrail
                is_open = (np.maximum(*ends) > limit) & (np.minimum(*ends) <= (guardrail or 0))
                is_used = evidence.squares[..., place, :].any(axis=-1, keepdims=True)
                undecided |= is_open & (is_used | (evidence.units < _UNITS_TO_SEE_AN_OUTCOME))
    return undecided


def watch_floors(watched: Bools, leader: Ints) -> Floats:
    """The control's and the leader's, while that is watched."""
    arms = np.arange(watched.shape[-1])
    leads = (arms == leader[..., None]) & (arms > 0)
    floors: Floats = WATCH_FLOOR * (((arms == 0) | leads) & (watched & leads).any(axis=-1, keepdims=True))
    return floors


def raised_to(propensities: Floats, floors: Floats) -> Floats:
    """Arms under their floors are raised to them, at the cost of the others."""
    spare = np.maximum(propensities - floors, 0)
    raised: Floats = floors + spare * ratio(
        1 - floors.sum(axis=-1, keepdims=True), spare.sum(axis=-1, keepdims=True)
    )
    return raised
