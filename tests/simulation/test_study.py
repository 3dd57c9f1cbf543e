import numpy as np
import pytest

from stream_app.errors import ArmstreamError
from stream_app.simulation import Gaussian, Revenue, simulate
from stream_app.simulation.driver import LiveDriver
from stream_app.simulation.loop import play
from stream_app.simulation.world import World


def test_even_split_has_the_textbook_regret_and_error():
    study = simulate([0.1, 0.2], 20_000, policy="uniform", runs=4000, epochs=20)
    assert study.even_split_regret == pytest.approx(1000)
    assert study.regret == pytest.approx(1000, rel=0.001)
    assert study.max_pair_error == pytest.approx(np.sqrt(2 / np.pi * (0.09 + 0.16) / 10_000), rel=0.04)
    assert (study.winner_rate, study.wrong_winner_rate) == (1, 0)


def test_equal_arms_cost_nothing_and_any_winner_among_them_is_wrong():
    study = simulate([0.3, 0.3], 50_000, confidence=0.5, epochs=50)
    assert (study.regret, study.units_to_winner) == (0, None)
    assert study.wrong_winner_rate == study.winner_rate > 0


def test_seed_decides_the_study():
    first, again, other = (simulate([0.1, 0.2], 5000, runs=20, epochs=10, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_batches_of_runs_add_up_and_progress_ends_at_one():
    done = []
    study = simulate(np.linspace(0.1, 0.5, 40), 1003, runs=12, epochs=7, progress=done.append)
    assert (study.runs, study.curves.units[-1]) == (12, 1003)
    assert study.curves.regret[-1] == pytest.approx(study.regret)
    np.testing.assert_allclose(study.curves.propensities.sum(-1), 1)
    assert len(done) > 7
    assert done == sorted(done)
    assert done[-1] == 1


def test_fewer_units_than_the_default_epochs_gives_an_epoch_a_unit():
    assert simulate([0.1, 0.9], 5, runs=2).curves.units.tolist() == [1, 2, 3, 4, 5]


def test_delayed_units_close_late_but_all_close():
    world = World(np.array([0.1, 0.2]), 60, epochs=6, delay=2)
    driver = LiveDriver(world, runs=1)
    steps = play(world, driver, np.random.default_rng(0))
    assert [driver.learner.evidence.counts.sum() for _ in steps] == [0, 0, 10, 20, 30, 60]


def test_drift_moves_all_means_together_about_their_stated_values():
    world = World(np.array([0.1, 0.3]), 100, epochs=2, drift=0.5)
    np.testing.assert_allclose([world.means_at(0), world.means_at(1)], [[0.05, 0.25], [0.15, 0.35]])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"means": [0.1]}, "number of means is 1"),
        ({"means": [0.1, float("nan")]}, "a mean is nan"),
        ({"means": [3, 4]}, "must be from 0 to 1"),
        ({"means": [0.01, 0.5], "drift": 0.5}, "drift included"),
        ({"means": [1, 90], "rewards": Revenue()}, "means run from 1 to 90"),
        ({"rewards": Revenue(600)}, "median_order is 600"),
        ({"rewards": Gaussian(0)}, "deviation is 0"),
        ({"units": 0}, "units is 0"),
        ({"epochs": 1001}, "epochs is 1001"),
        ({"runs": 0}, "runs is 0"),
        ({"delay": 201}, "delay is 201"),
        ({"seed": -1}, "seed is -1"),
        ({"units": 10**6, "epochs": 10**6, "runs": 10**6}, "runs x epochs"),
    ],
)
def test_bad_parameters_are_refused_by_name(settings, message):
    with pytest.raises(ArmstreamError, match=message):
        simulate(**{"means": [0.1, 0.2], "units": 1000} | settings)
