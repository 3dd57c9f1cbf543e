"""An experiment in memory answers single calls ahead of its log. It must agree with one that does not."""

import random
import sqlite3
import uuid

import msgspec
import pytest
from msgspec.structs import replace

from stream_app import ArmstreamError, Decision, Experiment, Outcome, notebook
from stream_app.runtime.embedded.pipeline import Pipeline
from tools.support.rig import T0

SETTINGS = {
    "segments": {"platform": ["ios", "web"]},
    "personalise": True,
    "exclude": {"staff": True},
    "overrides": {"3": "b"},
    "payloads": {"b": {"colours": ["green"]}},
    "traffic": 0.8,
}
ATTRIBUTES = [None, {}, {"platform": "IOS"}, {"platform": "web", "staff": False}, {"staff": ("true",)}]


def pair(monkeypatch):
    monkeypatch.setattr(notebook, "wall_ms", lambda: T0)
    return [Experiment("page", ["a", "b", "c"], ["click"], "1m", **SETTINGS) for _ in range(2)]


def test_single_calls_decide_and_count_as_batches_of_one_do(monkeypatch):
    (single, batched), rng, ids, reasons = pair(monkeypatch), random.Random(1), set(), set()
    visitors = [uuid.UUID(int=rng.getrandbits(128)) for _ in range(40)]
    steps = [("skip",), ("disable", "c"), ("pause",), ("resume",), ("restart",), ("skip",), ("ship", "b")]
    for number, (command, *arguments) in enumerate(steps):
        units = [
            *range(60 * number, 60 * number + 90),
            3,
            *visitors,
            *(str(each).upper() for each in visitors),
        ]
        for unit in rng.choices(units, k=250):
            attributes = rng.choice(ATTRIBUTES)
            decision = single.assign(unit, attributes=attributes)
            [expected] = batched.assign_many([unit], attributes=attributes)
            assert replace(decision, id="") == replace(expected, id="")
            ids.add(decision.id)
            reasons.add(decision.reason)
            if decision.payload:
                decision.payload["colours"].clear()
            if rng.random() < 0.3:
                single.track(unit, "click")
                batched.track_many([Outcome(unit, "click")])
        one, other = single.status(), batched.status()
        assert [(arm.units, arm.closed, arm.totals, arm.so_far) for arm in one.arms] == [
            (arm.units, arm.closed, arm.totals, arm.so_far) for arm in other.arms
        ]
        for each in (single, batched):
            getattr(each, command)(*arguments)
    assert len(ids) == 250 * len(steps)
    assert len(reasons) >= 6


def test_single_calls_that_bring_their_arms_decide_and_count_as_batches_of_one_do(monkeypatch):
    monkeypatch.setattr(notebook, "wall_ms", lambda: T0)
    settings = {"policy": "external", "weights": [6, 3, 1], "segments": SETTINGS["segments"]}
    single, batched = (Experiment("page", ["a", "b", "c"], ["click"], "1m", **settings) for _ in range(2))
    rng = random.Random(1)
    for number, (command, *arguments) in enumerate(
        [("skip",), ("pause",), ("resume",), ("ship", "b"), ("skip",)]
    ):
        for unit in rng.choices(range(60 * number, 60 * number + 90), k=250):
            arm, attributes = rng.choice("aaaabbcB"), rng.choice(ATTRIBUTES)
            chance = 0.25 if rng.random() < 0.05 else None
            decision = single.assign(unit, arm=arm, attributes=attributes, propensity=chance)
            [expected] = batched.assign_many([unit], arms=arm, attributes=attributes, propensities=chance)
            assert replace(decision, id="") == replace(expected, id="")
        for wrong in (None, "d"):
            with pytest.raises(ArmstreamError, match="arm"):
                single.assign(1, arm=wrong)
        one, other = single.status(), batched.status()
        assert [arm.units for arm in one.arms] == [arm.units for arm in other.arms]
        assert one.units_in_two_arms == other.units_in_two_arms > 0
        for each in (single, batched):
            getattr(each, command)(*arguments)


