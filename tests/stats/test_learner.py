from dataclasses import astuple

import numpy as np
import pytest

from stream_app.errors import ArmstreamError, FormatError
from stream_app.stats.learner import Learner, Scale
from tests.stats.tallies import conversions, feed, tally

MEANS = np.array([0.2, 0.3, 0.5])


def test_before_any_unit_nothing_is_known_and_nothing_is_lost():
    learner = Learner(3, [Scale(), Scale(0, 50)])
    allocation, summary = learner.allocate(), learner.summary()
    assert (allocation.winner, allocation.winner_beaten, allocation.active.all()) == (-1, False, True)
    assert np.isnan([summary.estimate, summary.lift]).all()
    assert np.isnan([summary.means, summary.variances]).all()
    assert (summary.lower == -np.inf).all()
    assert (summary.upper == np.inf).all()
    assert summary.regret == (0, 0, 0)
    assert (summary.sample_ratio_p, summary.paper_estimate, summary.paper_bound) == (1, None, None)


def test_summary_recovers_known_effects_lifts_and_regret():
    learner = Learner(3, [Scale()])
    last = feed(learner, MEANS, 100, 20_000)[-1]
    summary, truth = learner.summary(), MEANS[:, None] - MEANS
    assert (last.winner, last.active.tolist()) == (2, [False, False, True])
    np.testing.assert_allclose(summary.estimate[0], truth, atol=0.01)
    np.testing.assert_allclose(summary.lift[0], truth / MEANS, atol=0.06)
    np.testing.assert_allclose(summary.variances[0], MEANS * (1 - MEANS), atol=0.01)
    np.testing.assert_allclose(summary.lower, -summary.upper.mT, rtol=1e-14)
    regret = learner.evidence.counts @ (0.5 - MEANS)
    assert 0.9 * regret < summary.regret.lower < regret < summary.regret.upper < 1.1 * regret
    assert summary.regret.estimate == pytest.approx(regret, rel=0.03)
    assert summary.even_split_regret == pytest.approx(2e6 * (0.5 - MEANS).mean(), rel=0.03)


@pytest.mark.parametrize("scale", [Scale(), Scale(-3, 5), Scale(-4, 0, False)])
def test_estimates_lie_in_their_intervals_and_lift_agrees_with_effect_from_the_first_unit(scale):
    rng, learner = np.random.default_rng(0), Learner(3, [scale])
    for size in [1] * 30 + [300] * 30:
        pi = learner.allocate().propensities
        arms = rng.choice(3, size, p=pi)
        learner.fold(*tally(pi, arms, np.where(rng.random(size) < MEANS[arms], scale.high, scale.low)))
        s = learner.summary()
        assert ((s.lower <= s.estimate) & (s.estimate <= s.upper)).all()
        assert not ((s.lift < s.lift_lower) | (s.lift > s.lift_upper)).any()
        assert ((s.lift_lower > 0) == (s.lower > 0)).all()
        assert s.regret.lower <= s.regret.estimate <= s.regret.upper
    assert (s.lower > 0).any()


@pytest.mark.parametrize("scale", [Scale(), Scale(-3, 5)])
def test_lift_over_an_arm_that_earned_nothing_has_no_estimate(scale):
    learner = Learner(3, [scale], "uniform")
    feed(learner, [0, 0.3, 0.6], 5, 1000)
    lift = learner.summary().lift[0]
    assert np.isnan(lift[:, 0]).all()
    assert lift[[0, 2], 1] == pytest.approx([-1, 1], abs=0.2)


def test_lift_is_unbounded_while_the_baseline_may_be_zero():
    learner = Learner(2, [Scale()], "uniform")
    feed(learner, [0, 0.3], 5, 1000)
    summary = learner.summary()
    assert summary.lift_lower[0, 1, 0] > 5
    assert summary.lift_upper[0, 1, 0] == np.inf
    assert summary.lift_lower[0, 0, 1] == -1


