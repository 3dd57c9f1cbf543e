from collections import deque

import numpy as np
import pytest

from stream_app.errors import ArmstreamError
from stream_app.simulation import plan, simulate
from stream_app.stats.learner import Learner, Scale

SHOP = {"units_per_day": 50_000, "base_rate": 0.03, "arms": 3, "lift": 0.2, "days": 20, "window": "1s"}


def test_plan_is_the_greatest_decay_that_fresh_runs_bear_out():
    result = plan(**SHOP, precision=0.004)
    chosen, obvious, greedier = (
        simulate([0.03, 0.03, best], result.units, exploration_decay=result.exploration_decay + more, seed=9)
        for best, more in ((0.036, 0), (0.05, 0), (0.05, 0.05))
    )
    assert max(chosen.half_width, obvious.half_width) <= 0.004 < greedier.half_width
    assert result.days_to_winner == pytest.approx(chosen.units_to_winner / 50_000, rel=0.15)
    assert result.conversions_saved == pytest.approx(4000 - chosen.regret, rel=0.02)


def finely(means, decay, units, lag):
    """The median half-width and units entered at naming, looking after each 1% more units."""
    rng, learner = np.random.default_rng(5), Learner(2, [Scale()], exploration_decay=decay, runs=300)
    entered, waiting, named_at = 0, deque(), np.full(300, np.inf)
    while entered < units or waiting:
        allocation = learner.allocate()
        named_at[np.isinf(named_at) & (allocation.winner >= 0)] = entered
        size = max(entered // 100, 10)
        if entered < units:
            size = min(size, units - entered)
            counts = rng.multinomial(size, allocation.propensities)
            sums = rng.binomial(counts, means)[:, None].astype(float)
            waiting.append((entered + size + lag, (allocation.propensities, counts * 1.0, sums, sums)))
        entered += size
        while waiting and waiting[0][0] <= entered:
            learner.fold(*waiting.popleft()[1])
    _, lower, upper = learner.effects()
    return np.median((upper - lower)[:, 0, 1, 0]) / 2, np.median(named_at)


@pytest.mark.parametrize(("window", "window_days"), [("10m", 1 / 144), ("1h", 1 / 24), ("20d", 20)])
def test_busy_site_gets_what_a_finer_schedule_gives(window, window_days):
    result = plan(units_per_day=1e6, base_rate=0.05, precision=0.005, lift=0.2, window=window)
    (width, named_at), (obvious_width, _) = (
        finely([0.05, best], result.exploration_decay, result.units, 1e6 * window_days)
        for best in (0.06, 0.075)
    )
    assert max(width, obvious_width) <= 0.005 * 1.03
    assert result.half_width == pytest.approx(width, rel=0.1)
    assert result.days_to_winner == pytest.approx(named_at / 1e6, rel=0.15)


def test_expecting_no_lift_does_not_switch_exploration_off():
    result = plan(**SHOP | {"lift": 0}, precision=0.004)
    assert result.exploration_decay == plan(**SHOP, precision=0.004).exploration_decay < 0.25
    assert (result.days_to_winner, result.conversions_saved) == (None, 0)


def test_too_little_traffic_is_said_with_what_would_be_enough():
    small = SHOP | {"units_per_day": 500, "precision": 0.004}
    result = plan(**small)
    assert (result.feasible, result.exploration_decay, result.conversions_saved) == (False, None, 0)
    assert result.half_width > 0.004
    assert plan(**small | {"days": result.days_needed * 1.03}).feasible
    assert not plan(**small | {"units_per_day": result.units_per_day_needed * 0.9}).feasible


def test_precision_beyond_any_traffic_offers_no_remedy():
    result = plan(**SHOP, precision=1e-9)
    assert (result.feasible, result.days_needed, result.units_per_day_needed) == (False, None, None)


def test_long_window_delays_the_winner_and_leaves_fewer_units():
    quick, slow = (plan(**SHOP | {"window": window}, precision=0.004) for window in ("1s", "5d"))
    assert slow.units == 750_000
    assert slow.days_to_winner == pytest.approx(quick.days_to_winner + 5, abs=0.5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"window": "20d"}, "no unit closes"),
        ({"window": "soon"}, "window is 'soon'"),
        ({"base_rate": 3}, "base_rate is 3"),
        ({"base_rate": 0.9}, "lift is 0.2"),
        ({"precision": 0}, "precision is 0"),
        ({"units_per_day": 0.001}, "number of units"),
    ],
)
def test_bad_parameters_are_refused_by_name(settings, message):
    with pytest.raises(ArmstreamError, match=message):
        plan(**SHOP | {"precision": 0.004} | settings)