@pytest.mark.parametrize(
    "unit", ["", "undefined", "u" * 513, None, 1.5, True, "\ud800"], ids=lambda u: repr(u)[:12]
)
def test_a_bad_event_is_refused_by_its_own_call_and_loses_no_other(monkeypatch, unit):
    experiment, _ = pair(monkeypatch)
    drawn = [each for each in range(10, 40) if experiment.assign(each).reason == "new"]
    experiment.track(drawn[0], "click")
    with pytest.raises(ArmstreamError):
        experiment.assign(unit)
    for event in [(unit, "click"), (1, ""), (1, "click", float("nan")), (1, "click", 1e300)]:
        with pytest.raises(ArmstreamError):
            experiment.track(*event)
    experiment.skip()
    status = experiment.status()
    assert (status.closed, sum(arm.totals["click"] for arm in status.arms)) == (len(drawn), 1)


@pytest.mark.parametrize(("payload", "count"), [("x" * 8_000, 250), (None, 9_000)], ids=["wide", "many"])
def test_answers_given_ahead_are_those_of_the_log_past_the_size_of_a_block(monkeypatch, payload, count):
    monkeypatch.setattr(notebook, "wall_ms", lambda: T0)
    experiment = Experiment("page", ["a", "b"], ["click"], "1m", payloads={"b": payload} if payload else {})
    logged, assign = [], Pipeline.assign
    monkeypatch.setattr(Pipeline, "assign", lambda *given: logged.extend(made := assign(*given)) or made)
    answers = [experiment.assign(unit) for unit in range(count)]
    experiment.status()
    assert answers == [msgspec.json.decode(line, type=Decision) for line in logged]


@pytest.mark.parametrize("next_call", ["assign", "status"])
@pytest.mark.parametrize("step", ["_carry_out", "assign", "record"])
def test_an_interrupt_neither_loses_nor_repeats_earlier_calls(monkeypatch, step, next_call):
    """It comes inside the write, after that of the exposures, or after that of the outcomes."""
    monkeypatch.setattr(notebook, "wall_ms", lambda: T0)
    experiment, whole = Experiment("page", ["a", "b"], ["click"], "1m"), getattr(Pipeline, step)
    arms = [experiment.assign(unit).arm for unit in range(50)]
    for unit in range(50):
        experiment.track(unit, "click")

    def interrupted(*given):
        whole(*given)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Pipeline, step, interrupted)
        with pytest.raises(KeyboardInterrupt):
            experiment.status()
    if next_call == "assign":
        again = [experiment.assign(unit) for unit in range(50)]
        assert [(each.arm, each.reason) for each in again] == [(arm, "sticky") for arm in arms]
    experiment.skip()
    status = experiment.status()
    assert (status.closed, sum(arm.totals["click"] for arm in status.arms)) == (50, 50)


def test_no_answer_comes_from_what_an_interrupt_undid(monkeypatch):
    monkeypatch.setattr(notebook, "wall_ms", lambda: T0)
    experiment, whole = Experiment("page", ["a", "b"], ["click"], "1m"), Pipeline._carry_out

    def interrupted(*given):
        whole(*given)
        raise KeyboardInterrupt

    experiment.assign("first")
    with monkeypatch.context() as patch:
        patch.setattr(Pipeline, "_carry_out", interrupted)
        with pytest.raises(KeyboardInterrupt):
            experiment.assign_many(range(20))
    assert [experiment.assign(unit).reason for unit in [*range(20)] * 2] == ["new"] * 20 + ["sticky"] * 20


def test_a_closed_experiment_takes_no_outcome():
    with Experiment("page", ["a", "b"], ["click"], "1m") as experiment:
        experiment.assign(1)
    with pytest.raises(sqlite3.ProgrammingError, match="closed"):
        experiment.track(1, "click")
