"""Verdicts, through the whole engine."""

from itertools import groupby

import pytest

from stream_app.errors import ArmstreamError
from tools.support.rig import T0, design
from tools.support.visitors import DAY, HOUR, MINUTE, Shop

PURCHASE, REFUND = {"name": "purchase"}, {"name": "refund", "better": "lower"}
ERROR = {"name": "error", "better": "lower", "window": "5m", "guardrail": 0.25}


def kinds(statuses):
    return [kind for kind, _ in groupby(status.verdict.kind for status in statuses)]


def test_open_windows_show_at_once_steer_and_prove_nothing():
    shop = Shop(window="7d", grace="1m")
    assert (shop.status().verdict.kind, shop.status().first_results_ms) == ("waiting", None)
    status = shop.run(10, 400, purchase=[0.05, 0.3])[-1]
    control, green = status.arms
    assert green.so_far["purchase"] == pytest.approx(0.3 * green.units, rel=0.1)
    assert control.so_far["purchase"] > 0 == status.closed == control.totals["purchase"]
    assert green.propensity > 0.85
    assert (status.effects[0].estimate, status.winner, status.verdict.kind) == (None, None, "waiting")
    assert status.first_results_ms == T0 + 7 * DAY + MINUTE
    closed = shop.wait(8 * DAY)
    assert [arm.totals for arm in closed.arms] == [arm.so_far for arm in status.arms]
    assert [arm.so_far for arm in closed.arms] == [arm.so_far for arm in status.arms]


@pytest.mark.parametrize("policy", ["exp3eg-paper", "thompson", "ucb"])
def test_other_policies_wait_for_closed_units(policy):
    status = Shop(window="7d", policy=policy).run(5, 400, purchase=[0.05, 0.3])[-1]
    assert [arm.propensity for arm in status.arms] == [0.5, 0.5]


def test_a_winner_is_ahead_until_a_whole_cycle_has_closed():
    statuses = Shop(window="1h").run(32, 300, 6 * HOUR, purchase=[0.1, 0.3])
    assert kinds(statuses)[-2:] == ["ahead", "ship"]
    assert [status.winner for status in statuses] == [None] * 27 + ["green"] * 5
    assert "2026-01-08 01:00" in statuses[20].verdict.next_step
    assert "armstream experiment ship shop green" in statuses[-1].verdict.text
    assert min(status.arms[0].propensity for status in statuses[:27]) >= 0.089


def test_a_weekend_does_not_elect_the_arm_that_is_worse_over_the_week():
    shop, statuses = Shop(window="1h"), []
    for day in range(14):
        statuses += shop.run(2, 1_500, 12 * HOUR, purchase=[0.3, 0.15 if day % 7 < 2 else 0.48])
    assert (statuses[3].verdict.kind, statuses[3].verdict.arm) == ("ahead", "control")
    assert {status.winner for status in statuses} == {None, "green"}
    effect = statuses[-1].effects[0]
    assert effect.lower < (5 * 0.18 - 2 * 0.15) / 7 < effect.upper


def test_a_winner_whose_lead_has_gone_is_withdrawn():
    shop = Shop()
    while not shop.run(1, 100, purchase=[0.1, 0.2])[-1].winner:
        pass
    statuses = shop.run(24, 2_000, purchase=[0.1, 0.09])
    changed = next(status for status in statuses if status.verdict.kind == "changed")
    assert (changed.winner, changed.winner_epoch, changed.winner_beaten) == (None, None, True)
    assert changed.verdict.arm == "green"
    assert "lead over control has gone" in changed.verdict.text
    assert statuses[-1].winner != "green"


def test_after_a_reversal_recent_effects_and_a_new_winner_follow_and_regret_is_withheld():
    shop = Shop()
    before = shop.run(10, 1_000, purchase=[0.1, 0.3])[-1]
    assert (before.winner, before.regret.estimate > 0) == ("green", True)
    statuses = shop.run(16, 500, purchase=[0.3, 0.1])
    assert kinds(statuses)[-2:] == ["changed", "ship"]
    last = statuses[-1]
    assert (last.winner, last.winner_beaten) == ("control", False)
    assert last.verdict.lead.at_least > 0
    assert last.effects[0].recent.lower < -0.2 < last.effects[0].recent.upper < last.effects[0].estimate + 0.2
    assert (last.regret.estimate, last.regret.even_split) == (None, None)


