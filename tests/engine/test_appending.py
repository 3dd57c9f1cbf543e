"""Arms and metrics that join a running experiment."""

import json

import numpy as np
import pytest

from stream_app.audit.folder import FolderLogs
from stream_app.audit.replay import replay
from stream_app.engine.log import cells
from stream_app.engine.log.framing import Kind, kind_of
from stream_app.engine.log.records import Apply
from stream_app.errors import ArmstreamError
from stream_app.runtime.embedded.pipeline import Pipeline
from stream_app.stats.policies import POLICIES
from tools.support.lone_shard import LoneShard, under_first_rules
from tools.support.rig import GRACE, REVENUE, T0, WINDOW, Rig, design, total

PURCHASE = {"name": "purchase"}
THREE = ["control", "green", "blue"]
ROUND = 2 * WINDOW


def play(rig, rounds, rates, units=500):
    decisions = []
    for number in rounds:
        rng, at = np.random.default_rng(number), number * ROUND
        drawn = rig.expose_all(range(number * units, (number + 1) * units), at)
        bought = [each["unit"] for each in drawn if rng.random() < rates[each["arm"]]]
        rig.record_all([{"unit": unit, "metric": "purchase"} for unit in bought], at + 1)
        rig.advance(at + ROUND - 1)
        decisions += drawn
    return decisions


def effect(status, arm, versus, metric="purchase"):
    return next(e for e in status.effects if (e.arm, e.versus, e.metric) == (arm, versus, metric))


def assert_replays(rig):
    report = replay(FolderLogs(rig.store))
    assert report.ok, report.difference


@pytest.mark.parametrize("policy", sorted(set(POLICIES) - {"exp3e-paper"}))
def test_a_new_arm_is_compared_only_with_units_of_its_own_time(policy):
    rig = Rig(design(metrics=[PURCHASE], policy=policy))
    first = play(rig, range(6), {"control": 0.1, "green": 0.1})
    before = effect(rig.status(), "green", "control")
    rig.apply(design(metrics=[PURCHASE], policy=policy, arms=THREE))
    after = effect(rig.status(), "green", "control")
    assert (after.lower, after.estimate, after.upper) == (before.lower, before.estimate, before.upper)
    assert effect(rig.status(), "blue", "control").estimate is None
    play(rig, range(6, 16), dict.fromkeys(THREE, 0.5))
    status = rig.status()
    assert status.arms[2].means["purchase"] > status.arms[0].means["purchase"] + 0.05
    assert effect(status, "blue", "control").lower < 0 < effect(status, "blue", "control").upper
    assert (status.winner, status.warnings, status.sample_ratio.mismatch) == (None, [], False)
    again = rig.expose_all(range(len(first)), 17 * ROUND)
    assert [(e["arm"], e["propensity"]) for e in again] == [(e["arm"], e["propensity"]) for e in first]
    assert_replays(rig)


def test_a_new_arm_gets_a_fair_start_and_the_winner_must_beat_it_too():
    rig, rates = Rig(design(metrics=[PURCHASE])), {"control": 0.1, "green": 0.3, "blue": 0.5}
    play(rig, range(4), rates)
    assert rig.status().winner == "green"
    rig.apply(design(metrics=[PURCHASE], arms=THREE))
    status = rig.status()
    assert (status.winner, status.winner_beaten) == (None, False)
    assert status.arms[2].propensity > 1 / 3
    play(rig, range(4, 10), rates)
    assert rig.status().winner == "blue"


def test_open_units_and_unreported_ones_outlast_new_arms():
    rig = Rig(design(), design("other"), shards=3)
    for at in range(4):
        for name in ("shop", "other"):
            rig.expose_all(range(at * 100, at * 100 + 100), at, experiment=name)
        rig.record_all([{"unit": unit, "metric": "purchase"} for unit in range(at * 100, at * 100 + 30)], at)
        if at % 2:
            rig.advance(at)
        rig.apply(design(arms=["control", "green", *map(str, range(5 * at + 1))]))
    rig.pipeline = Pipeline(rig.store)
    rig.advance()
    for name in ("shop", "other"):
        assert (rig.status(name).closed, total(rig.status(name), "purchase")) == (400, 120)
    assert_replays(rig)


