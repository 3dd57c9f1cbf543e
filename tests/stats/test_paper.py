"""The printed algorithms against a transcription of the paper, one unit at a time."""

import math
import random

import numpy as np
import pytest

from stream_app.stats.learner import Learner, Scale
from tests.stats.tallies import feed, tally


class Transcription:
    """Algorithm 1 (EXP3E) or 2 (EXP3EG), in the paper's notation."""

    def __init__(self, algorithm, k, alpha, delta):
        self.k, self.alpha, self.t, self.r, self.a = k, alpha, 0, [0.0] * k, set(range(k))
        if algorithm == "exp3e-paper":
            self.c = 4 * (math.e**2 + 2) ** 2 * math.log(2 / delta) ** 2
            self.bound = (8 * math.e**2 + 16) * math.log(2 / delta)
        else:
            self.c = (4 * k**2 * (math.e**2 + 1) + 2) ** 2 * math.log(2 / delta) ** 2
            self.bound = 4 * (2 + 2 * k**2 * (1 + math.e**2)) * math.log(2 / delta)

    def pi(self):
        epsilon = 1 / math.sqrt(self.c * self.t) if self.t else 0
        alpha_t = 1 / (self.k * (self.t + 1) ** self.alpha)
        weights = {arm: math.exp(epsilon * self.r[arm]) for arm in self.a}
        rest = 1 - (self.k - len(self.a)) * alpha_t
        return [rest * weights[a] / sum(weights.values()) if a in self.a else alpha_t for a in range(self.k)]

    def observe(self, arm, reward):
        self.r[arm] += reward / self.pi()[arm]
        self.t += 1
        top = max(self.r[a] for a in self.a)
        self.a -= {a for a in self.a if top - self.r[a] > 2 * math.sqrt(self.c * self.t)}


@pytest.mark.parametrize(
    ("algorithm", "means", "alpha", "delta", "units"),
    [
        ("exp3e-paper", [-0.8, 0.8], 0.25, 0.05, 9000),
        ("exp3e-paper", [0.6, -0.4], 0.9, 0.7, 3000),
        ("exp3eg-paper", [0.95, -0.95], 0.5, 0.7, 24_000),
        ("exp3eg-paper", [-1, 1, -0.8], 0.25, 0.99, 60_000),
    ],
)
def test_every_step_matches_the_paper_through_elimination(algorithm, means, alpha, delta, units):
    arms, rng = len(means), random.Random(0)
    paper = Transcription(algorithm, arms, alpha, delta)
    learner = Learner(arms, [Scale(-1, 1)], algorithm, alpha, 1 - delta)
    for _ in range(units):
        pi, allocation = paper.pi(), learner.allocate()
        assert max(abs(allocation.propensities - pi)) < 1e-12
        assert allocation.active.tolist() == [arm in paper.a for arm in range(arms)]
        (arm,) = rng.choices(range(arms), pi)
        reward = 1 if rng.random() < (1 + means[arm]) / 2 else -1
        paper.observe(arm, reward)
        learner.fold(*tally(pi, [arm], [reward]))
    assert paper.a == {np.argmax(means)}
    summary = learner.summary()
    np.testing.assert_allclose(summary.paper_estimate, np.subtract.outer(paper.r, paper.r) / units)
    assert summary.paper_bound == pytest.approx(paper.bound / math.sqrt(units ** (1 - alpha)))


def test_one_lucky_reward_on_an_eliminated_arm_neither_revives_it_nor_empties_the_set():
    learner = Learner(2, [Scale()], "exp3e-paper")
    assert feed(learner, [0.1, 0.9], 10, 10_000)[-1].active.tolist() == [False, True]
    learner.fold(*tally([1e-9, 1 - 1e-9], [0], [1]))
    assert learner.allocate().active.tolist() == [False, True]


def test_other_ranges_are_divided_into_the_papers_and_reported_in_their_own_units():
    unit, wide = Learner(2, [Scale(-1, 0.5)], "exp3e-paper"), Learner(2, [Scale(-80, 40)], "exp3e-paper")
    for learner, size in ((unit, 1), (wide, 80)):
        learner.fold(*tally([0.4, 0.6], [0, 1, 1], np.array([-1, 0.5, 0.25]) * size))
    np.testing.assert_allclose(wide.allocate().propensities, unit.allocate().propensities)
    assert wide.summary().paper_estimate[1, 0] == pytest.approx(80 * (0.75 / 0.6 + 1 / 0.4) / 3)
    assert wide.summary().paper_bound == pytest.approx(80 * unit.summary().paper_bound)