@pytest.mark.parametrize("factor", [1e-9, 250.0, -1.0, -1e12])
def test_unit_and_direction_of_a_metric_change_nothing_but_the_labels(factor):
    plain, other = Learner(3, [Scale()]), Learner(3, [Scale(*sorted([0, factor]), factor > 0)])
    rng = np.random.default_rng(0)
    for _ in range(40):
        pi, counts, sums, squares = conversions(rng, plain.allocate().propensities, MEANS, 100)
        np.testing.assert_allclose(other.allocate().propensities, pi)
        plain.fold(pi, counts, sums, squares)
        other.fold(pi, counts, sums * factor, squares * factor**2)
    expected, summary = plain.summary(), other.summary()
    assert other.allocate().winner == plain.allocate().winner == 2
    np.testing.assert_allclose(summary.estimate / factor, expected.estimate)
    np.testing.assert_allclose(summary.lower / factor, expected.lower if factor > 0 else expected.upper)
    np.testing.assert_allclose(np.array(summary.regret) / abs(factor), expected.regret)


def test_a_watched_metric_gets_the_results_it_would_get_alone_and_steers_nothing():
    both, first, second = (Learner(3, s) for s in ([Scale(), Scale(0, 9)], [Scale()], [Scale(0, 9)]))
    rng = np.random.default_rng(0)
    for _ in range(20):
        pi = both.allocate().propensities
        np.testing.assert_array_equal(first.allocate().propensities, pi)
        arms = rng.choice(3, 200, p=pi)
        rewards = np.array([rng.random(200) < MEANS[arms], rng.uniform(0, 9 - 3 * arms)])
        for learner, own in ((both, rewards), (first, rewards[0]), (second, rewards[1])):
            learner.fold(*tally(pi, arms, own))
    for name in ("estimate", "lower", "lift_upper", "variances"):
        np.testing.assert_allclose(getattr(both.summary(), name)[1], getattr(second.summary(), name)[0])


def test_winner_stays_named_and_is_flagged_when_the_arms_swap():
    learner = Learner(2, [Scale()])
    assert astuple(feed(learner, [0.2, 0.4], 10, 500)[-1])[2:4] == (1, False)
    last = feed(learner, [0.6, 0.1], 100, 2000)[-1]
    assert (last.winner, last.winner_beaten, last.active.tolist()) == (1, True, [True, False])


def test_all_arms_are_active_when_each_is_beaten():
    learner, rng = Learner(3, [Scale()]), np.random.default_rng(0)
    for turn in range(3):
        pi, means = np.roll([0.4995, 0.4995, 0.001], turn), np.roll([0.6, 0.4, 0.5], turn)
        learner.fold(*conversions(rng, pi, means, 20_000))
    assert ((learner.summary().lower[0] > 0).sum(axis=0) == 1).all()
    allocation = learner.allocate()
    assert (allocation.winner, allocation.active.all()) == (-1, True)


def test_a_fading_leader_cannot_push_two_equal_arms_far_apart():
    learner, rng = Learner(3, [Scale()]), np.random.default_rng(0)
    for pi, leader in (([0.3, 0.02, 0.68], 0.9), ([0.02, 0.3, 0.68], 0.4)):
        learner.fold(*conversions(rng, np.array(pi), [0.2, 0.2, leader], 10**6))
    assert abs(learner.summary().estimate[0, 0, 1]) < 0.01


def test_summary_and_state_leave_the_learner_alone():
    learner = Learner(3, [Scale()], "exp3eg-paper")
    feed(learner, MEANS, 3, 100)
    before = learner.state()
    learner.summary()
    for array in learner.state().values():
        array[...] = 1
    np.testing.assert_equal(learner.state(), before)


def test_state_of_another_shape_is_refused():
    with pytest.raises(FormatError, match="counts"):
        Learner(3, [Scale()]).restore(Learner(2, [Scale()]).state())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"arms": 1}, "arms is 1"),
        ({"arms": 101}, "arms is 101"),
        ({"scales": []}, "at least one metric"),
        ({"policy": "exp4"}, "policy is 'exp4'"),
        ({"policy": "exp3e-paper"}, "needs 2 arms, not 3"),
        ({"exploration_decay": float("nan")}, "exploration_decay is nan"),
        ({"confidence": 1}, "confidence is 1"),
        ({"planned_units": 0}, "planned_units is 0"),
    ],
)
def test_bad_settings_are_refused_by_name(settings, message):
    with pytest.raises(ArmstreamError, match=message):
        Learner(**{"arms": 3, "scales": [Scale()]} | settings)