def test_a_near_tie_ends_as_good_enough():
    statuses = Shop(tolerance=0.1).run(30, 400, purchase=[0.4, 0.4])
    assert kinds(statuses) == ["racing", "good_enough"]
    assert statuses[-1].winner is None
    assert statuses[-1].verdict.lead.at_least < 0


def test_an_arm_that_breaks_is_no_longer_good_enough():
    shop = Shop(tolerance=0.1, policy="uniform")
    named = shop.run(12, 2_000, purchase=[0.4, 0.4])[-1].verdict
    assert named.kind == "good_enough"
    status = shop.run(2, 300, purchase=[0.1, 0.4] if named.arm == "control" else [0.4, 0.1])[-1]
    assert status.verdict.arm != named.arm
    assert not status.winner_beaten


def test_a_winner_says_what_harm_is_not_excluded():
    shop = Shop(metrics=[PURCHASE, REFUND])
    status = shop.run(10, 600, purchase=[0.1, 0.3], refund=[0.05, 0.05])[-1]
    (harm,) = status.verdict.harms
    assert (status.verdict.kind, harm.proven, harm.at_most) == ("ship", False, status.effects[1].lift_upper)
    assert "rise in refund of up to" in status.verdict.text
    assert status.arms[0].propensity == pytest.approx(0.12)


def test_a_winner_with_five_times_the_refunds_is_a_trade_off():
    status = Shop(metrics=[PURCHASE, REFUND]).run(10, 1_000, purchase=[0.1, 0.3], refund=[0.02, 0.1])[-1]
    (harm,) = status.verdict.harms
    assert (status.verdict.kind, status.verdict.arm, harm.proven) == ("trade_off", "green", True)
    assert harm.estimate == pytest.approx(4, abs=1.5)
    assert f"{harm.estimate:+.1%}" in status.verdict.text


def test_a_guardrail_disables_a_broken_arm_in_minutes_and_enable_judges_it_afresh():
    shop = Shop(arms=["control", "green", "blue"], metrics=[PURCHASE, ERROR], window="7d")
    broken = {"purchase": [0.1, 0.1, 0], "error": [0.01, 0.01, 1]}
    unit = next(each["unit"] for each in shop.visit(300, **broken) if each["arm"] == "blue")
    status = shop.run(8, 300, **broken)[-1]
    assert [(arm.disabled, arm.propensity > 0) for arm in status.arms] == [(0, 1), (0, 1), (1, 0)]
    assert "past its guardrail of 25%" in status.arms[2].disabled_because
    (receipt,) = [each for each in shop.pipeline.table.receipts() if each.by == "guardrail"]
    assert receipt.command == f"disable shop blue: {status.arms[2].disabled_because}"
    again = shop.expose(unit, shop.now)
    assert (again["arm"], again["reason"], again["propensity"]) == ("control", "disabled", None)

    shop.switch("blue", disabled=False)
    assert shop.expose(unit, shop.now)["arm"] == "blue"
    assert not shop.run(12, 300, purchase=[0.1] * 3, error=[0.01] * 3)[-1].arms[2].disabled
    assert shop.run(40, 300, **broken)[-1].arms[2].disabled


def test_harm_within_a_guardrail_disables_nothing():
    shop = Shop(metrics=[PURCHASE, ERROR | {"guardrail": 1.0}])
    status = shop.run(15, 1_000, purchase=[0.1, 0.1], error=[0.2, 0.3])[-1]
    assert not status.arms[1].disabled
    assert "worse than control on error" in status.verdict.text or status.verdict.kind == "trade_off"


