"""What holds for every policy, then each one's own rule."""

from dataclasses import astuple

import numpy as np
import pytest

from stream_app.stats.learner import Learner, Scale
from stream_app.stats.policies import POLICIES
from stream_app.stats.quadrature import chance_highest
from tests.stats.tallies import conversions, feed, tally

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
every_policy = pytest.mark.parametrize("policy", POLICIES)


def means_for(policy, arms=4):
    return np.linspace(0.2, 0.7, 2 if policy == "exp3e-paper" else arms)


@every_policy
@pytest.mark.parametrize("decay", [0, 0.25, 1])
@pytest.mark.parametrize(("arms", "units", "rates"), [(3, 1, 1), (3, 10**10, 1), (100, 40, 1), (3, 50, 0)])
def test_propensities_start_even_sum_to_one_and_never_reach_zero(policy, decay, arms, units, rates):
    means = means_for(policy, arms) * rates
    allocations = feed(Learner(len(means), [Scale()], policy, decay), means, 15, units)
    propensities = np.array([each.propensities for each in allocations])
    np.testing.assert_allclose(propensities[0], 1 / len(means))
    np.testing.assert_allclose(propensities.sum(-1), 1, atol=1e-12)
    assert propensities.min() > 0
    assert all(each.active.any() for each in allocations)
    if policy != "epsilon-greedy" and not policy.endswith("paper"):
        floors = np.maximum(units * np.arange(16.0), 1) ** -decay / len(means)
        assert (propensities.min(-1) >= floors * (1 - 1e-12)).all()


@every_policy
@pytest.mark.parametrize("higher_is_better", [True, False])
def test_traffic_moves_to_the_best_arm(policy, higher_is_better):
    means = means_for(policy)
    last = feed(Learner(len(means), [Scale(0, 1, higher_is_better)], policy), means, 40, 10**8)[-1]
    best = len(means) - 1 if higher_is_better else 0
    assert last.winner == best
    assert last.propensities[best] == 0.25 if policy == "uniform" else last.propensities[best] > 0.9


@every_policy
def test_restored_learner_continues_bit_for_bit(policy):
    means = means_for(policy)
    for size in (1, 10**8):
        original, restored = (Learner(len(means), [Scale()], policy) for _ in range(2))
        feed(original, means, 25, size)
        restored.restore(original.state())
        later = [[astuple(a) for a in feed(each, means, 25, size, seed=1)] for each in (original, restored)]
        np.testing.assert_equal(*later)
        np.testing.assert_equal(astuple(original.summary()), astuple(restored.summary()))


@every_policy
def test_policy_takes_over_from_any_other_with_the_results_unchanged(policy):
    for previous in POLICIES:
        old, new = Learner(2, [Scale()], previous), Learner(2, [Scale()], policy, exploration_decay=0.5)
        feed(old, [0.2, 0.6], 10, 500)
        new.restore(old.state())
        np.testing.assert_equal(new.effects(), old.effects())
        assert new.allocate().winner == old.allocate().winner == 1


@every_policy
def test_many_runs_at_once_equal_each_run_alone(policy):
    means, rng = means_for(policy), np.random.default_rng(0)
    together = Learner(len(means), [Scale()], policy, runs=3)
    alone = [Learner(len(means), [Scale()], policy) for _ in range(3)]
    for size in [1] * 15 + [400] * 10:
        allocation = together.allocate()
        drawn = conversions(rng, allocation.propensities, means, size)
        together.fold(*drawn)
        for run, learner in enumerate(alone):
            own = learner.allocate()
            np.testing.assert_allclose(own.propensities, allocation.propensities[run])
            assert own.winner == allocation.winner[run]
            learner.fold(*(part[run] for part in drawn))
    for name in ("estimate", "lift_lower", "even_split_regret", "sample_ratio_p"):
        expected = [getattr(learner.summary(), name) for learner in alone]
        np.testing.assert_allclose(getattr(together.summary(), name), expected)


