"""Feeding a learner by hand."""

import numpy as np


def tally(propensities, arms, rewards):
    """Of single units: `rewards` is [unit] or [metric, unit]."""
    chosen = np.asarray(arms)[:, None] == np.arange(len(propensities))
    rewards = np.atleast_2d(rewards).astype(float)
    return np.asarray(propensities), chosen.sum(0).astype(float), rewards @ chosen, rewards**2 @ chosen


def conversions(rng, propensities, means, units):
    counts = rng.multinomial(units, propensities)
    sums = rng.binomial(counts, means)[..., None, :].astype(float)
    return propensities, counts.astype(float), sums, sums


def feed(learner, means, epochs, units, seed=0):
    """Runs conversion arms under the learner's own policy, and returns every allocation."""
    rng, allocations = np.random.default_rng(seed), [learner.allocate()]
    for _ in range(epochs):
        learner.fold(*conversions(rng, allocations[-1].propensities, means, units))
        allocations.append(learner.allocate())
    return allocations