def test_a_disabled_winner_is_no_winner_and_the_others_race_on():
    shop = Shop(arms=["control", "green", "blue"])
    assert shop.run(6, 600, purchase=[0.1, 0.3, 0.6])[-1].winner == "blue"
    shop.switch("blue", why="legal")
    assert (shop.status().winner, shop.status().arms[2].disabled_because) == ("green", "legal")
    shop.switch("blue", disabled=False)
    assert shop.status().winner is None


def test_switches_that_make_no_sense_are_refused():
    shop = Shop()
    with pytest.raises(ArmstreamError, match="is the control"):
        shop.switch("control")
    with pytest.raises(ArmstreamError, match="has no arm 'Green'"):
        shop.switch("Green")
    shop.switch("green")
    assert shop.expose("ann")["propensity"] == 1
    with pytest.raises(ArmstreamError, match="enable it first"):
        shop.change("shipped", "green")


def test_a_shipped_experiment_gives_the_date_and_the_arms_own_effect():
    shop = Shop(arms=["control", "green", "blue"])
    shop.run(6, 600, purchase=[0.1, 0.3, 0.6])
    shop.change("shipped", "green")
    text = shop.status().verdict.text
    assert text.startswith("green was shipped on 2026-01-01")
    assert "Against control, green changes" in text
    assert "blue is the best arm" in text


def test_taking_the_cycle_away_names_the_arm_that_is_ahead():
    shop = Shop(window="1h")
    assert shop.run(4, 500, 2 * HOUR, purchase=[0.1, 0.3])[-1].verdict.kind == "ahead"
    shop.apply(design(metrics=[PURCHASE], window="1h", cycle="none"))
    assert shop.status().winner == "green"


def weekend(shop, days):
    """Green is worse on days 0 and 1 of a week, and better over all seven."""
    rates = [[0.3, 0.1 if day % 7 < 2 else 0.5] for day in days]
    return [status for each in rates for status in shop.run(2, 1_000, 12 * HOUR, purchase=each)]


@pytest.mark.parametrize("window", ["1h", "2d"])
@pytest.mark.parametrize("testers", [1, 250])
def test_a_cycle_begins_at_the_launch_and_not_with_the_testers(testers, window):
    shop = Shop(window=window)
    shop.run(5, testers, DAY, purchase=[0.3, 0.3])
    winners = [status.winner for status in weekend(shop, range(10))]
    assert (set(winners[:13]), winners[-1]) == ({None}, "green")


def test_a_cycle_that_a_pause_cut_short_does_not_count():
    shop = Shop(window="1h")
    weekend(shop, range(2))
    shop.change("paused")
    shop.wait(5 * DAY)
    shop.change("running")
    assert [status.winner for status in weekend(shop, range(7, 14))] == [None] * 13 + ["green"]


def test_pauses_every_weekend_are_part_of_the_rhythm():
    shop = Shop(window="1h")
    for _ in range(3):
        status = shop.run(5, 500, DAY, purchase=[0.1, 0.3])[-1]
        shop.change("paused")
        shop.wait(2 * DAY)
        shop.change("running")
    assert status.winner == "green"


def test_a_silence_of_one_metric_hides_no_harm_to_another():
    shop = Shop(metrics=[PURCHASE, {"name": "signup"}, REFUND, ERROR], policy="uniform")
    rates = {"purchase": [0.1, 0.3], "signup": [0.3, 0.3], "refund": [0.02, 0.06], "error": [0.02, 0.02]}
    assert shop.run(6, 1_000, **rates)[-1].verdict.kind == "trade_off"
    shop.run(1, 1_000, **rates | {"signup": [0.3, 0]})
    status = shop.run(1, 200, **rates)[-1]
    assert (status.warnings[0].metric, status.verdict.kind) == ("signup", "trade_off")
    assert shop.run(8, 1_000, **rates | {"error": [0.02, 0.9]})[-1].arms[1].disabled


