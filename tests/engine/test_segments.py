import json
from collections import Counter

import msgspec
import numpy as np
import pytest

from stream_app.engine.log.records import Change, Restart
from stream_app.errors import ArmstreamError
from stream_app.model.segments import label_of
from tools.support.rig import GRACE, REVENUE, T0, WINDOW, Rig, design

PLATFORMS = {"platform": ["ios", "android"]}
STEP = WINDOW + GRACE + 1


def expose(rig, units, attributes, at=0, **columns):
    events = [
        {"experiment": rig.name, "unit": unit, "attributes": own}
        | {name: column[row] for name, column in columns.items()}
        for row, (unit, own) in enumerate(zip(units, attributes, strict=True))
    ]
    return list(map(json.loads, rig.pipeline.assign([json.dumps(e).encode() for e in events], T0 + at)))


def play(rig, rates, steps, units, first=0):
    """`rates` are by platform and arm. Returns each unit's platform, arm, propensity and purchase."""
    rng, seen = np.random.default_rng(first), []
    for step in range(first, first + steps):
        platforms = rng.choice(list(rates), units).tolist()
        ids = [f"u{step}-{n}" for n in range(units)]
        decisions = expose(rig, ids, [{"platform": each} for each in platforms], step * STEP)
        own = [
            (platform, d["arm"], d["propensity"], bool(luck < rates[platform][d["arm"]]))
            for platform, d, luck in zip(platforms, decisions, rng.random(units), strict=True)
        ]
        bought = [{"unit": id_, "metric": "purchase"} for id_, each in zip(ids, own, strict=True) if each[3]]
        rig.record_all(bought, step * STEP + 1)
        rig.pipeline.advance(T0 + (step + 1) * STEP)
        seen += own
    return seen


def by_label(status):
    return {label_of(each.segment): each for each in status.segments}


OPPOSED = {"ios": {"control": 0.1, "green": 0.4}, "android": {"control": 0.4, "green": 0.3}}


@pytest.mark.parametrize("personalise", [False, True])
def test_each_segment_has_a_recount_its_own_effect_and_its_own_winner(personalise):
    rig = Rig(
        design(segments=PLATFORMS, personalise=personalise, policy="exp3eg" if personalise else "uniform")
    )
    seen = play(rig, OPPOSED, 20, 2_000)
    status = rig.status()
    units, bought = Counter(x[:2] for x in seen), Counter(x[:2] for x in seen if x[3])
    for each in status.segments:
        for arm in each.arms:
            key = each.segment["platform"], arm.arm
            assert (arm.units, arm.closed) == (units[key], units[key])
            assert arm.totals["purchase"] == arm.so_far["purchase"] == bought[key]
    ios, android, other = status.segments
    for own, truth in ((ios, 0.3), (android, -0.1), (status, 0.1)):
        assert truth - 0.09 < own.effects[0].lower < truth < own.effects[0].upper < truth + 0.09
    assert [(x.verdict.kind, x.verdict.arm) for x in status.segments] == [
        ("ship", "green"),
        ("ship", "control"),
        ("waiting", None),
    ]
    assert other.effects[0].estimate is None
    assert status.winner == "green"
    assert (
        status.verdict.headline == "green is the best arm for purchase overall, but not for platform=android"
    )
    assert "For platform=android, control is proven to be better than green." in status.verdict.details
    assert status.verdict.next_step.endswith("armstream experiment ship shop green --by-segment")
    gain = status.segment_gain
    assert gain.versus == "green"
    assert 0 < gain.lower < 0.05 < gain.upper < 0.1
    assert not status.sample_ratio.mismatch
    if personalise:
        assert ios.arms[1].propensity > 0.8 > 0.2 > android.arms[1].propensity


def test_a_personal_decision_carries_its_segments_propensity_and_keeps_it():
    rig = Rig(design(segments=PLATFORMS, personalise=True))
    play(rig, OPPOSED, 5, 2_000)
    chances = {x.segment["platform"]: {a.arm: a.propensity for a in x.arms} for x in rig.status().segments}
    ids, platforms = [f"n{n}" for n in range(4_000)], ["ios", "android"] * 2_000
    first = expose(rig, ids, [{"platform": each} for each in platforms], 5 * STEP)
    assert all(d["propensity"] == chances[each][d["arm"]] for d, each in zip(first, platforms, strict=True))
    for place, platform in enumerate(platforms[:2]):
        green = np.mean([d["arm"] == "green" for d in first[place::2]])
        assert green == pytest.approx(chances[platform]["green"], abs=0.03)
    before = [[arm.units for arm in each.arms] for each in rig.advance(7 * STEP).segments]
    again = expose(rig, ids, [{"platform": each} for each in reversed(platforms)], 7 * STEP)
    assert [(d["arm"], d["propensity"]) for d in again] == [(d["arm"], d["propensity"]) for d in first]
    assert [[arm.units for arm in each.arms] for each in rig.advance().segments] == before


