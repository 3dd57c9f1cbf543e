"""Seeded coverage where naive intervals fail, and widths against the usual fixed-sample interval."""

import numpy as np
import pytest

from stream_app.stats.boundary import boundary, tabulated_boundary
from stream_app.stats.offline import bounded, weighted
from stream_app.stats.offline.designs import fit_propensities, fit_split
from stream_app.stats.offline.ladders import covering_range, floor_below, rung_share
from stream_app.stats.offline.ratio_checks import check_split
from stream_app.stats.offline.sums import Rows

RUNS, UNITS = 100, 3000
# At 80% confidence a method that is a little too narrow shows in few runs.
BUDGET = 0.2
TIME = np.linspace(0, 1, UNITS)[:, None]
DRIFTING = 0.1 + 0.6 * TIME + np.array([0, 0.05, 0.1])


def draw(random, chances, means):
    chances = np.broadcast_to(chances, means.shape)
    arm = (random.random((len(means), 1)) > chances.cumsum(axis=1)[:, :-1]).sum(axis=1)
    shown = np.arange(len(means)), arm
    return arm, (random.random(len(means)) < means[shown]).astype(float), chances[shown]


def misses(limits, truth):
    outside = (truth < limits.low) | (truth > limits.high)
    return outside.any() or (truth[:, None] - truth < limits.pair_low - 1e-12).any()


