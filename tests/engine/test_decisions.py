"""What a unit is told, in every state of an experiment."""

import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stream_app.errors import ArmstreamError
from tests.support.forms import unit_ids
from tools.simulator.oracle import draw
from tools.support.lone_shard import LoneShard
from tools.support.rig import GRACE, T0, WINDOW, Rig, design, total

THREE_ARMS = ["control", "green", "blue"]


def told(decision):
    return decision["arm"], decision["reason"], decision["propensity"]


def test_a_decision_has_the_documented_fields():
    decision = Rig(shards=1).expose("u42", ts="2026-01-01T01:00:00.007+01:00")
    assert decision == {
        "id": "0-1-0",
        "experiment": "shop",
        "unit": "u42",
        "arm": ["control", "green"][draw("shop", "u42", [500_000_000] * 2)],
        "propensity": 0.5,
        "epoch": 0,
        "reason": "new",
        "ts": T0 + 7,
    }


@pytest.mark.parametrize(("first", "second"), [(42, "42"), ("0", 0), (-1, "-1"), (2**70, str(2**70))])
def test_a_number_and_its_text_are_one_unit(first, second):
    rig = Rig()
    assert [decision["reason"] for decision in rig.expose_all([first, second])] == ["new", "sticky"]
    rig.record(second, "purchase")
    status = rig.advance()
    assert (status.units, total(status, "purchase")) == (1, 1)


def test_units_that_only_look_alike_are_different():
    units = ["42", "042", "42 ", "42.0", "a", "A", "a\0", "\u00e9", "e\u0301"]
    assert {decision["reason"] for decision in Rig().expose_all(units)} == {"new"}


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(unit_ids(512) | st.sampled_from(["\0" * 511 + "u", "😀" * 512, '"\\', "\r\n\u2028u"])))
def test_any_text_comes_back_as_it_was_sent(units):
    name, arms = 'ü"\\😀' * 50, ['%s\\"', "緑" * 200]
    decisions = Rig(design(name, arms=arms)).expose_all(units)
    assert [(d["experiment"], d["unit"], d["arm"]) for d in decisions] == [
        (name, unit, arms[draw(name, unit, [500_000_000] * 2)]) for unit in units
    ]


def test_a_returning_unit_keeps_its_first_answer_after_the_split_has_moved():
    rig = Rig()
    first = rig.expose_all(range(1_000))
    rig.record_all([{"unit": d["unit"], "metric": "purchase"} for d in first if d["arm"] == "green"])
    status = rig.advance()
    assert status.arms[1].propensity > 0.8
    for before, after in zip(first, rig.expose_all(range(1_000), at=9), strict=True):
        assert after == before | {"id": after["id"], "reason": "sticky", "ts": T0 + 9}
    fresh = Counter(map(told, rig.expose_all(range(1_000, 11_000))))
    for arm in status.arms:
        assert fresh[arm.arm, "new", arm.propensity] == pytest.approx(10_000 * arm.propensity, abs=120)


def test_one_block_answers_units_of_hundreds_of_epochs():
    shard, expected = LoneShard(), {}
    for epoch in range(1, 301):
        tickets = [10**9 - epoch**3, epoch**3][:: (-1) ** epoch]
        shard.start_epoch(tickets=tickets)
        shard.expose([epoch])
        expected[epoch] = epoch, tickets[draw("shop", str(epoch), tickets)] / 10**9
    units = [*expected, *sorted([*expected] * 2)]
    assert [(d["epoch"], d["propensity"]) for d in shard.expose(units)] == [expected[unit] for unit in units]


def test_paused():
    rig = Rig(design(arms=THREE_ARMS))
    member = next(d for d in rig.expose_all(range(20)) if d["arm"] == "blue")
    rig.change("paused")
    assert told(rig.expose("visitor")) == ("control", "paused", None)
    assert told(rig.expose(member["unit"])) == ("blue", "sticky", member["propensity"])
    rig.record_all([{"unit": unit, "metric": "purchase"} for unit in ("visitor", member["unit"])])
    status = rig.advance()
    assert (status.state, status.units, status.closed, total(status, "purchase")) == ("paused", 20, 20, 1)
    rig.change("running")
    assert rig.expose("visitor")["reason"] == "new"


@pytest.mark.parametrize(("state", "arm"), [("stopped", None), ("shipped", "blue"), ("shipped", "control")])
def test_a_final_state(state, arm):
    rig = Rig(design(arms=THREE_ARMS), design("neighbour"))
    rig.expose_all(range(10))
    rig.advance(WINDOW + GRACE)
    rig.expose_all(range(10, 30), at=2 * WINDOW)
    neighbours = rig.expose_all(range(40), at=2 * WINDOW, experiment="neighbour")
    rig.record_all([{"unit": unit, "metric": "purchase"} for unit in range(10, 20)], at=2 * WINDOW)
    rig.change(state, arm)
    assert set(map(told, rig.expose_all(range(40)))) == {(arm or "control", state, None)}
    status = rig.advance()
    assert (status.state, status.shipped, status.units, status.closed) == (state, arm, 30, 10)
    assert [each.propensity for each in status.arms] == [name == (arm or "control") for name in THREE_ARMS]
    returning = rig.expose_all(range(40), experiment="neighbour")
    assert list(map(told, returning)) == [(d["arm"], "sticky", 0.5) for d in neighbours]
    assert (rig.status("neighbour").closed, total(rig.status("neighbour"), "purchase")) == (40, 10)
    rig.change(state, arm)
    for later in [("running",), ("paused",), ("shipping", "green")]:
        with pytest.raises(
            ArmstreamError, match=f"'shop' is {state}; it can be stopped, shipped or restarted"
        ):
            rig.change(*later)


def test_an_unknown_arm_cannot_be_shipped():
    with pytest.raises(ArmstreamError, match="has no arm 'gren'; its arms are 'control', 'green'"):
        Rig().change("shipped", "gren")


@pytest.mark.parametrize(
    "change",
    [
        {"arms": ["green", "control"]},
        {"metrics": [{"name": "purchase"}]},
        {"window": "1h"},
        {"confidence": 0.9},
    ],
)
def test_a_change_of_design_is_refused_whole_and_by_name(change):
    rig = Rig()
    with pytest.raises(ArmstreamError, match=f"its {next(iter(change))} cannot change"):
        rig.apply(design("fresh"), design(**change))
    assert list(rig.pipeline.table.experiments) == ["shop"]


def test_applying_the_same_file_again_neither_resumes_nor_cuts_an_epoch():
    rig = Rig()
    rig.change("paused")
    before = rig.status()
    rig.apply(design())
    assert rig.advance() == before


def test_a_request_with_a_bad_event_leaves_no_trace():
    rig = Rig()
    events = [json.dumps({"experiment": name, "unit": 1}).encode() for name in ("shop", "shoe")]
    with pytest.raises(ArmstreamError, match="event 1: experiment: there is no experiment 'shoe'"):
        rig.pipeline.assign(events, T0)
    assert rig.expose(1)["reason"] == "new"
