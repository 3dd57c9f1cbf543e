"""An experiment in memory answers single calls ahead of its log. It must agree with one that does not."""

import random
import uuid

import pytest
from msgspec.structs import replace

from stream_app import ArmstreamError, Experiment, Outcome, notebook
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