def test_an_external_experiment_takes_a_new_arm():
    rig = Rig(design(policy="external"))
    for unit in range(40):
        rig.expose(unit, arm=THREE[unit % 2], propensity=0.3 + unit / 100)
    rig.advance(1)
    rig.apply(design(policy="external", arms=THREE))
    assert rig.expose("new", at=2, arm="blue", propensity=0.2)["arm"] == "blue"
    assert rig.expose(7, at=2, arm="blue", propensity=0.2)["propensity"] == 0.37
    status = rig.advance()
    assert ([arm.closed for arm in status.arms], status.units_in_two_arms) == ([20, 20, 1], 1)


@pytest.mark.parametrize("window", ["2s", f"{WINDOW}ms", "30s"])
def test_a_new_metric_counts_only_the_units_drawn_from_then_on(window):
    rig = Rig(design(metrics=[PURCHASE]))
    rig.expose_all(range(50))
    rig.advance(WINDOW + GRACE)
    start = WINDOW + GRACE + 1
    rig.expose_all(range(50, 120), start)
    rig.apply(design(metrics=[PURCHASE, REVENUE | {"window": window}]))
    rig.expose_all(range(120, 200), start + 1)
    for metric in ("purchase", "revenue"):
        rig.record_all([{"unit": unit, "metric": metric, "value": 3} for unit in range(200)], start + 2)
    status = rig.advance(start + 3)
    assert [sum(arm.so_far[name] for arm in status.arms) for name in ("purchase", "revenue")] == [150, 240]
    status = rig.advance()
    assert (status.closed, total(status, "purchase"), total(status, "revenue")) == (200, 150, 240)
    assert [arm.means["revenue"] for arm in status.arms] == pytest.approx([3, 3])
    assert status.late_outcomes == 50  # the first units' purchases
    assert_replays(rig)


@pytest.mark.parametrize("settings", [{}, {"segments": {"platform": ["ios"]}}])
@pytest.mark.parametrize("order", [1, -1])
def test_one_epochs_units_may_be_reported_from_before_and_after_a_new_metric(settings, order, monkeypatch):
    rig, held = Rig(design(metrics=[PURCHASE], **settings)), []
    append = rig.store.append_to_tally_log

    def hold_tallies(data):
        return held.append(data) if kind_of(data) == Kind.TALLIES else append(data)

    monkeypatch.setattr(rig.store, "append_to_tally_log", hold_tallies)
    rig.expose_all(range(50))
    rig.pipeline.advance(T0 + 1, [0])
    rig.apply(design(metrics=[PURCHASE, REVENUE], **settings))
    rig.pipeline.advance(T0 + 2, [1])
    monkeypatch.undo()
    for data in held[::order]:
        append(data)
    assert sum(arm.units for arm in rig.advance(3).arms) == 50


def test_units_from_before_a_metric_raise_no_warning_about_it():
    rig = Rig(design(metrics=[PURCHASE]))
    play(rig, range(12), {"control": 0.1, "green": 0.3}, units=2_500)
    rig.apply(design(metrics=[PURCHASE, {"name": "share"}]))
    rig.record("stranger", "share", at=12 * ROUND)
    assert rig.advance(10**8).warnings == []


def test_a_shard_keeps_its_new_windows_through_a_snapshot():
    shard = LoneShard(design(metrics=[PURCHASE]))
    shard.expose(range(10))
    rig = Rig(design(metrics=[PURCHASE]))
    rig.apply(design(arms=THREE, metrics=[PURCHASE, REVENUE | {"window": "1m"}]))
    shard.start_epoch(rig.pipeline.table.experiments["shop"].config)
    shard.restart()
    assert "blue" in {each["arm"] for each in shard.expose(range(10, 30))}
    shard.record_all([{"unit": unit, "metric": "revenue"} for unit in range(30)], 1)
    shard.advance()
    assert (shard.closed_total(1), len(shard.tallies(cells.CLOSED)[0].arms)) == (20, 3)


