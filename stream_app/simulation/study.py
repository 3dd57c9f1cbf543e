"""Many runs of one design, summed up."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields
from itertools import count

import numpy as np

from stream_app.errors import ArmstreamError
from stream_app.model.config import check_range
from stream_app.simulation.rewards import Bernoulli, Rewards
from stream_app.simulation.scoring import Scores, score
from stream_app.simulation.world import World
from stream_app.stats.arrays import Floats
from stream_app.stats.learner import Learner
from stream_app.stats.policies.base import MAX_ARMS

DEFAULT_EPOCHS = 200
MAX_WORK = 10**11  # runs x epochs x arms^2; a core does some 10^7 a second

# Runs go in batches whose arrays stay in the processor's cache, and whose open tallies fit in memory.
_BATCH_PAIRS = 50_000
_BATCH_OPEN_CELLS = 4_000_000


@dataclass(frozen=True)
class Curves:
    """Means over runs, at up to 200 points of the experiment."""

    units: Floats
    regret: Floats
    max_pair_error: Floats
    propensities: Floats  # [point, arm]


@dataclass(frozen=True)
class Study:
    policy: str
    exploration_decay: float
    means: tuple[float, ...]
    units: int
    runs: int
    regret: float  # mean reward lost against giving every unit the best arm
    even_split_regret: float
    max_pair_error: float  # the worst pair's mean absolute error at the end
    half_width: float  # of the widest interval at the end, in the median run
    miscoverage: float  # the share of runs in which any interval missed at any epoch
    units_to_winner: float | None  # in the median run; None if that run names no winner
    winner_rate: float
    wrong_winner_rate: float
    curves: Curves = field(repr=False, compare=False)

    def figures(self) -> dict[str, object]:
        """Everything but the curves."""
        return {entry.name: getattr(self, entry.name) for entry in fields(self) if entry.name != "curves"}


def simulate(
    means: Sequence[float],
    units: int,
    *,
    policy: str = "exp3eg",
    exploration_decay: float = 0.25,
    confidence: float = 0.95,
    runs: int = 1000,
    epochs: int | None = None,
    drift: float = 0.0,
    delay: int = 0,
    rewards: Rewards = Bernoulli(),  # noqa: B008 (frozen)
    seed: int = 0,
    progress: Callable[[float], None] = lambda done: None,
) -> Study:
    """Runs an experiment on arms with known `means`, `runs` times. The same seed gives the same study.

    Propensities change `epochs` times: 200 by default, or `units` for after every unit. A unit closes `delay`
    epochs after its draw. `drift` moves all means together, from -drift to +drift times their average.
    `progress` is told the share that is done.
    """
    arms = len(means)
    check_range("the number of means", arms, 2, MAX_ARMS)
    for mean in means:
        check_range("a mean", mean, -(10**12), 10**12)
    check_range("units", units, 1, 10**12)
    epochs = min(DEFAULT_EPOCHS, units) if epochs is None else epochs
    check_range("epochs", epochs, 1, min(units, 10**6))
    check_range("runs", runs, 1, 10**6)
    check_range("drift", drift, -100, 100)
    check_range("delay", delay, 0, epochs)
    check_range("seed", seed, 0, 2**64)
    if runs * epochs * arms**2 > MAX_WORK:
        raise ArmstreamError(
            f"runs x epochs x arms^2 is {runs * epochs * arms**2:.2g}; it must be at most {MAX_WORK:.0e}"
        )

    world = World(np.array(means, dtype=np.float64), units, epochs, drift, delay, rewards)
    scales, rng = [world.scale()], np.random.default_rng(seed)
    batch = max(min(_BATCH_PAIRS // arms**2, _BATCH_OPEN_CELLS // (arms * (delay + 1))), 1)
    starts, steps = range(0, runs, batch), count(1)
    batches = (
        score(
            world,
            Learner(arms, scales, policy, exploration_decay, confidence, runs=min(batch, runs - start)),
            rng,
            lambda: progress(next(steps) / (len(starts) * epochs)),
        )
        for start in starts
    )
    return study_of(world, policy, exploration_decay, batches)


def study_of(world: World, policy: str, exploration_decay: float, batches: Iterable[Scores]) -> Study:
    """Sums up the scores of a world whose runs all have the same means and units."""
    by_run: list[Floats] = []
    sums: list[Floats] = []
    for scores in batches:
        by_run.append(
            np.array([scores.regret, scores.half_width, scores.missed, scores.named_at, scores.wrong_winner])
        )
        parts = [scores.units, scores.regret_sums, scores.error_sums, scores.propensity_sums]
        sums = [total + part for total, part in zip(sums, parts, strict=True)] if sums else parts
    regret, half_width, missed, named_at, wrong = np.concatenate(by_run, axis=1)
    units, regrets, errors, propensities = (total / len(regret) for total in sums)
    curves = Curves(units, regrets, errors.max(axis=(-2, -1)), propensities)
    return Study(
        policy=policy,
        exploration_decay=exploration_decay,
        means=tuple(world.means.tolist()),
        units=int(world.units),
        runs=len(regret),
        regret=float(regret.mean()),
        even_split_regret=float(world.units * (world.means.max() - world.means).mean()),
        max_pair_error=float(curves.max_pair_error[-1]),
        half_width=float(np.median(half_width)),
        miscoverage=float(missed.mean()),
        units_to_winner=median_time(named_at),
        winner_rate=float(np.isfinite(named_at).mean()),
        wrong_winner_rate=float(wrong.mean()),
        curves=curves,
    )


def median_time(named_at: Floats) -> float | None:
    """The units by which half of the runs have a winner, if they ever do."""
    middle = float(np.sort(named_at)[(len(named_at) - 1) // 2])
    return middle if np.isfinite(middle) else None
