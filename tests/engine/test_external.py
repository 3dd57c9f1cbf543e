"""Experiments whose arms another system chose."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

from stream_app.audit.explain import explain
from stream_app.audit.export import export
from stream_app.audit.folder import FolderLogs
from stream_app.audit.prose import story_lines
from stream_app.errors import ArmstreamError
from stream_app.model.events import BadEventError
from tools.support.rig import GRACE, T0, WINDOW, Rig, design, total

ARMS = ["control", "green", "blue"]
DAY = 86_400_000


def external(arms=2, **settings):
    return design(arms=ARMS[:arms], policy="external", **settings)


def play(rig, chances, rates, first=0, at=0, seed=0, tell=True):
    """`chances` and `rates` are by unit and arm. Returns each unit's arm and whether it bought."""
    rng, units = np.random.default_rng([seed, first]), np.arange(len(chances))
    arms = (rng.random((len(units), 1)) > np.cumsum(chances, axis=1)).sum(axis=1)
    bought = rng.random(len(units)) < np.broadcast_to(rates, np.shape(chances))[units, arms]
    events = [
        {"experiment": "shop", "unit": first + unit, "arm": ARMS[arm]}
        | ({"propensity": float(chances[unit][arm])} if tell else {})
        for unit, arm in enumerate(arms.tolist())
    ]
    rig.pipeline.assign([json.dumps(event).encode() for event in events], T0 + at)
    rig.record_all([{"unit": first + int(unit), "metric": "purchase"} for unit in units[bought]], at + 1)
    return arms, bought


def codes(status):
    return [warning.code for warning in status.warnings]


def test_fixed_weights_give_the_true_effect_a_verdict_and_exact_counts():
    rig = Rig(external(weights=[80, 20]))
    arms, bought = play(rig, [[0.8, 0.2]] * 4_000, [0.1, 0.3], tell=False)
    status = rig.advance()
    effect = status.effects[0]
    assert [arm.units for arm in status.arms] == np.bincount(arms).tolist()
    assert [arm.totals["purchase"] for arm in status.arms] == np.bincount(arms, bought).tolist()
    assert 0.1 < effect.lower < 0.2 < effect.upper < 0.3
    assert (status.winner, status.verdict.kind, codes(status)) == ("green", "ship", [])
    assert "in the system that assigns it" in status.verdict.next_step
    assert [arm.propensity for arm in status.arms] == [0.8, 0.2]


@pytest.mark.parametrize("weights", [[0.8, 0.2], [0.5, 0.3, 0.2]])
def test_it_gives_what_the_same_draws_give_an_experiment_of_our_own(weights):
    settings = {"arms": ARMS[: len(weights)], "weights": weights}
    own, shadow = Rig(design(policy="uniform", **settings)), Rig(design(policy="external", **settings))
    decisions = own.expose_all(range(3_000))
    events = [json.dumps({key: each[key] for key in ("experiment", "unit", "arm")}) for each in decisions]
    shadow.pipeline.assign(list(map(str.encode, events)), T0)
    for rig in (own, shadow):
        rig.record_all(
            [{"unit": unit, "metric": "revenue", "value": unit % 70} for unit in range(0, 3_000, 3)]
        )
    mine, theirs = own.advance(), shadow.advance()
    assert np.allclose([arm.units / 3_000 for arm in mine.arms], weights, atol=0.03)
    assert {each["propensity"] for each in decisions} == set(weights)
    for one, other in zip(mine.effects, theirs.effects, strict=True):
        assert (one.estimate, one.lower, one.upper) == pytest.approx(
            (other.estimate, other.lower, other.upper)
        )


@pytest.mark.parametrize("arms", [2, 3])
def test_propensities_undo_a_ramp_that_coincides_with_better_days(arms):
    rig, shown = Rig(external(arms)), []
    for day, (share, rate) in enumerate([(0.05, 0.1), (0.2, 0.2), (0.45, 0.4)]):
        chances = [[1 - share * (arms - 1), *[share] * (arms - 1)]] * 6_000
        shown.append(play(rig, chances, rate, first=day * 6_000, at=day * 2 * WINDOW))
        status = rig.advance((day * 2 + 2) * WINDOW - 1)
    arm, bought = map(np.concatenate, zip(*shown, strict=True))
    effect = status.effects[0]
    assert -0.07 < effect.lower < 0 < effect.upper < 0.07 < bought[arm == 1].mean() - bought[arm == 0].mean()
    assert not status.sample_ratio.mismatch


