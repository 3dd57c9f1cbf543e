"""Watches a learner through a simulated experiment and scores it against the truth."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from stream_app.simulation.world import World
from stream_app.stats.arrays import Bools, Floats, Ints
from stream_app.stats.learner import Learner

CHECKPOINTS = 200


@dataclass(frozen=True)
class Scores:
    # One value a run.
    regret: Floats
    worst_error: Floats  # of any pair, at the end
    half_width: Floats  # of the widest interval, at the end
    missed: Bools  # whether any interval ever missed
    named_at: Floats  # units assigned when the winner was named; infinite if none was
    wrong_winner: Bools  # a winner that is not strictly the best
    # One row a checkpoint, summed over runs so that batches add up.
    units: Floats
    regret_sums: Floats
    propensity_sums: Floats  # [checkpoint, arm]
    error_sums: Floats  # [checkpoint, arm, arm]


def score(
    world: World, learner: Learner, rng: np.random.Generator, on_epoch: Callable[[], None] = lambda: None
) -> Scores:
    """Looks at every interval after every epoch. The learner must have been made with `runs`."""
    (runs,) = learner.settings.runs
    means = np.broadcast_to(world.means, (runs, learner.settings.arms))
    truth = means[:, :, None] - means[:, None, :]
    gaps = truth.max(axis=-2)
    regret, named_at = np.zeros(runs), np.full(runs, np.inf)
    missed = np.zeros(truth.shape, dtype=np.bool_)
    checkpoints = set(np.ceil(np.linspace(0, world.epochs, CHECKPOINTS + 1)).tolist())
    rows = []
    for epoch, step in enumerate(world.play(learner, rng), start=1):
        regret += np.vecdot(step.counts, gaps)
        named_at = np.where(np.isinf(named_at) & (step.allocation.winner >= 0), step.units, named_at)
        estimate, lower, upper = (array[:, 0] for array in learner.effects())
        # [j, i]'s lower limit is minus [i, j]'s upper one, so this sees both sides.
        missed |= truth < lower
        if epoch in checkpoints:
            errors = np.abs(estimate - truth)
            rows.append(
                (np.sum(step.units + np.zeros(runs)), regret.sum(), step.propensities.sum(0), errors.sum(0))
            )
        on_epoch()
    return Scores(
        regret,
        errors.max(axis=(-2, -1)),
        (upper - lower).max(axis=(-2, -1)) / 2,
        np.asarray(missed.any(axis=(-2, -1))),
        named_at,
        _wrong(step.allocation.winner, gaps),
        *(np.array(column) for column in zip(*rows, strict=True)),
    )


def _wrong(winner: Ints, gaps: Floats) -> Bools:
    best = gaps == 0
    right = (best.sum(axis=-1) == 1) & (winner == best.argmax(axis=-1))
    wrong: Bools = (winner >= 0) & ~right
    return wrong
