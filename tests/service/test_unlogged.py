"""Answers from memory, against a backend whose log can be made to hang."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from stream_app.engine.log.records import Change
from stream_app.errors import UnavailableError
from stream_app.service import patience
from stream_app.service.health import Health
from stream_app.service.intake import Intake
from tools.support.rig import T0, Rig, design


@pytest.fixture
def rig():
    external = design("external", policy="external", weights=[0.5, 0.5])
    rig = Rig(design(payloads={"green": {"x": [1, "ü"]}}), design("running"), external)
    rig.change("shipped", "green")
    rig.name = "external"
    rig.change("stopped")
    return rig


@pytest.fixture
def backend(rig):
    return SimpleNamespace(
        call_spacing_s=0,
        table=rig.pipeline.table,
        health=Health(),
        ready=False,
        knows_experiments=True,
        assign=None,
        record=None,
    )


def exposure(experiment="shop", unit="u", **more):
    return json.dumps({"experiment": experiment, "unit": unit, **more}).encode()


def test_a_worker_that_is_not_ready_says_what_the_shards_would(rig, backend):
    uuid = "{7D1E9B3C-2F4A-4B8D-A5C6-E7F8A9B0C1D2}"
    exposures = [exposure(unit=unit, ts="2026-01-01T00:00:01Z") for unit in (42, 42.0, uuid, 'ü"\n')]
    exposures.append(exposure("external", arm="Green", ts=T0 + 0.5))
    unlogged = list(map(json.loads, asyncio.run(Intake(backend).assign(exposures))))
    ids = {each.pop("id") for each in unlogged}
    assert len(ids) == len(exposures)
    assert all(each.startswith("unlogged-") for each in ids)
    logged = map(json.loads, rig.pipeline.assign(exposures, T0))
    assert unlogged == [{key: value for key, value in each.items() if key != "id"} for each in logged]
    assert backend.health.registry.get_sample_value("armstream_unlogged_decisions_total") == len(exposures)


def test_a_shipped_segment_gets_its_arm_from_memory_too(backend):
    rig = Rig(design(segments={"tier": [1, "gold"]}))
    rig.pipeline.execute(Change(T0, "shop", "shipped", "control", {"tier=1": "green"}))
    backend.table = rig.pipeline.table
    exposures = [exposure(attributes={"tier": each}) for each in (1.0, " 1", True, "gold", [1], None)]
    for decisions in (asyncio.run(Intake(backend).assign(exposures)), rig.pipeline.assign(exposures, T0)):
        assert [json.loads(each)["arm"] for each in decisions] == ["green"] * 2 + ["control"] * 4


@pytest.mark.parametrize("other", [exposure("running"), exposure("absent"), b"{}"])
def test_an_array_needs_all_of_its_experiments_to_have_ended(backend, other):
    with pytest.raises(UnavailableError):
        asyncio.run(Intake(backend).assign([exposure(), other]))


def test_shipping_or_a_half_read_table_is_not_answered(backend):
    backend.knows_experiments = False
    with pytest.raises(UnavailableError):
        asyncio.run(Intake(backend).assign([exposure()]))
    rig = Rig()
    rig.expose("open")
    rig.change("shipping", "green")
    backend.table, backend.knows_experiments = rig.pipeline.table, True
    with pytest.raises(UnavailableError):
        asyncio.run(Intake(backend).assign([exposure()]))


def test_only_the_first_caller_waits_for_a_log_that_hangs(backend, monkeypatch):
    async def run():
        thawed, calls = asyncio.Event(), []

        async def assign(exposures):
            calls.append(exposures)
            await thawed.wait()
            return [b"logged"] * len(exposures)

        backend.ready, backend.assign = True, assign
        intake = Intake(backend)
        for _ in range(3):
            assert b"unlogged-" in (await intake.assign([exposure()]))[0]
        assert len(calls) == 1
        thawed.set()
        async with asyncio.timeout(60):
            while await intake.assign([exposure()]) != [b"logged"]:
                await asyncio.sleep(0)

    monkeypatch.setattr(patience, "WAIT_S", 0.05)
    asyncio.run(run())


def test_partly_ready_needs_an_ended_experiment_and_to_have_been_ready(backend):
    intake, seen = Intake(backend), []
    for backend.ready in (False, True, False):
        seen.append((intake.is_ready(), intake.is_ready(partly=True)))
    assert seen == [(False, False), (True, True), (False, True)]
    backend.table = Rig().pipeline.table
    assert not intake.is_ready(partly=True)
