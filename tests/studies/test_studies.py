"""The results page's conclusions, on smaller studies."""

import numpy as np
import pytest
from scipy.optimize import minimize

from stream_app.simulation.world import World
from stream_app.stats.learner import Learner
from tools.studies import exp3eg_claims, external, held_out, operating, ucb_inf_claims, upworthy
from tools.studies.baselines import GrowthBook, study, without_a_cycle
from tools.studies.comparison import INSTANCES, least_price

# Regret and error of the plain rule on the four instances, measured with a separate implementation.
REFERENCE = dict(zip(INSTANCES, [(290, 0.00107), (693, 0.0017), (1595, 0.0085), (720, 0.0181)], strict=True))


@pytest.mark.parametrize("name", INSTANCES)
def test_core_rule_is_within_a_tenth_of_the_reference_or_better(name):
    result, (regret, error) = study(INSTANCES[name][0], 1000, kind=Learner), REFERENCE[name]
    assert result.regret <= 1.1 * regret
    assert result.max_pair_error <= 1.1 * error


def test_five_arms_name_a_winner_a_quarter_sooner_than_the_plain_rule():
    world = World(np.array([0.03, 0.032, 0.034, 0.036, 0.042]), 200_000, epochs=40)
    plain = study(world, 1000, kind=held_out.AlteredLearner, **held_out.PLAIN)
    assert study(world, 400).units_to_winner <= min(90_000, 0.75 * plain.units_to_winner)


@pytest.mark.parametrize("means", [[0.05, 0.06], [0.2, 0.5, 0.8], [0.1, 0.12, 0.13, 0.15]])
def test_least_price_matches_a_numerical_search(means):
    means = np.array(means)

    def log_price(log_units):
        units = np.exp(np.r_[log_units, 25])
        variances = np.sort(means * (1 - means) / units)
        return np.log(units @ (means.max() - means) * variances[-2:].sum() * 2 / np.pi)

    found = minimize(log_price, np.ones(len(means) - 1), method="Nelder-Mead", tol=1e-8)
    assert least_price(means) == pytest.approx(np.exp(found.fun), rel=0.002)


@pytest.mark.parametrize("policy", ["exp3e-paper", "exp3eg"])
def test_regret_and_error_follow_the_papers_rates(policy):
    *_, slopes = exp3eg_claims.rates(policy, 0.25, runs=400, units=10**12, epochs=100)
    assert slopes == pytest.approx([0.75, -0.375, 0], abs=0.03)


@pytest.mark.parametrize("arms", [2, 3])
@pytest.mark.parametrize("system", ["A ramp: 1%, 10%, even", "By unit, 10% to 90%"])
def test_another_systems_propensities_undo_what_misleads_plain_means(system, arms):
    runs = [external.run(external.SYSTEMS[system], arms, seed) for seed in range(40)]
    missed, alarmed, error, plain, _ = np.mean(runs, axis=0)
    assert missed <= 0.05
    assert not alarmed
    assert abs(error) < 0.003 < 0.02 < plain


@pytest.mark.parametrize("design", list(operating.DESIGNS)[1:3])
def test_intervals_hold_while_an_operator_intervenes(design):
    runs = [operating.Run(*operating.DESIGNS[design], seed) for seed in range(40)]
    assert np.mean([run.play() for run in runs]) <= 0.05
    assert min(len(run.config.arms) for run in runs) == 5


def test_printed_estimate_is_unbiased_through_elimination():
    world = World(np.array([0.2, 0.8]), 8000, epochs=40)
    learner = exp3eg_claims.finished(world, 10_000, policy="exp3e-paper", confidence=0.3)
    estimates = learner.summary().paper_estimate[:, 1, 0]
    assert not learner.allocate().active[:, 0].any()
    assert estimates.mean() == pytest.approx(0.6, abs=3 * estimates.std() / 100)


@pytest.mark.parametrize("policy", ["thompson", "exp3eg-paper"])
def test_plain_learner_stands_in_for_a_policy_that_does_not_steer(policy):
    world = World(np.array([0.1, 0.13]), 30_000, epochs=15, delay=1)
    live, plain = study(world, 1000, policy=policy), study(world, 1000, **without_a_cycle(policy))
    for figure in ("regret", "half_width", "winner_rate"):
        assert getattr(plain, figure) == pytest.approx(getattr(live, figure), rel=0.08)


def test_ucb_inf_reproduces_the_reference_figures():
    result = ucb_inf_claims.trace(ucb_inf_claims.IN_THE_PAPER["UCB-INF"], ucb_inf_claims.paper_world(150))
    figures = [result[key][-1].mean() for key in ("regret", "means", "variances")]
    assert figures == pytest.approx([619, 0.33, 0.85], rel=0.1)


def test_growthbook_baseline_is_sound_when_read_once_and_is_not_fooled_by_drift():
    means = np.array([0.1, 0.11])
    assert study(World(means, 50_000, epochs=1), 2000, kind=GrowthBook).miscoverage == pytest.approx(
        0.05, abs=0.015
    )
    steady, drifting = (study(World(means, 10**6, 20, drift), 1000, kind=GrowthBook) for drift in (0, 0.5))
    assert drifting.max_pair_error == pytest.approx(steady.max_pair_error, rel=0.15)


@pytest.mark.skipif(not upworthy.FOLDER.is_dir(), reason="the Upworthy archive is not beside the repository")
def test_upworthy_tests_of_the_faulty_period_are_left_out():
    assert len(upworthy.sound_tests()) == 3824