def fit(method, arm, reward, propensity, chances):
    rows = Rows(chances.shape[-1], arm, reward, np.ones(len(arm)))
    if method in ("weights", "floor"):
        return fit_propensities(rows, propensity, chances.min() if method == "floor" else None, BUDGET)
    tied = {"ordered": 1, "coarse": UNITS // 2}.get(method)
    order = tied and np.arange(len(arm), dtype=float) // tied
    return fit_split(rows, None if method == "assumed" else chances, order, BUDGET)


def shifting(early, late):
    return np.where(TIME < 0.5, early, late)


SCENARIOS = {
    "unknown even split, drift": ("assumed", [1 / 3] * 3, DRIFTING),
    "unknown uneven split, drift": ("assumed", [0.83, 0.15, 0.02], DRIFTING),
    "rare rewards": ("assumed", [0.9, 0.1], 0 * TIME + [0.002, 0.004]),
    "known split": ("known", [0.8, 0.2], DRIFTING[:, :2]),
    "known order": ("ordered", [0.7, 0.2, 0.1], DRIFTING),
    "coarse order": ("coarse", [0.7, 0.2, 0.1], DRIFTING),
    "coarse order, high rates": ("coarse", [0.5, 0.5], 1 - DRIFTING[:, :2] / 3),
    "traffic moves with drift": ("weights", shifting([0.8, 0.1, 0.1], [0.1, 0.1, 0.8]), DRIFTING),
    "with a floor": ("floor", shifting([0.8, 0.1, 0.1], [0.1, 0.1, 0.8]), DRIFTING),
    "two arms": ("weights", shifting([0.9, 0.1], [0.2, 0.8]), DRIFTING[:, :2]),
    "tiny propensities": ("weights", shifting([0.4, 0.3, 0.3], [0.5, 0.4999, 0.0001]), DRIFTING),
    "two arms, tiny propensities": ("weights", shifting([0.5, 0.5], [0.9999, 0.0001]), DRIFTING[:, :2]),
    "an arm turned off": ("weights", shifting([0.4, 0.3, 0.3], [0.5, 0.5, 0]), DRIFTING),
}


@pytest.mark.parametrize(("method", "chances", "means"), SCENARIOS.values(), ids=SCENARIOS)
def test_all_intervals_cover_together(method, chances, means):
    random, chances = np.random.default_rng(1), np.array(chances)
    fits = [fit(method, *draw(random, chances, means), chances) for _ in range(RUNS)]
    assert np.mean([misses(each.limits, means.mean(axis=0)) for each in fits]) <= BUDGET
    assert not any(each.check and each.check.p_value < 1e-4 for each in fits)
    # Not by being empty of meaning: the first two arms' interval is under a third of what is possible.
    if chances.shape[-1] == 3 or chances.min() > 0.001:
        assert np.median([-each.limits.pair_low[0, 1] - each.limits.pair_low[1, 0] for each in fits]) < 0.6


def test_intervals_cover_at_every_look_at_a_growing_log():
    random, chances, means = np.random.default_rng(2), np.array([0.5, 0.5]), 0 * TIME + [0.3, 0.3]
    missed = naive_missed = 0
    for _ in range(40):
        columns = draw(random, chances, means)
        looks = [fit("assumed", *(c[:n] for c in columns), chances) for n in range(100, UNITS, 150)]
        missed += any(misses(look.limits, means[0]) for look in looks)
        errors = [abs(np.diff(look.means)[0]) / np.sqrt((0.21 / look.sums.w).sum()) for look in looks]
        naive_missed += max(errors) > 1.2816
    assert missed / 40 <= BUDGET < naive_missed / 40


def test_skewed_rewards_of_unknown_range_cover_the_capped_effect(study):
    random, missed = np.random.default_rng(3), 0
    for _ in range(40):
        arm = random.integers(2, size=UNITS)
        reward = (random.random(UNITS) < 0.3 + 0.3 * arm) * 10 * random.pareto(2, UNITS)
        result = study({"arm": arm, "reward": reward}, confidence=1 - BUDGET)
        top = result.reward_range[1]
        truth = 0.3 * 10 * top / (10 + top)
        assert result.capped_units == 0
        missed += not result.effects[0].lower <= truth <= result.effects[0].upper
    assert missed / 40 <= BUDGET


@pytest.mark.parametrize("design", ["assumed-split", "inverse-weighted", "ordered"])
def test_sorting_rows_changes_nothing(study, design):
    chances = shifting([0.6, 0.2, 0.2], [0.2, 0.2, 0.6]) if design == "inverse-weighted" else [1 / 3] * 3
    arm, reward, propensity = draw(np.random.default_rng(4), chances, DRIFTING)
    columns, options = {"arm": arm, "reward": reward}, {}
    if design == "inverse-weighted":
        columns["propensity"] = propensity
    if design == "ordered":
        columns["order"], options = (np.arange(UNITS) // 100).astype("datetime64[D]"), {"split": "even"}
    found = []
    for rows in (np.arange(UNITS), np.argsort(-arm), np.argsort(reward)):
        result = study({name: column[rows] for name, column in columns.items()}, **options)
        assert result.design == design
        found.append([number for e in result.effects for number in (e.estimate, e.lower, e.upper)])
    assert found[0] == pytest.approx(found[1]) == found[2]


@pytest.mark.parametrize(
    ("counts", "options", "most"),
    [
        ((10_000, 10_000), {}, 1.9),
        ((10_000, 10_000), {"split": "even", "reward_range": (0, 1)}, 1.85),
        ((18_000, 2_000), {}, 2.7),
        ((18_000, 2_000), {"split": {"a": 9, "b": 1}, "reward_range": (0, 1)}, 1.85),
    ],
)
def test_width_is_a_small_multiple_of_a_single_look_z_interval(study, counts, options, most):
    count = np.outer(counts, [0.95, 0.05]).ravel().round()
    (effect,) = study({"arm": list("aabb"), "reward": [0, 1, 0, 1], "count": count}, **options).effects
    z_width = 2 * 1.96 * np.sqrt((0.05 * 0.95 / np.array(counts)).sum())
    assert 1 < (effect.upper - effect.lower) / z_width < most


def test_rows_counts_rates_and_totals_agree(study):
    rows = {
        "arm": np.repeat(list("aabb"), [360, 40, 300, 100]),
        "reward": np.repeat([0, 1] * 2, [360, 40, 300, 100]),
    }
    forms = [
        (rows, {}),
        ({"arm": list("aabb"), "reward": [0, 1, 0, 1], "count": [360, 40, 300, 100]}, {}),
        ({"arm": list("ab"), "reward": [0.1, 0.25], "count": [400, 400]}, {}),
        ({"arm": list("ab"), "reward": [40, 100], "count": [400, 400]}, {"totals": True}),
    ]
    effects = [study(columns, reward_range=(0, 1), **options).effects[0] for columns, options in forms]
    for effect in effects:
        assert (effect.estimate, effect.lift) == pytest.approx((0.15, 1.5))
        assert (effect.lower, effect.upper) == pytest.approx((effects[0].lower, effects[0].upper))
        assert 0 < effect.lift_lower < 1.5 < effect.lift_upper


def test_range_caps_rewards_and_results_keep_their_units(study):
    result = study({"arm": list("aabb"), "reward": [-50, 2, 4, 900]}, reward_range=(-10, 10))
    assert [arm.mean for arm in result.arms] == pytest.approx([-4, 7])
    (effect,) = result.effects
    assert (result.capped_units, effect.estimate, effect.lower, effect.upper) == (
        2,
        pytest.approx(11),
        -20,
        20,
    )


def test_arm_never_shown_has_no_effect_and_fails_the_ratio_check(study):
    result = study({"arm": list("ab") * 100, "reward": [0, 1] * 100}, split=dict.fromkeys("abc", 1))
    assert result.sample_ratio.mismatch
    assert (result.arms[2].units, result.arms[2].mean) == (0, None)
    assert [(e.estimate, e.upper) for e in result.effects] == [(1, 1), (None, None), (None, None)]


def test_ratio_check_does_not_trust_chi_square_with_a_rare_arm():
    check = check_split(np.array([99.0, 1.0]), np.array([0.9995, 0.0005]))  # 1 run in 20 sees this
    assert (check.test, check.mismatch) == ("sequential", False)


def test_log_with_an_arm_filtered_out_fails_the_weights_check(study):
    arm, reward, propensity = draw(
        np.random.default_rng(5), shifting([0.4, 0.3, 0.3], [0.3, 0.3, 0.4]), DRIFTING
    )
    columns = {"arm": arm, "reward": reward, "propensity": propensity}
    assert not study(columns).sample_ratio.mismatch
    assert study({name: column[arm < 2] for name, column in columns.items()}).sample_ratio.mismatch


def test_floor_that_the_log_contradicts_fails_the_weights_check(study):
    chances = shifting([0.4, 0.3, 0.3], [0.5, 0.5, 0])
    columns = dict(
        zip(("arm", "reward", "propensity"), draw(np.random.default_rng(6), chances, DRIFTING), strict=True)
    )
    assert not study(columns).sample_ratio.mismatch
    assert study(columns, min_propensity=0.3).sample_ratio.mismatch


def test_ladders_spend_at_most_the_budget():
    assert 0.99 < sum(map(rung_share, range(-2000, 2001))) <= 1
    sizes = np.geomspace(1e-16, 1e15, 500)
    ranges = dict(covering_range(sign * size, size) for size in sizes for sign in (0, -1))
    floors = dict(map(floor_below, np.geomspace(1e-100, 0.5, 1000)))
    assert sum(ranges.values()) <= 1
    assert sum(floors.values()) <= 1
    assert all(size <= covering_range(0, size)[0][1] for size in sizes)
    assert (covering_range(0, 1)[0], covering_range(-2, 0)[0]) == ((0, 1), (-3, 3))


@pytest.mark.parametrize("rho", [bounded.RHO, weighted.RHO])
@pytest.mark.parametrize("level", [0.2, 1e-3, 1e-18])
def test_table_is_above_the_exact_boundary_at_these_settings(rho, level):
    variance = np.geomspace(1e-3, 1e12, 997)
    assert (tabulated_boundary(variance, level, rho) >= boundary(variance, level, rho)).all()


@pytest.mark.parametrize("days", [1, 2, 7])
@pytest.mark.parametrize(
    ("rate", "reward_range", "most"),
    [(0.01, (0, 1), 1.1), (0.05, (-1, 9), 1.1), (0.6, (0, 1), 1.3), (0.9, (0, 1), 1.4)],
)
def test_coarse_times_cost_little_width(study, days, rate, reward_range, most):
    random = np.random.default_rng(6)
    columns = {"arm": random.integers(2, size=20_000), "reward": random.binomial(1, rate, 20_000)}
    (plain,), (ordered,) = (
        study(columns | order, split="even", reward_range=reward_range).effects
        for order in ({}, {"order": np.arange(20_000) * days // 20_000})
    )
    assert ordered.lower < 0 < ordered.upper
    assert (ordered.upper - ordered.lower) / (plain.upper - plain.lower) < most


@pytest.mark.parametrize("reward_range", [(0, 1), (-0.7, 3)])
@pytest.mark.parametrize("order", [{}, {"order": np.arange(UNITS)}])
def test_lift_over_an_arm_that_earned_nothing_has_no_estimate(study, order, reward_range):
    arm = np.arange(1, UNITS + 1) % 2
    columns = {"arm": arm, "reward": arm * (np.arange(UNITS) % 3 == 0)} | order
    (effect,) = study(columns, split="even", reward_range=reward_range).effects
    assert effect.lift is None
    assert effect.lift_lower > 1