@pytest.mark.parametrize("arms", [2, 3])
def test_propensities_undo_a_system_that_favours_keen_units(arms):
    rig, keen = Rig(external(arms)), np.random.default_rng(1).random(20_000)
    green = 0.1 + 0.7 * keen
    chances = np.insert(np.outer(1 - green, [1 / (arms - 1)] * (arms - 1)), 1, green, axis=1)
    play(rig, chances, 0.1 + 0.5 * keen[:, None] + 0.1 * keen[:, None] * (np.arange(arms) == 1))
    status = rig.advance()
    plain = status.arms[1].means["purchase"] - status.arms[0].means["purchase"]
    assert 0 < status.effects[0].lower < 0.05 < status.effects[0].upper < plain
    assert not status.sample_ratio.mismatch


@pytest.mark.parametrize(
    ("settings", "told", "text"),
    [
        ({"weights": [1, 1]}, {}, "weights: control has 60.0% of the units, and a weight of 50.0%"),
        ({}, {"propensity": 0.5}, "propensities that its exposures bring"),
    ],
)
def test_a_wrong_split_is_found_before_any_window_closes(settings, told, text):
    rig = Rig(external(**settings))
    rig.expose_all(range(1_200), arm="control", **told)
    rig.expose_all(range(1_200, 2_000), arm="green", **told)
    status = rig.advance(1)
    assert (status.closed, status.sample_ratio.mismatch, status.verdict.kind) == (0, True, "check_data")
    assert text in status.warnings[0].text


def test_a_ramp_that_averages_out_to_its_weights_names_no_winner():
    rig = Rig(external(weights=[0.7, 0.3]))
    for day, (share, rate) in enumerate([(0.1, 0.05), (0.1, 0.05), (0.5, 0.3), (0.5, 0.3)]):
        play(rig, [[1 - share, share]] * 4_000, rate, first=day * 4_000, at=day * DAY, tell=False)
        status = rig.advance((day + 1) * DAY - 1)
    assert status.effects[0].lower > 0  # though the arms are alike
    assert (status.winner, status.verdict.kind, status.sample_ratio.mismatch) == (None, "check_data", True)
    assert "as with a ramp" in status.warnings[0].text


def test_arms_that_are_sent_one_after_the_other_are_no_lasting_mismatch():
    rig = Rig(external(weights=[1, 1]))
    for day in range(3):
        for number, arm in enumerate(ARMS[:2]):
            first, at = (2 * day + number) * 1_000, day * DAY + number * (WINDOW + GRACE)
            rig.expose_all(range(first, first + 1_000), at=at, arm=arm)
            status = rig.advance(at + WINDOW + GRACE)
            assert status.sample_ratio.mismatch == (number == 0)


def test_an_arm_that_is_never_logged_is_a_wrong_split():
    rig = Rig(external(3, weights=[1, 1, 1]))
    play(rig, [[0.5, 0.5, 0]] * 600, 0.1, tell=False)
    assert rig.advance(1).sample_ratio.mismatch


def test_an_arm_with_too_few_units_to_weigh_has_no_effect_yet():
    rig = Rig(external(3), shards=1)
    for unit in range(6):
        rig.expose(unit, arm=ARMS[unit % 3], propensity=0.3)
    rig.record(1, "purchase")
    rig.advance()
    rig.change("shipped", "green")
    assert "Nothing is known yet of green against control" in rig.status().verdict.text


def test_a_unit_in_two_arms_counts_once_for_its_first_and_is_warned_of():
    rig = Rig(external(3, weights=[1, 1, 1]))
    first = rig.expose("u", arm="green", propensity=0.25)
    again = [rig.expose("u", at=5, arm=arm) for arm in ("green", "control", "blue", "control")]
    rig.record("u", "purchase", at=9)
    assert (first["arm"], first["reason"], first["propensity"]) == ("green", "new", 0.25)
    assert {(each["arm"], each["reason"], each["propensity"]) for each in again} == {
        ("green", "sticky", 0.25)
    }
    status = rig.advance()
    assert [(arm.units, arm.totals["purchase"]) for arm in status.arms] == [(0, 0), (1, 1), (0, 0)]
    assert status.units_in_two_arms == 1
    assert [(each.code, each.holds_back) for each in status.warnings] == [("two_arms", False)]


def test_a_system_that_draws_at_every_visit_gets_no_verdict():
    rig = Rig(external(weights=[1, 1]))
    play(rig, [[0.5, 0.5]] * 500, 0.1, seed=1)
    rig.advance()
    play(rig, [[0.5, 0.5]] * 500, 0.1, seed=2, at=2_000 * WINDOW)
    status = rig.advance(2_001 * WINDOW)
    assert 200 < status.units_in_two_arms < 300
    assert (status.units, status.verdict.kind) == (500, "check_data")