def test_values_are_compared_as_text_and_all_else_is_other():
    rig = Rig(design(segments={"tier": [1, "Gold"], "member": [True]}))
    given = {
        "member=true,tier=1": [{"member": True, "tier": 1}, {"member": "True", "tier": 1.0}],
        "member=other,tier=1": [{"member": 1, "tier": "1"}],
        "member=true,tier=other": [{"member": True, "tier": True}],
        "member=other,tier=Gold": [{"tier": " gold ", "secret": "hunter2"}],
        "member=other,tier=other": [None, {}, {"tier": ["Gold"]}, {"tier": "bronze"}, {"tier": None}],
    }
    attributes = [each for own in given.values() for each in own]
    expose(rig, [f"u{n}" for n in range(len(attributes))], attributes)
    for number, own in enumerate(attributes):
        expose(rig, [f"alone{number}"], [own])
    counts = {label: sum(arm.units for arm in each.arms) for label, each in by_label(rig.advance()).items()}
    assert counts == {"member=true,tier=Gold": 0} | {label: 2 * len(own) for label, own in given.items()}


def test_open_outcomes_show_by_segment_before_they_are_evidence():
    rig = Rig(design(segments=PLATFORMS))
    [decision] = expose(rig, ["u"], [{"platform": "android"}])
    rig.record("u", "revenue", 5, value=12.5)
    [arm] = (a for a in rig.advance(500).segments[1].arms if a.arm == decision["arm"])
    assert (arm.units, arm.closed, arm.so_far["revenue"], arm.totals["revenue"]) == (1, 0, 12.5, 0)


@pytest.mark.parametrize("weighted", [True, False])
def test_another_systems_split_may_differ_by_segment(weighted):
    settings = {"weights": [0.5, 0.5]} if weighted else {}
    rig, rng = Rig(design(segments=PLATFORMS, policy="external", **settings)), np.random.default_rng(1)
    platforms = rng.choice(["ios", "android"], 20_000)
    chances = np.where(platforms == "ios", 0.5 if weighted else 0.8, 0.5 if weighted else 0.2)
    is_green = rng.random(len(chances)) < chances
    arms, ids = np.where(is_green, "green", "control").tolist(), [f"u{n}" for n in range(len(chances))]
    columns = {} if weighted else {"propensity": np.where(is_green, chances, 1 - chances).tolist()}
    expose(rig, ids, [{"platform": each} for each in platforms], arm=arms, **columns)
    bought = rng.random(len(ids)) < [OPPOSED[p][a] for p, a in zip(platforms, arms, strict=True)]
    rig.record_all([{"unit": ids[n], "metric": "purchase"} for n in np.flatnonzero(bought)], 1)
    status = rig.advance()
    for own, truth in zip([*status.segments[:2], status], (0.3, -0.1, 0.1), strict=True):
        assert truth - 0.1 < own.effects[0].lower < truth < own.effects[0].upper < truth + 0.1
    assert status.segments[0].arms[1].totals["purchase"] == (bought & is_green & (platforms == "ios")).sum()
    assert not status.sample_ratio.mismatch


def test_arms_and_metrics_are_appended_with_personal_windows_open():
    settings = {"segments": PLATFORMS, "personalise": True}
    rig = Rig(design(**settings))
    seen = play(rig, OPPOSED, 3, 1_000)
    [decision] = expose(rig, ["open"], [{"platform": "ios"}], 3 * STEP - 5)
    metrics = [{"name": "purchase"}, REVENUE, {"name": "error", "window": "1s"}]
    rig.apply(design(arms=["control", "green", "blue"], metrics=metrics, **settings))
    seen += play(rig, {platform: own | {"blue": 0.7} for platform, own in OPPOSED.items()}, 8, 1_000, first=3)
    units = Counter([*(x[:2] for x in seen), ("ios", decision["arm"])])
    for each in rig.status().segments[:2]:
        assert [arm.closed for arm in each.arms] == [
            units[each.segment["platform"], a.arm] for a in each.arms
        ]
        assert each.verdict.arm == "blue"


