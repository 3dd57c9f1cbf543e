import numpy as np
import pytest

from stream_app.errors import ArmstreamError
from stream_app.simulation import plan, simulate
from stream_app.simulation.calendar import DAY_MS
from stream_app.simulation.delays import Delays
from tools.support.rig import T0, Rig, design

SHOP = {"units_per_day": 50_000, "base_rate": 0.03, "arms": 3, "lift": 0.2, "days": 20, "window": "1s"}


def live(rates, units_per_day, days, decay, seed):
    """The status after so many days, with a window of a week."""
    arms, rng, step_ms = list("abc"), np.random.default_rng(seed), DAY_MS // 4
    rig = Rig(design(f"run{seed}", arms=arms, metrics=[{"name": "m"}], window="7d", exploration_decay=decay))
    come_by = Delays(7 * DAY_MS).share_by(np.arange(1, 29) * step_ms)[:, 0]
    due = [[] for _ in range(4 * days + 28)]
    for step, units in enumerate(np.arange(units_per_day * days).reshape(4 * days, -1)):
        drawn = [arms.index(each["arm"]) for each in rig.expose_all(units.tolist(), step * step_ms)]
        for unit in units[rng.random(len(units)) < np.array(rates)[drawn]].tolist():
            due[step + come_by.searchsorted(rng.random())].append({"unit": unit, "metric": "m"})
        if due[step]:
            rig.record_all(due[step], step * step_ms)
        rig.pipeline.advance(T0 + (step + 1) * step_ms)
    return rig.status()


def test_a_long_window_is_planned_as_the_engine_runs_it():
    result = plan(
        units_per_day=10_000, base_rate=0.05, precision=0.01, arms=3, window="7d", lift=0.2, days=14
    )
    statuses = [live([0.05, 0.05, 0.06], 10_000, 14, result.exploration_decay, seed) for seed in range(2)]
    for status in statuses:
        assert (result.units, result.closed_units) == (status.units, status.closed) == (140_000, 70_000)
        assert status.arms[0].propensity >= 0.99 * result.least_share > 0.01
        widest = max(effect.upper - effect.lower for effect in status.effects) / 2
        assert result.half_width == pytest.approx(widest, rel=0.2)
    saved = np.mean([0.01 * (status.arms[2].units - status.units / 3) for status in statuses])
    assert 183 < result.conversions_saved < 370
    assert result.conversions_saved == pytest.approx(saved, rel=0.3)


def test_plan_is_the_greatest_decay_that_fresh_runs_bear_out():
    result = plan(**SHOP | {"arms": 2, "units_per_day": 10_000}, precision=0.006)
    chosen, obvious, greedier = (
        simulate(
            [0.03, best],
            200_000,
            exploration_decay=result.exploration_decay + more,
            runs=100,
            epochs=80,
            seed=9,
        )
        for best, more in ((0.036, 0), (0.06, 0), (0.06, 0.05))
    )
    assert max(chosen.half_width, obvious.half_width) <= 0.006 < greedier.half_width
    assert result.days_to_winner == pytest.approx(chosen.units_to_winner / 10_000, rel=0.2)
    assert result.conversions_saved == pytest.approx(600 - chosen.regret, rel=0.05)


@pytest.mark.parametrize("question", [{"precision": 0.5, "days": 8}, {"power": 0.8}])
def test_advice_never_starves_a_beaten_arm(question):
    result = plan(units_per_day=10**8, base_rate=0.05, **question)
    assert 0.005 <= result.least_share < 0.015
    assert result.least_share == pytest.approx(result.units**-result.exploration_decay / 2)


def test_power_is_reached_on_its_day_and_not_a_cycle_sooner():
    needs = plan(units_per_day=10_000, base_rate=0.05, lift=0.12, power=0.8).power
    on_the_day, sooner = (
        simulate(
            [0.05, 0.056], units_per_day=10_000, days=days, runs=400, epochs=2 * days, seed=3
        ).winner_rate
        for days in (int(needs.days), int(needs.days) - 7)
    )
    assert sooner < 0.8 <= on_the_day
    assert needs.days % 7 == pytest.approx(1 / 24)
    # 2 (1.96 + 0.8416)^2 (.05 x .95 + .056 x .944) / .006^2
    assert needs.fixed_sample_units == pytest.approx(43_764, abs=2)


def test_a_lift_within_the_tolerance_ends_as_good_enough_with_no_winner():
    result = plan(units_per_day=10**6, base_rate=0.05, lift=0, precision=0.01, days=8)
    assert (result.days_to_winner, result.conversions_saved, result.power) == (None, 0, None)
    assert result.days_to_good_enough == pytest.approx(7 + 1 / 24)


def test_power_beyond_ten_years_is_not_feasible():
    result = plan(units_per_day=1, base_rate=0.05)
    assert (result.feasible, result.power.days, result.power.units) == (False, None, None)


def test_too_little_traffic_is_said_with_what_would_be_enough():
    small = SHOP | {"units_per_day": 500, "precision": 0.004, "window": "1d"}
    result = plan(**small)
    assert (result.feasible, result.exploration_decay, result.conversions_saved) == (False, None, 0)
    assert result.half_width > 0.004
    assert plan(**small | {"days": result.days_needed * 1.05}).feasible
    assert not plan(**small | {"units_per_day": result.units_per_day_needed * 0.9}).feasible


def test_precision_beyond_any_traffic_offers_no_remedy():
    result = plan(**SHOP | {"units_per_day": 100}, precision=1e-9)
    assert (result.feasible, result.days_needed, result.units_per_day_needed) == (False, None, None)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"window": "20d"}, "no unit closes"),
        ({"window": "soon"}, "window is 'soon'"),
        ({"base_rate": 3}, "base_rate is 3"),
        ({"base_rate": 0.9}, "lift is 0.2"),
        ({"precision": 0}, "precision is 0"),
        ({"units_per_day": 0.001}, "number of units"),
        ({"power": 80}, "power is 80"),
        ({"power": 0.8, "lift": 0}, "lift is 0; a power needs"),
        ({"cycle": "weekly"}, "cycle is 'weekly'"),
        ({"confidence": 1}, "confidence is 1"),
    ],
)
def test_bad_parameters_are_refused_by_name(settings, message):
    with pytest.raises(ArmstreamError, match=message):
        plan(**SHOP | {"precision": 0.004} | settings)