@pytest.mark.parametrize("is_sighted", [False, True])
def test_a_window_starts_at_the_earliest_exposure_whichever_is_read_first(is_sighted):
    rig = Rig(external(weights=[1, 1], skew="0s"))
    rig.expose("u", arm="green", ts=T0 - 1_000)
    for value, ts in [(1, -6_000), (20, -3_000), (300, 100), (50, WINDOW - 2_000)]:
        rig.record("u", "revenue", value=value, ts=T0 + ts, at=1)
    if is_sighted:
        assert rig.advance(2).arms[1].so_far["revenue"] == 350
    rig.expose("u", at=3, arm="green", ts=T0 - 5_000)
    assert rig.advance(4).arms[1].so_far["revenue"] == 320
    green = rig.advance(WINDOW + GRACE).arms[1]
    assert (green.closed, green.totals["revenue"], green.so_far["revenue"]) == (1, 320, 320)


def test_outcomes_wait_for_an_hourly_export_of_exposures():
    rig, minute = Rig(external(weights=[1, 1], window="7d", grace="1m")), 60_000
    rig.record("u", "purchase", at=5 * minute)
    rig.record("stranger", "purchase", at=5 * minute)
    rig.advance(64 * minute)
    rig.expose("u", at=65 * minute, arm="green", ts=T0)
    assert (rig.advance(66 * minute).arms[1].so_far["purchase"], rig.unmatched) == (1, 0)
    rig.advance(126 * minute)
    assert rig.unmatched == 1
    assert total(rig.advance(10**9), "purchase") == 1


def shop_all_day(rig, outcomes_at=None, late=1_000):
    """1,000 units are shown an arm at T0, and some buy a minute later. `late` exposures come a day on."""
    events = [{"experiment": "shop", "unit": unit, "arm": ARMS[unit % 2], "ts": T0} for unit in range(1_000)]
    lines = [json.dumps(event).encode() for event in events]
    buyers = [unit for unit in range(1_000) if unit % 2 or unit % 10 == 0]
    if lines[late:]:
        rig.pipeline.assign(lines[late:], T0)
    rig.record_all(
        [{"unit": unit, "metric": "purchase", "ts": T0 + 60_000} for unit in buyers], outcomes_at or 60_000
    )
    rig.advance(DAY)
    rig.pipeline.assign(lines[:late], T0 + DAY)
    return rig.advance(10 * DAY)


def nightly(**settings):
    return external(weights=[1, 1], window="3d", cycle="none", metrics=[{"name": "purchase"}], **settings)


@pytest.mark.parametrize(
    ("late", "holds_back", "winner"), [(5, [], "green"), (50, [False], "green"), (300, [True], None)]
)
def test_exposures_that_outcomes_could_not_wait_for_are_warned_of(late, holds_back, winner):
    status = shop_all_day(Rig(nightly()), late=late)
    assert total(status, "purchase") == 600 - late * 6 // 10
    warnings = [each for each in status.warnings if each.code == "late_exposures"]
    assert (status.winner, [each.holds_back for each in warnings]) == (winner, holds_back)
    assert all(f"{late} of 1,000 units" in each.text and "raise the grace" in each.text for each in warnings)


def test_so_they_are_while_another_experiment_holds_those_outcomes():
    rig = Rig(nightly(), design("other", window="7d"))
    rig.expose_all(range(1_000), experiment="other")
    status = shop_all_day(rig)
    assert (total(status, "purchase"), codes(status)[0]) == (0, "late_exposures")
    assert "late_exposures" not in codes(rig.status("other"))


@pytest.mark.parametrize(("settings", "outcomes_at"), [({"grace": "26h"}, None), ({}, DAY - 1)])
def test_a_long_grace_or_outcomes_that_are_as_late_lose_nothing(settings, outcomes_at):
    rig = Rig(nightly(**settings))
    rig.record_all([{"unit": unit, "metric": "purchase", "ts": T0 - DAY} for unit in range(2_000, 2_020)])
    status = shop_all_day(rig, outcomes_at)
    assert (total(status, "purchase"), codes(status), status.winner) == (600, [], "green")


@pytest.mark.parametrize(
    ("config", "fields", "field", "cause"),
    [
        (design(), {"arm": "green"}, "arm", 'policy = "external"'),
        (external(weights=[1, 1]), {}, "arm", "needs its arm, such as 'control'"),
        (external(weights=[1, 1]), {"arm": "gren"}, "arm", "did you mean 'green'"),
        (external(), {"arm": "green"}, "propensity", "has no weights"),
        (external(), {"arm": "green", "propensity": 0}, "propensity", ""),
        (external(), {"arm": "green", "propensity": 1}, "propensity", ""),
        (external(), {"arm": "green", "propensity": 20}, "propensity", ""),
    ],
)
def test_an_exposure_that_does_not_fit_its_experiment_is_refused(config, fields, field, cause):
    with pytest.raises(BadEventError) as refused:
        Rig(config).expose("u", **fields)
    assert refused.value.problem.field == field
    assert cause in refused.value.problem.cause