def test_an_experiment_of_the_first_rules_takes_both_at_once():
    rig = Rig(under_first_rules(design(metrics=[PURCHASE])))
    rig.expose_all(range(100))
    rig.apply(design(arms=THREE))
    rig.expose_all(range(100, 200), 1)
    rig.record_all([{"unit": unit, "metric": "revenue"} for unit in range(200)], 2)
    status = rig.advance()
    assert (status.closed, total(status, "revenue")) == (200, 100)
    assert_replays(rig)


@pytest.mark.parametrize(
    "settings",
    [{"arms": ["green", "control", "blue"]}, {"arms": ["control", "blue"]}, {"metrics": [REVENUE, PURCHASE]}],
)
def test_what_is_there_cannot_move_or_go(settings):
    with pytest.raises(ArmstreamError, match="cannot change, though more may be appended"):
        Rig().apply(design(**settings))


def test_applying_the_grown_design_again_changes_nothing():
    rig, grown = Rig(design(metrics=[PURCHASE])), design(arms=THREE)
    rig.apply(grown)
    epoch = rig.status().epoch
    rig.pipeline.execute(Apply(T0, [grown]))
    assert rig.status().epoch == epoch
    assert json.dumps(rig.pipeline.table.receipts()[-2].changes["shop"]).count("->") == 2


def test_units_that_lose_their_arm_in_mid_window_do_not_dilute_its_effect():
    rig, rates = Rig(design(metrics=[PURCHASE], policy="uniform")), {"control": 0.1, "green": 0.5}
    play(rig, range(2), rates)
    before = effect(rig.status(), "green", "control")
    rig.expose_all(range(1_000, 6_000), 2 * ROUND)
    rig.switch("green")
    rig.record_all([{"unit": unit, "metric": "purchase"} for unit in range(1_000, 6_000, 10)], 2 * ROUND + 1)
    status = rig.advance()
    after = effect(status, "green", "control")
    assert status.closed == 6_000
    assert (after.lower, after.estimate, after.upper) == (before.lower, before.estimate, before.upper)


@pytest.mark.parametrize("is_broken", [False, True])
def test_a_new_arm_is_not_taken_for_broken_while_its_outcomes_are_yet_to_come(is_broken):
    hour, settings = 3_600_000, {"metrics": [PURCHASE], "window": "6h", "policy": "uniform"}
    rig, rng, drawn, warned = Rig(design(**settings)), np.random.default_rng(0), [], []
    for now in range(26):
        if now == 16:
            rig.pipeline.execute(Apply(T0 + now * hour, [design(**settings, arms=THREE)]))
        drawn.append(rig.expose_all(range(now * 900, (now + 1) * 900), now * hour))
        bought = [
            {"unit": each["unit"], "metric": "purchase"}
            for delay, rate in [(3, 0.2), (7, 0.1)]
            for each in (drawn[now - delay] if now >= delay else [])
            if rng.random() < rate and not (is_broken and each["arm"] == "blue")
        ]
        rig.record_all(bought, now * hour + 1)
        warned += [(now, warning.code) for warning in rig.advance(now * hour + 2).warnings]
    assert warned[:1] == ([(21, "no_outcomes")] if is_broken else [])


def test_a_new_metric_has_as_long_for_its_first_outcome_as_the_first_ones_had():
    rig, day = Rig(design(metrics=[PURCHASE], window="7d")), 86_400_000
    rig.expose_all(range(10))
    rig.pipeline.execute(Apply(T0 + 2 * day, [design(window="7d")]))
    for at, first, is_warned in [(2 * day, 10, False), (4 * day, 25_010, True)]:
        rig.expose_all(range(first, first + (10 if is_warned else 25_000)), at)
        assert any(warning.metric == "revenue" for warning in rig.advance(at).warnings) == is_warned