def test_a_disabled_arm_is_drawn_in_no_segment():
    rig = Rig(design(segments=PLATFORMS, personalise=True))
    play(rig, OPPOSED, 3, 1_000)
    rig.switch("green")
    assert {x[1] for x in play(rig, OPPOSED, 1, 500, first=3)} == {"control"}
    assert {d["arm"] for d in expose(rig, [f"u2-{n}" for n in range(50)], [{}] * 50, 5 * STEP)} == {"control"}


def test_each_segment_can_be_shipped_its_own_arm_until_a_restart():
    rig = Rig(design(segments=PLATFORMS | {"plan": ["pro"]}))
    rig.pipeline.execute(Change(T0, "shop", "shipped", "green", {"platform=Android": "control"}))
    attributes = [{"platform": "ios"}, {"platform": "android", "plan": "pro"}, {"platform": "android"}, None]
    assert [d["arm"] for d in expose(rig, list("abcd"), attributes)] == [
        "green",
        "control",
        "control",
        "green",
    ]
    assert [x.shipped for x in rig.status().segments] == ["green", "control", "green"] * 2
    assert rig.status().verdict.headline.startswith("An arm for each segment was shipped")
    rig.change("shipped", "green")
    assert {d["arm"] for d in expose(rig, list("abcd"), attributes)} == {"green"}
    rig.pipeline.execute(Restart(T0, "shop"))
    assert {d["reason"] for d in expose(rig, list("abcd"), attributes)} == {"new"}


@pytest.mark.parametrize(
    ("choices", "cause"),
    [
        (
            {"platform=web": "green"},
            "'platform=web' is none of its segments, such as 'plan=pro,platform=ios'",
        ),
        ({"platform=ios": "red"}, "has no arm 'red'"),
        ({"platform=ios": "green", "plan=pro": "control"}, "give plan=pro,platform=ios different arms"),
    ],
)
def test_a_ship_that_is_not_clear_is_refused(choices, cause):
    rig = Rig(design(segments=PLATFORMS | {"plan": ["pro"]}))
    with pytest.raises(ArmstreamError, match=cause):
        rig.pipeline.execute(Change(T0, "shop", "shipped", "control", choices))
    assert rig.status().state == "running"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (
            {"segments": {"a": list(range(16)), "b": list(range(15))}},
            r"272 segments \(17 of a times 16 of b.* 256",
        ),
        (
            {"segments": {"a": list(range(99))}, "arms": list("abcdefghijklmno")},
            "15 arms and 2 metrics .* is 70",
        ),
        ({"segments": {"a": ["x", "X"]}}, "lists 'x' twice"),
        ({"segments": {"a": ["Other"]}}, "always there"),
        ({"segments": {"a": []}}, "is empty"),
        ({"personalise": True}, "personalise needs segments"),
        ({"personalise": True, "segments": PLATFORMS, "policy": "uniform"}, "needs the default policy"),
    ],
)
def test_a_design_past_the_limits_is_refused_by_name(settings, cause):
    with pytest.raises(ArmstreamError, match=cause):
        design(**settings)


def test_the_most_segments_all_count_and_cannot_change():
    rig = Rig(design(segments={"shop": list(range(255))}, personalise=True))
    expose(rig, [f"u{n}" for n in range(512)], [{"shop": n // 2} for n in range(512)])
    status = rig.advance()
    assert [sum(arm.closed for arm in each.arms) for each in status.segments] == [2] * 256
    assert msgspec.json.decode(msgspec.json.encode(status), type=type(status)) == status
    with pytest.raises(ArmstreamError, match="its segments cannot change"):
        rig.apply(design(segments={"shop": list(range(254))}, personalise=True))


def test_an_attribute_that_never_comes_is_warned_of_by_name():
    rig = Rig(design(segments=PLATFORMS | {"plan": ["pro"]}, covariates={"revenue": "spent"}))
    expose(
        rig, [f"u{n}" for n in range(1_000)], [{"Platform": "ios", "plan": "pro", "spent": "a lot"}] * 1_000
    )
    first, second = (each.text for each in rig.advance().warnings if each.code == "missing_attribute")
    assert first.startswith("No unit has had one of the listed values of 'platform'")
    assert second.startswith("No closed unit has had a number as its covariate 'spent'")
    expose(rig, ["last"], [{"platform": "ios", "spent": 0}], 1_001 * WINDOW)
    assert "missing_attribute" not in [each.code for each in rig.advance(2_000 * WINDOW).warnings]