def test_an_arm_is_known_in_another_letter_case_or_as_a_number():
    rig = Rig(design(arms=["0", "On"], policy="external", weights={"On": 1, "0": 3}))
    assert [rig.expose(unit, arm=arm)["arm"] for unit, arm in enumerate([0, "ON", "on"])] == ["0", "On", "On"]
    assert [arm.propensity for arm in rig.status().arms] == [0.75, 0.25]


@pytest.mark.parametrize(("state", "arm"), [("paused", None), ("stopped", None), ("shipped", "control")])
def test_an_exposure_that_is_not_counted_keeps_the_arm_that_it_brought(state, arm):
    rig = Rig(external())
    rig.expose("early", arm="control", propensity=0.3)
    rig.change(state, arm)
    decision = rig.expose("u", arm="green", propensity=0.4)
    assert (decision["arm"], decision["reason"], decision["propensity"]) == ("green", state, None)
    assert rig.advance().units == 1


def test_ending_one_experiment_leaves_the_propensities_of_another():
    rig = Rig(external(), design("other", policy="external"))
    for unit in range(6):
        rig.expose(unit, arm="green", propensity=0.1 + unit / 10)
        rig.expose(unit, experiment="other", arm="green", propensity=(unit + 1) / 8)
    rig.change("stopped")
    again = [rig.expose(unit, experiment="other", arm="control", propensity=0.5) for unit in range(6)]
    assert [each["propensity"] for each in again] == [(unit + 1) / 8 for unit in range(6)]
    rig.advance()
    assert [arm.closed for arm in rig.status("other").arms] == [0, 6]


def test_a_guardrail_warns_since_it_cannot_disable():
    errors = {"name": "error", "better": "lower", "guardrail": 0.25}
    rig = Rig(external(weights=[1, 1], metrics=[{"name": "purchase"}, errors]))
    arms, _ = play(rig, [[0.5, 0.5]] * 4_000, 0.2)
    rig.record_all(
        [{"unit": unit, "metric": "error"} for unit in range(4_000) if unit % 10 < 1 + 5 * arms[unit]]
    )
    status = rig.advance()
    assert codes(status) == ["past_guardrail"]
    assert not status.arms[1].disabled
    with pytest.raises(ArmstreamError, match="another system chooses the arms"):
        rig.switch("green")


def test_an_experiment_cannot_change_hands():
    for first, then in [(design(), external()), (external(), design())]:
        with pytest.raises(ArmstreamError, match="its policy cannot change"):
            Rig(first).apply(then)


def test_new_weights_move_only_new_units():
    rig = Rig(design(policy="uniform", weights=[0.99, 0.01]))
    before = rig.expose_all(range(1_000))
    rig.apply(design(policy="uniform", weights=[0.5, 0.5]))
    after = rig.expose_all(range(2_000))
    assert [each["arm"] for each in after[:1_000]] == [each["arm"] for each in before]
    assert 450 < sum(each["arm"] == "green" for each in after[1_000:]) < 550
    assert not rig.advance().sample_ratio.mismatch


@pytest.mark.parametrize(
    "weights", [[1], [1, 0], [1, -1], [1, float("nan")], [1, float("inf")], "80/20", {"a": 1}]
)
def test_weights_that_are_no_split_are_refused_with_an_example(weights):
    with pytest.raises(ArmstreamError, match=r"for each of the 2 arms.*\[80, 20\]"):
        external(weights=weights)


def test_a_bandit_takes_no_weights():
    with pytest.raises(ArmstreamError, match="sets the split itself"):
        design(weights=[1, 1])


def test_the_audit_replays_exports_and_explains_it(tmp_path):
    rig, chance = Rig(external()), np.random.default_rng(2).uniform(0.1, 0.9, 300).round(6)
    chances = np.stack([chance, 1 - chance], axis=1)
    arms, bought = play(rig, chances, 0.3)
    rig.advance(2)
    rig.expose(0, at=3, arm=ARMS[1 - arms[0]], propensity=0.5, ts=T0 - 7)
    assert total(rig.advance(), "purchase") == bought.sum()
    logs = FolderLogs(rig.store)
    report = export(logs, tmp_path / "archive")
    assert report.ok, report.difference
    units = {int(row["unit"]): row for row in pq.read_table(tmp_path / "archive/units.parquet").to_pylist()}
    assert [units[unit]["arm"] for unit in range(300)] == [ARMS[arm] for arm in arms]
    assert [units[unit]["propensity"] for unit in range(300)] == pytest.approx(chances[range(300), arms])
    story = explain(logs, "shop", "0")
    assert (story.draw.other_arms, story.window.start_ts, units[0]["ts"]) == (
        [ARMS[1 - arms[0]]],
        T0 - 7,
        T0 - 7,
    )
    assert f"another system chose '{ARMS[arms[0]]}'" in "\n".join(story_lines(story))
