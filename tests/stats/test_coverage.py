"""The promise itself. docs/results.md has the same worlds with more epochs."""

from dataclasses import replace

import numpy as np
import pytest

from stream_app.stats.learner import Learner, Scale
from stream_app.stats.policies import POLICIES
from tests.stats.tallies import conversions
from tools.studies.baselines import Naive, study, without_a_cycle
from tools.studies.coverage import RUNS, WORLDS, applies


def shortened(world):
    epochs = 12 if len(world.means) > 5 else world.epochs // 4
    return replace(world, epochs=epochs, units=world.units // 4)


@pytest.mark.parametrize(
    ("name", "policy"), [(name, p) for name, world in WORLDS.items() for p in POLICIES if applies(p, world)]
)
def test_intervals_and_winners_are_wrong_in_at_most_five_percent_of_runs(name, policy):
    result = study(
        shortened(WORLDS[name]), RUNS // 4 if POLICIES[policy].steers else RUNS, **without_a_cycle(policy)
    )
    assert result.miscoverage <= 0.05
    assert result.wrong_winner_rate <= 0.05


@pytest.mark.parametrize("name", ["A/A, 2 arms at 0.5%", "5 arms, 3% to 4.2%, drift 0.5"])
def test_pooled_means_and_z_intervals_fail_the_same_test(name):
    assert study(shortened(WORLDS[name]), RUNS, kind=Naive).miscoverage > 0.2


def test_at_low_confidence_intervals_do_miss_so_they_are_not_trivially_wide():
    assert 0.1 < study(WORLDS["A/A, 2 arms at 0.5%"], RUNS // 4, confidence=0.5).miscoverage <= 0.5


@pytest.mark.parametrize("policy", ["exp3eg", "thompson", "ucb"])
def test_effects_and_lifts_hold_together_when_effects_change_and_shards_report_out_of_order(policy):
    rng, learner = np.random.default_rng(0), Learner(3, [Scale()], policy, runs=RUNS)
    waiting, missed = [], np.zeros(RUNS, dtype=bool)
    weight, weighted_means = np.zeros((2, RUNS, 3, 3))
    for epoch in range(60):
        means = np.array([0.05, 0.09 - epoch / 1500, 0.04 + epoch / 1000]) * (1 + 0.6 * np.sin(epoch / 4))
        pi = learner.allocate().propensities
        waiting += [(means, conversions(rng, pi, means, size)) for size in (1, 300, 6000)]
        while len(waiting) > 8:
            then, drawn = waiting.pop(rng.integers(len(waiting)))
            learner.fold(*drawn)
            w = drawn[1].sum(-1)[:, None, None] / (1 / drawn[0][:, :, None] + 1 / drawn[0][:, None, :])
            weight += w
            weighted_means += w * then[:, None]
            effect, lift = (
                (weighted_means - weighted_means.mT) / weight,
                weighted_means / weighted_means.mT - 1,
            )
            s = learner.summary()
            for truth, lower, upper in ((effect, s.lower, s.upper), (lift, s.lift_lower, s.lift_upper)):
                missed |= ((truth < lower[:, 0]) | (truth > upper[:, 0])).any(axis=(1, 2))
    assert missed.mean() <= 0.05
    assert np.median(s.lift_upper[:, 0, 2, 0] - s.lift_lower[:, 0, 2, 0]) < 1
