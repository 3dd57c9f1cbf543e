"""Requests share calls, and none suffers for another's fault or waits for callers who will not come."""

import asyncio
import json

import pytest

from stream_app.model.events import BadEventError
from stream_app.runtime.embedded.worker import EmbeddedWorker
from stream_app.service import batcher
from stream_app.service.batcher import Batcher
from stream_app.service.intake import Intake
from tools.support.rig import T0, Rig, design, total


def test_a_bad_request_fails_alone_and_none_of_it_is_kept():
    intake = Intake(EmbeddedWorker(Rig().pipeline))

    def ask(*units):
        return intake.assign([json.dumps({"experiment": "shop", "unit": unit}).encode() for unit in units])

    async def together():
        return *await asyncio.gather(ask("a"), ask("b", ""), ask("c"), return_exceptions=True), await ask("b")

    first, refused, third, again = asyncio.run(together())
    assert (type(refused), refused.problem.index) == (BadEventError, 1)
    assert [(each["unit"], each["reason"]) for each in map(json.loads, first + third + again)] == [
        (unit, "new") for unit in "acb"
    ]


def test_a_request_that_a_command_spoils_while_it_waits_fails_alone():
    rig = Rig()
    rig.expose_all(["a", "b", "c"])
    worker = EmbeddedWorker(rig.pipeline)
    worker._now_ms, intake = lambda: T0, Intake(worker)

    def tell(unit, metric, value):
        event = {"unit": unit, "metric": metric, "value": value, "ts": T0}
        return intake.record([json.dumps(event).encode()])

    async def sum_tips():
        rig.apply(design("tips", metrics=[{"name": "tip", "kind": "sum", "range": [0, 9]}]))

    async def together():
        calls = tell("a", "revenue", 2), tell("b", "tip", None), tell("c", "revenue", 3), sum_tips()
        return await asyncio.gather(*calls, return_exceptions=True)

    first, refused, third, _ = asyncio.run(together())
    assert (first, type(refused), third) == (None, BadEventError, None)
    assert (refused.problem.index, total(rig.advance(), "revenue")) == (0, 5)


@pytest.mark.parametrize("callers", [1, 3])
def test_callers_who_wait_for_their_answers_are_held_only_until_they_are_counted(callers, monkeypatch):
    monkeypatch.setattr(batcher, "RECOUNT_S", 3_600)
    sizes, timers = [], []

    async def handle(events):
        sizes.append(len(events))

    async def call_in_turn():
        loop, shared = asyncio.get_running_loop(), Batcher(handle, spacing_s=3_600)
        monkeypatch.setattr(loop, "call_later", lambda _, wake: timers.append(wake) or loop.call_soon(wake))

        async def caller():
            for _ in range(50):
                await shared.submit([b"{}"])

        await asyncio.gather(*(caller() for _ in range(callers)))

    asyncio.run(call_in_turn())
    assert (sizes, len(timers)) == ([callers] * 50, 1)


def test_requests_that_come_by_themselves_gather(monkeypatch):
    sizes = []

    async def handle(events):
        sizes.append(len(events))

    async def trickle():
        loop, shared, timers = asyncio.get_running_loop(), Batcher(handle, spacing_s=3_600), []
        monkeypatch.setattr(loop, "call_later", lambda _, wake: timers.append(wake) or loop.call_soon(bool))
        requests = []
        for _ in range(6):
            requests.append(asyncio.create_task(shared.submit([b"{}"])))
            for _ in range(5):
                await asyncio.sleep(0)
        timers.pop()()
        await asyncio.gather(*requests)

    asyncio.run(trickle())
    assert sizes == [1, 5]
