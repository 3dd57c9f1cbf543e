"""Who takes part in an experiment, and what they are given."""

import pytest

from stream_app.errors import ArmstreamError
from stream_app.model.definitions import parse_definitions
from tools.support.rig import T0, Rig, design

UNITS = range(4_000)


def drawn(decisions):
    return {each["unit"]: each["arm"] for each in decisions if each["propensity"] is not None}


def layer(low, high, name="page"):
    return {"name": name, "range": [low, high]}


def test_raising_traffic_moves_nobody_and_lowering_it_keeps_those_who_are_in():
    rig = Rig(design(traffic=0.1))
    decisions = rig.expose_all(UNITS)
    first = drawn(decisions)
    assert 330 < len(first) < 470
    assert 0.4 < list(first.values()).count("green") / len(first) < 0.6
    left_out = {(e["arm"], e["reason"], e["propensity"]) for e in decisions if e["unit"] not in first}
    assert left_out == {("control", "excluded", None)}
    rig.apply(design(traffic=0.5))
    second = drawn(rig.expose_all(UNITS))
    assert first.items() <= second.items()
    assert 1_850 < len(second) < 2_150
    rig.apply(design(traffic=0))
    assert drawn(rig.expose_all(range(8_000))) == second
    assert rig.advance().units == len(second)


def test_experiments_of_one_layer_share_no_unit_and_others_are_independent():
    layers = {"a": layer(0, 0.4), "b": layer(0.4, 0.9), "c": layer(0, 0.4, "search")}
    rig = Rig(*(design(name, layer=own) for name, own in layers.items()))
    a, b, c = (drawn(rig.expose_all(UNITS, experiment=name)).keys() for name in layers)
    assert not a & b
    shares = [len(each) / len(UNITS) for each in (a, b, a & c)]
    assert shares == pytest.approx([0.4, 0.5, 0.16], abs=0.025)


def test_a_range_of_a_layer_is_one_experiments_until_that_ends():
    rig = Rig(design(layer=layer(0, 0.5)))
    with pytest.raises(ArmstreamError, match=r"'late' would have \[0.4, 1\] of layer 'page', and 'shop' has"):
        rig.apply(design("late", layer=layer(0.4, 1)))
    for changed in ({"layer": layer(0, 0.4)}, {"layer": layer(0, 0.5, "other")}, {}):
        with pytest.raises(ArmstreamError, match="its range may be widened"):
            rig.apply(design(**changed))
    rig.apply(design(layer=layer(0, 0.6)))
    rig.change("stopped")
    rig.apply(design("late", layer=layer(0.4, 1)))
    assert rig.status("late").state == "running"


def test_an_override_is_served_and_never_counted():
    uuid = "7d1e9b3c-2f4a-4b8d-a5c6-e7f8a9b0c1d2"
    rig = Rig(
        design(overrides={"qa-17": "green", "42": "green", uuid.upper(): "green"}, traffic=0), design("other")
    )

    def answers():
        return {
            (each["arm"], each["reason"], each["propensity"]) for each in rig.expose_all(["qa-17", 42, uuid])
        }

    assert answers() == {("green", "override", None)}
    assert rig.expose("qa-17", experiment="other")["reason"] == "new"
    rig.change("paused")
    assert answers() == {("green", "override", None)}
    rig.switch("green")
    assert answers() == {("control", "disabled", None)}
    rig.change("stopped")
    assert answers() == {("control", "stopped", None)}
    assert rig.advance().units == 0


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [
        ({"bot": True}, "excluded"),
        ({"bot": "true"}, "excluded"),
        ({"plan": "Staff"}, "excluded"),
        ({"plan": ["pro", "staff"]}, "excluded"),
        ({"tier": 3.0}, "excluded"),
        ({"bot": False, "plan": "pro", "tier": None, "other": "staff"}, "new"),
        (None, "new"),
    ],
)
def test_a_unit_is_excluded_by_an_attribute(attributes, reason):
    rig = Rig(design(exclude={"bot": [True], "plan": ["staff"], "tier": 3}))
    assert rig.expose("u", attributes=attributes)["reason"] == reason
    assert rig.advance().units == (reason == "new")


def test_a_decision_has_its_arms_present_payload():
    payload = {"colour": "#0a0", "text": '</b>"\n' * 800, "sizes": [1, 2.5], "on": True}
    rig = Rig(design(payloads={"green": payload}), design("other"))
    decisions = rig.expose_all(range(400))
    assert [each.get("payload") for each in decisions] == [
        payload if e["arm"] == "green" else None for e in decisions
    ]
    assert "payload" not in rig.expose(1, experiment="other")
    rig.change("shipped", "green")
    rig.apply(design(payloads={"green": False}))
    assert rig.expose("u")["payload"] is False


def test_it_pauses_itself_at_its_end_and_cannot_be_resumed_until_that_moves():
    rig = Rig(design(ends="2026-01-01T01:00:00Z"))
    assert rig.advance(3_599_999).state == "running"
    assert rig.advance(3_600_000).state == "paused"
    receipt = rig.pipeline.table.receipts()[-1]
    assert (receipt.by, receipt.command, receipt.at_ms) == ("schedule", "pause shop", T0 + 3_600_000)
    with pytest.raises(ArmstreamError, match="apply a later end"):
        rig.change("running", at=3_600_001)
    rig.apply(design(ends="2026-01-01T03:00:00+01:00"))
    rig.change("running", at=3_600_001)
    assert [rig.advance(at).state for at in (3_600_002, 7_200_000)] == ["running", "paused"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("traffic = 10", "traffic, the share of units that take part, is 10"),
        ('layer = { name = "x", range = [0.5, 0.5] }', "must run upwards"),
        ('layer = { name = "x", range = [0, 50] }', "layer.range"),
        ('overrides = { qa = "gren" }', "did you mean 'green'"),
        ("payloads = { blue = 1 }", "payloads names 'blue', which is no arm"),
        (f'payloads = {{ green = "{"x" * 9_000}" }}', "has 9,002 bytes as JSON; the limit is 8,192"),
        ("ends = 2027-03-01", "give a time with its zone"),
        ('ends = "next week"', "give a time with its zone"),
    ],
)
def test_a_mistake_is_named(line, cause):
    text = (
        f'[experiments.e]\narms = ["control", "green"]\nmetrics = [{{ name = "m" }}]\nwindow = "1h"\n{line}'
    )
    with pytest.raises(ArmstreamError, match=cause):
        parse_definitions(text)