def test_an_outcome_of_a_disabled_arms_unit_leaves_the_winner_alone():
    shop = Shop(arms=["control", "green", "blue"], window="1d", cycle="none", policy="uniform")
    shop.run(2, 1_500, DAY, purchase=[0.1, 0.3, 0.2])
    shop.run(2, 1_500, DAY, purchase=[0.1, 0.3, 0])
    unit = next(each["unit"] for each in shop.visit(30) if each["arm"] == "blue")
    assert shop.wait(MINUTE).verdict.kind == "check_data"
    shop.switch("blue")
    shop.record(unit, "purchase", shop.now)
    status = shop.wait(MINUTE)
    assert (status.winner, status.warnings) == ("green", [])


def test_a_cycle_begins_again_when_the_policy_changes_the_weights():
    shop = Shop(window="1h", policy="uniform")
    weekend(shop, range(2))
    shop.apply(design(metrics=[PURCHASE], window="1h"))
    assert [status.winner for status in weekend(shop, range(2, 9))] == [None] * 13 + ["green"]


def test_a_cycle_ends_with_no_further_traffic():
    shop = Shop(window="1h")
    shop.run(13, 300, 12 * HOUR, purchase=[0.1, 0.3])
    assert (shop.wait(HOUR).winner, shop.wait(DAY).winner) == (None, "green")


def test_an_arm_that_was_mended_and_enabled_is_judged_by_its_new_units():
    shop = Shop(metrics=[PURCHASE, ERROR])
    assert shop.run(8, 1_000, purchase=[0.2, 0.01], error=[0.01, 1])[-1].verdict.kind == "trade_off"
    shop.switch("green", disabled=False)
    statuses = shop.run(12, 1_000, purchase=[0.2, 0.3], error=[0.01, 0.01])
    assert kinds(statuses)[-1] == "ship"
    assert {status.winner for status in statuses} <= {None, "green"}


def test_a_tighter_tolerance_is_tested_again():
    shop = Shop(tolerance=0.3)
    assert shop.run(4, 1_000, purchase=[0.3, 0.3])[-1].verdict.kind == "good_enough"
    shop.apply(design(metrics=[PURCHASE], tolerance=0.01))
    assert shop.status().verdict.kind == "racing"


def test_harm_that_began_lately_is_a_trade_off():
    shop = Shop(metrics=[PURCHASE, REFUND], policy="uniform")
    assert "no harm" in shop.run(16, 1_000, purchase=[0.1, 0.3], refund=[0.2, 0.1])[-1].verdict.text
    status = shop.run(6, 1_000, purchase=[0.1, 0.3], refund=[0.2, 0.4])[-1]
    assert status.effects[1].lower < 0
    assert (status.verdict.kind, status.verdict.harms[0].is_recent) == ("trade_off", True)


@pytest.mark.parametrize("rounds_before", [0, 2])
def test_no_harm_is_excluded_by_a_metric_whose_tracking_is_dead(rounds_before):
    shop = Shop(metrics=[PURCHASE, REFUND])
    shop.run(rounds_before, 1_000, purchase=[0.1, 0.3], refund=[0.2, 0.2])
    status = shop.run(8, 1_000, purchase=[0.1, 0.3], refund=[0.2, 0])[-1]
    assert (status.verdict.kind, status.verdict.harms[0].at_most) == ("ship", None)


@pytest.mark.parametrize("seed", range(4))
def test_a_winner_always_leads_at_worst(seed):
    verdicts = [status.verdict for status in Shop(seed, tolerance=0).run(40, 300, purchase=[0.2, 0.25])]
    leads = [verdict.lead for verdict in verdicts if verdict.kind == "ship"]
    assert leads
    assert all(0 < lead.at_least <= lead.estimate for lead in leads)


def test_an_arm_that_never_had_a_unit_has_no_part_in_the_regret():
    shop = Shop(arms=["control", "green", "blue"])
    shop.switch("blue")
    status = shop.run(3, 1_000, purchase=[0.1, 0.3, 0])[-1]
    assert status.regret.estimate == pytest.approx(0.2 * status.arms[0].closed, rel=0.25)
