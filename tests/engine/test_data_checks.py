"""Broken data, through the whole engine: it is named, and it elects nobody."""

import pytest

from tools.support.visitors import HOUR, MINUTE, Shop

REVENUE = {"name": "revenue", "kind": "sum", "range": [0, 500]}


def held_back(status, code):
    assert (status.verdict.kind, status.winner) == ("check_data", None)
    warning = next(each for each in status.warnings if each.code == code)
    assert warning.text in status.verdict.text
    return warning.text


def test_a_slow_clock_loses_no_outcome():
    status = Shop().run(1, 200, purchase=[1, 1], after=[3_000, 500], clock=-2_000)[-1]
    assert [arm.means["purchase"] for arm in status.arms] == [1, 1]
    assert (status.winner, status.warnings) == (None, [])


@pytest.mark.parametrize(
    ("visit", "cause"),
    [
        ({"clock": [-60_000, 0]}, "early"),
        ({"after": [20_000, 100], "clock": [-19_000, 0]}, "raise the grace"),
        ({"after": [15_000, 100]}, "may be too short"),
    ],
)
def test_uneven_losses_elect_nobody(visit, cause):
    shop = Shop(policy="uniform")
    for _ in range(3):
        shop.run(1, 400, purchase=[0.3, 0.3])
        status = shop.run(1, 400, purchase=[0.3, 0.3], **visit)[-1]
    assert status.effects[0].lower > 0
    assert cause in held_back(status, "uncounted_outcomes")


def test_even_losses_are_named_and_hold_nothing_back():
    shop = Shop()
    shop.run(1, 1_000, purchase=[0.1, 0.3], clock=-60_000)
    status = shop.run(3, 1_000, purchase=[0.1, 0.3])[-1]
    assert ([each.code for each in status.warnings], status.winner) == (["uncounted_outcomes"], "green")


def test_an_arm_whose_tracking_is_dead_does_not_win_where_lower_is_better():
    status = Shop(metrics=[{"name": "churn", "better": "lower"}]).run(8, 500, churn=[0.2, 0])[-1]
    assert "green" in held_back(status, "no_outcomes")
    assert status.arms[1].propensity == 0.5


def test_an_arm_without_outcomes_shows_long_before_its_windows_close():
    status = Shop(window="7d").run(2, 1_000, purchase=[0.1, 0])[-1]
    assert "green" in held_back(status, "no_outcomes")


def test_revenue_in_cents_is_not_shipped():
    status = Shop(metrics=[REVENUE]).run(
        6, 1_000, revenue=[0.2, 0.3], value=lambda arm: 2_000 * (1 + int(arm))
    )[-1]
    assert status.effects[0].lower > 0
    assert "cents" in held_back(status, "capped")


def test_a_range_far_too_wide_is_named_with_a_better_one_before_any_window_closes():
    shop = Shop(metrics=[REVENUE | {"range": [0, 10_000]}], window="7d")
    (warning,) = shop.run(2, 2_000, revenue=[0.1, 0.1], value=lambda _: shop.rng.uniform(10, 90))[-1].warnings
    assert (warning.code, warning.holds_back) == ("wide_range", False)
    assert "[0, 300]" in warning.text


@pytest.mark.parametrize(("window", "every"), [("10s", MINUTE), ("7d", HOUR)])
def test_outcomes_that_stop_are_noticed_until_they_return(window, every):
    shop = Shop(window=window)
    assert not shop.run(4, 1_000, every, purchase=[0.1, 0.1])[-1].warnings
    assert "have stopped:" in held_back(shop.run(11, 1_000, every)[-1], "outcomes_stopped")
    assert not shop.run(1, 1_000, every, purchase=[0.1, 0.1])[-1].warnings


def test_outcomes_that_stop_in_one_arm_elect_nobody():
    shop = Shop(policy="uniform")
    shop.run(2, 1_000, purchase=[0.2, 0.2])
    assert "for control" in held_back(shop.run(2, 1_000, purchase=[0, 0.2])[-1], "outcomes_stopped")


@pytest.mark.parametrize(
    ("visit", "cause"),
    [
        ({"Purchase": [0.1, 0.1]}, "'Purchase'"),
        ({"purchse": [0.1, 0.1]}, "'purchse'"),
        ({"purchase": [0.1, 0.1], "after": 30_000}, "late"),
        ({"purchase": [0.1, 0.1], "after": 10 * MINUTE}, "late"),
        ({}, "being sent"),
    ],
)
def test_no_outcomes_come_with_their_cause(visit, cause):
    shop = Shop()
    shop.visit(2_000, **visit)
    assert cause in held_back(shop.wait(MINUTE), "no_outcomes")