def shares_after(policy, rewards_by_arm, **settings):
    """The rule's own shares, with the floor taken out, after each arm's rewards came one at a time."""
    arms = len(rewards_by_arm)
    learner = Learner(arms, [Scale()], policy, **settings)
    for arm, rewards in enumerate(rewards_by_arm):
        for reward in rewards:
            learner.fold(*tally(np.full(arms, 1 / arms), [arm], [reward]))
            propensities = learner.allocate().propensities
    floor = 0 if policy == "epsilon-greedy" else sum(map(len, rewards_by_arm)) ** -0.25 / arms
    return (propensities - floor) / (1 - arms * floor)


@pytest.mark.parametrize("policy", ["ucb", "ucb-inf"])
def test_untried_arms_share_the_traffic(policy):
    assert shares_after(policy, [[1, 1], [], []]) == pytest.approx([0, 0.5, 0.5])


def test_ucb_explores_more_under_a_long_horizon():
    # 1 + sqrt(2 log N / 40) against 0 + sqrt(2 log N / 10): they cross at N = e^20.
    rewards = [[1] * 40, [0] * 10]
    assert shares_after("ucb", rewards) == pytest.approx([1, 0])
    assert shares_after("ucb", rewards, planned_units=int(np.exp(19.9))) == pytest.approx([1, 0])
    assert shares_after("ucb", rewards, planned_units=int(np.exp(20.1))) == pytest.approx([0, 1])


def test_epsilon_greedy_splits_a_tenth_evenly():
    assert shares_after("epsilon-greedy", [[0, 1], [1, 1]]) == pytest.approx([0.05, 0.95])


def test_ucb_inf_gives_a_tenth_by_the_papers_draw_while_a_variance_moves():
    rewards = [[1, 0, 1, 0, 1], [0.2, 0.3, 0.9], [0, 0, 0.1, 0.6]]
    variances = np.array([np.var(each, ddof=1) for each in rewards])
    freedom = np.array([4, 2, 3])
    draws = np.random.default_rng(0).normal(variances / freedom, variances / freedom**0.5, (10**6, 3))
    expected = 0.9 * shares_after("ucb", rewards) + 0.1 * np.bincount(draws.argmax(-1)) / 10**6
    assert shares_after("ucb-inf", rewards) == pytest.approx(expected, abs=5e-4)


def test_ucb_inf_explores_an_arm_with_one_unit_first_and_is_ucb_once_variances_settle():
    assert shares_after("ucb-inf", [[1, 1], [0]], planned_units=3) == pytest.approx([0.9, 0.1])
    settled = [[1, 0] * 10, [0, 0, 1] * 7]
    assert shares_after("ucb-inf", settled) == pytest.approx(shares_after("ucb", settled))


def test_thompson_is_close_to_beta_bernoulli_sampling_on_an_even_split():
    learner, counts, wins = (
        Learner(3, [Scale()], "thompson", 1),
        np.full(3, 4000.0),
        np.array([380.0, 400, 415]),
    )
    learner.fold(np.full(3, 1 / 3), counts, wins[None], wins[None])
    draws = np.random.default_rng(0).beta(1 + wins, 1 + counts - wins, (200_000, 3))
    assert learner.allocate().propensities == pytest.approx(
        np.bincount(draws.argmax(-1)) / 200_000, abs=0.005
    )


def test_default_tops_up_the_eliminated_arm_that_has_had_the_least():
    learner = Learner(3, [Scale()])
    learner.fold(*conversions(np.random.default_rng(0), np.array([0.05, 0.45, 0.5]), [0.1, 0.4, 0.6], 10**4))
    assert learner.allocate().propensities[:2] == pytest.approx(np.array([1.6, 1]) * 0.1 / 3)


@pytest.mark.parametrize("arms", [2, 5, 30])
@pytest.mark.parametrize(("decades", "tolerance"), [(2, 0.005), (4, 0.015)])
def test_chance_highest_matches_sampling_for_unequal_deviations(arms, decades, tolerance):
    rng = np.random.default_rng(arms)
    for _ in range(10):
        deviations = 10 ** rng.uniform(-decades, 0, arms)
        means = rng.normal(0, deviations)
        sampled = np.bincount(rng.normal(means, deviations, (200_000, arms)).argmax(-1), minlength=arms)
        assert chance_highest(means, deviations) == pytest.approx(sampled / 200_000, abs=tolerance)
