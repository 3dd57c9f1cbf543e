import numpy as np
import pytest

from stream_app.errors import ArmstreamError
from stream_app.simulation import Revenue, simulate
from stream_app.simulation.calendar import DAY_MS, Calendar
from stream_app.simulation.delays import Delays
from stream_app.simulation.driver import LiveDriver
from stream_app.simulation.loop import play
from stream_app.stats.calendar_learner import open_sums

HOUR_MS = DAY_MS // 24


def test_delays_follow_the_usual_curve_or_each_arms_mean_and_end_with_the_window():
    ages_ms = np.array([0, 1, 24, 168, 500]) * HOUR_MS
    np.testing.assert_allclose(Delays(7 * DAY_MS).share_by(ages_ms)[:, 0], [0, 0.44, 0.62, 1, 1])
    by_arm = Delays(100 * DAY_MS, (HOUR_MS, DAY_MS)).share_by(ages_ms)
    np.testing.assert_allclose([by_arm[1, 0], by_arm[2, 1]], 1 - np.exp(-1))


def test_open_units_show_the_outcomes_that_have_come_and_close_with_all_of_them():
    calendar = Calendar(10**8, 8, "4d", mean_delays=["1h", "1d"])
    world = calendar.world(np.array([2.0, 3.0]), rewards=Revenue(), epochs=32)
    driver = LiveDriver(world, runs=1, exploration_decay=0)
    learner = driver.learner
    for step in play(world, driver, np.random.default_rng(0)):
        if step.end_ms == DAY_MS:
            # Units are from 0 to 1 day old, and the mean of 1 - exp(-age) over those ages is 1 / e.
            seen = [1 - 1 / 24, np.exp(-1) / (1 - np.exp(-4))]
            np.testing.assert_allclose(
                open_sums(learner.config, learner.state().get)[0, 0] / learner.entered[0],
                world.means * seen,
                0.01,
            )
    assert learner.evidence.units.item() == pytest.approx(4 * 10**8, rel=0.02)
    np.testing.assert_allclose(learner.summary().means[0, 0], world.means, rtol=0.01)


def test_weekends_and_changes_set_each_days_means():
    calendar = Calendar(1000, 9, changes={3.5: [0.1, 0.4]}, weekend=[0.1, 0.15], start_day="Fri")
    world = calendar.world(np.array([0.1, 0.2]))
    steps = world.ends_ms.searchsorted((np.arange(9) + 0.7) * DAY_MS) - 1
    expected = [0.2, 0.15, 0.15, 0.4, 0.4, 0.4, 0.4, 0.4, 0.35]
    assert [world.means_at(step)[1] for step in steps] == pytest.approx(expected)


@pytest.mark.parametrize("size", [{"units": 14_000, "days": 14}, {"units": 14_000, "units_per_day": 1000}])
def test_regret_is_against_the_best_arm_of_the_moment(size):
    study = simulate([0.1, 0.2], **size, changes={7: [0.1, 0.0]}, policy="uniform", runs=20, epochs=14)
    assert (study.days, study.even_split_regret) == (14, pytest.approx(700))
    assert study.regret == pytest.approx(700, rel=0.01)


@pytest.mark.parametrize(
    ("window", "days", "named"), [("1h", 7, 7 + 1 / 24), ("7d", 14, 14), ("2d", 8, None)]
)
def test_a_winner_waits_until_a_whole_cycle_has_closed(window, days, named):
    study = simulate([0.1, 0.2], units_per_day=5000, days=days, window=window, runs=5, epochs=days * 2)
    assert study.days_to_winner == pytest.approx(named)


def test_a_weekend_winner_is_wrong_and_only_the_cycle_prevents_it():
    weekly = {"units_per_day": 50_000, "days": 8, "weekend": [0.1, 0.08], "start_day": "sat", "epochs": 16}
    rates = [simulate([0.1, 0.12], **weekly, cycle=x, runs=20).wrong_winner_rate for x in ("none", None)]
    assert rates == [1, 0]


def test_a_winner_that_a_late_change_overtakes_is_outdated_but_was_not_wrong():
    study = simulate([0.1, 0.2], 9000, days=9, window="1d", changes={8.5: [0.1, 0]}, runs=10, epochs=18)
    assert (study.wrong_winner_rate, study.outdated_winner_rate) == (0, 1)


def test_equal_arms_end_as_good_enough_unless_there_is_no_tolerance():
    usual, strict = (
        simulate([0.3, 0.3], 10**7, days=8, tolerance=tolerance, runs=20, epochs=16)
        for tolerance in (0.02, 0)
    )
    assert (usual.days_to_good_enough, usual.wrong_good_enough_rate) == (pytest.approx(7 + 1 / 24), 0)
    assert strict.good_enough_rate == 0


@pytest.mark.filterwarnings("error")
def test_steps_without_a_unit_are_passed_over():
    study = simulate([0.1, 0.9], units_per_day=0.5, days=20, window="3d", weekend=[0.1, 0.8], runs=3)
    assert study.units == 10
    assert 0 < study.regret < 8


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"days": None}, "give units alone, or two of"),
        ({"units": 5}, "give units alone, or two of"),
        ({"units": 5, "days": None, "units_per_day": None, "window": "7d"}, "window needs calendar time"),
        ({"days": 0}, "days is 0"),
        ({"days": 4000}, "days is 4000"),
        ({"units_per_day": float("nan")}, "units_per_day is nan"),
        ({"window": "10d"}, "no unit closes"),
        ({"window": "0s"}, "window, in ms, is 0"),
        ({"cycle": "weekly"}, "cycle is 'weekly'"),
        ({"delay": 3}, "delay counts epochs"),
        ({"mean_delays": "1h,2h,3h"}, "mean_delays has 3 values"),
        ({"mean_delays": ["0s"]}, "a mean delay, in ms, is 0"),
        ({"changes": {10: [0.1, 0.1]}}, "a change is on day 10"),
        ({"changes": {3: [0.1]}}, "a change has 1 values"),
        ({"changes": {3: [0.1, 1.5], 4: [0.1, 0.2]}}, "must be from 0 to 1"),
        ({"weekend": [0.1, float("inf")]}, "a mean is inf"),
        ({"start_day": "t"}, "start_day is 't'"),
        ({"watched": [0.1, 2]}, "a watched rate is 2"),
        ({"better": "more"}, "better is 'more'"),
        ({"tolerance": 2}, "tolerance"),
    ],
)
def test_bad_parameters_are_refused_by_name(settings, message):
    with pytest.raises(ArmstreamError, match=message):
        simulate(**{"means": [0.1, 0.2], "units_per_day": 100, "days": 10} | settings)