def test_outcomes_under_other_ids_are_the_cause_of_none():
    shop = Shop()
    shop.visit(2_000)
    shop.record_all([{"unit": f"x{number}", "metric": "purchase"} for number in range(200)], shop.now)
    assert "same ids" in held_back(shop.wait(MINUTE), "no_outcomes")


def test_one_sender_that_spells_a_metric_its_own_way_is_named():
    status = Shop().run(2, 1_000, purchase=[0.1, 0.1], PURCHASE=[0.05, 0.05])[-1]
    assert [(each.code, "'PURCHASE'" in each.text) for each in status.warnings] == [("similar_metric", True)]


def test_a_stream_with_the_outcomes_of_all_users_is_healthy():
    """Most are of other users. Units buy before they enter and long after, and there are other events."""
    shop = Shop(metrics=[{"name": "purchase"}, REVENUE], window="5m", grace="1m")
    seen, statuses = [], []
    for number in range(30):
        coming = [f"u{400 * number + index}" for index in range(0, 400, 10)]
        others = [f"other{number}-{index}" for index in range(1_000)]
        back = [unit for unit in seen if shop.rng.random() < 0.01]
        shop.record_all([{"unit": unit, "metric": "purchase"} for unit in coming + others + back], shop.now)
        shop.now += 20_000
        rates = {"purchase": [0.1, 0.2], "revenue": [0.1, 0.2], "purchase_started": [0.4, 0.4]}
        decisions = shop.visit(400, value=lambda _: shop.rng.lognormal(3.4, 1), **rates)
        seen += [decision["unit"] for decision in decisions]
        statuses.append(shop.wait(MINUTE))
    assert [warning for status in statuses for warning in status.warnings] == []
    assert statuses[-1].verdict.kind == "ship"
    assert shop.unmatched > 20_000
    assert statuses[-1].late_outcomes > 500


def test_a_stray_outcome_does_not_hide_dead_tracking():
    shop = Shop(metrics=[{"name": "churn", "better": "lower"}], window="7d")
    tester = next(each["unit"] for each in shop.visit(20) if each["arm"] == "green")
    shop.record(tester, "churn", shop.now)
    status = shop.run(4, 1_000, churn=[0.1, 0])[-1]
    assert "Almost no" in held_back(status, "no_outcomes")
    assert status.arms[1].propensity == 0.5


@pytest.mark.parametrize(("rates", "where"), [([0, 0], "stopped:"), ([0, 0.1], "for control")])
def test_outcomes_that_stop_after_a_few_are_noticed(rates, where):
    shop = Shop(shards=8, policy="uniform")
    shop.run(1, 100, purchase=[0.1, 0.1])
    assert where in held_back(shop.run(5, 1_000, purchase=rates)[-1], "outcomes_stopped")


@pytest.mark.parametrize("rounds_before", [0, 4])
@pytest.mark.parametrize(("window", "every"), [("10s", MINUTE), ("1h", 12 * HOUR), ("2d", 12 * HOUR)])
def test_mended_tracking_does_not_release_the_result_that_it_spoilt(window, every, rounds_before):
    shop = Shop(window=window, tolerance=0)
    shop.run(rounds_before, 500, every, purchase=[0.2, 0.2])
    assert shop.run(8, 2_000, every, purchase=[0, 0.2])[-1].verdict.kind == "check_data"
    statuses = shop.run(20, 500, every, purchase=[0.2, 0.2])
    assert {status.winner for status in statuses} == {None}
    assert statuses[-1].verdict.kind == "racing"
    assert "the verdict uses only later ones" in statuses[-1].warnings[0].text


def test_an_arm_that_is_only_far_worse_raises_nothing_for_long():
    status = Shop().run(12, 1_000, purchase=[0.02, 0.5])[-1]
    assert (status.winner, status.warnings) == ("green", [])


def test_capping_of_one_arm_is_not_shipped():
    shop = Shop(metrics=[REVENUE | {"range": [-50, 500]}])
    status = shop.run(6, 1_000, revenue=[0.1, 0.6], value=lambda arm: 200 if arm else 5_000)[-1]
    assert "cents" in held_back(status, "capped")


def test_misspelt_outcomes_that_could_be_the_lead_elect_nobody():
    status = Shop(policy="uniform").run(6, 1_000, purchase=[0.08, 0.2], Purchase=[0.12, 0])[-1]
    assert "'Purchase'" in held_back(status, "similar_metric")


@pytest.mark.parametrize("seed", range(4))
def test_testers_who_all_buy_do_not_make_the_launch_look_silent(seed):
    shop = Shop(seed)
    shop.run(1, 20, purchase=[1, 1])
    assert not any(status.warnings for status in shop.run(40, 30, purchase=[0.02, 0.02]))
