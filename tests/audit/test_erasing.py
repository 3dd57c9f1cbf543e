"""What an `Erasure` does to a shard."""

import random

import pytest

from stream_app.engine.assign.snapshots import parts_of, state_of
from stream_app.engine.keys import id_keys, locate
from stream_app.engine.log import cells
from stream_app.engine.log.records import Erasure
from tools.support.lone_shard import LoneShard
from tools.support.rig import REVENUE, T0, WINDOW, design


def key_of(unit):
    return int(locate([unit.encode()], 1)[1][0])


def erase(shard, position, *units):
    shard.take(Erasure(position, T0 - 1, list(map(key_of, units))))


def saved_bytes(shard):
    _, tables = state_of(0, parts_of(shard.durable.shard))
    return b"".join(table.tobytes() for table in tables.values())


def test_an_open_window_closes_as_it_stood_and_a_later_visit_is_a_new_unit():
    shard = LoneShard()
    shard.expose(["ann", "bob"])
    for id_, value in [("a", 5), ("a", 5), ("b", 7), (None, 1), (None, 1)]:
        shard.record("ann", "revenue", 10, value=value, id=id_)
    erase(shard, 0, "ann")
    shard.record("ann", "revenue", 20, value=100)
    assert [each["reason"] for each in shard.expose(["ann", "bob"], 5_000)] == ["new", "sticky"]
    shard.record("ann", "revenue", 5_010, value=30, id="a")
    shard.advance()
    assert shard.closed_total(1) == shard.so_far(1) == 14 + 30
    assert sum(cells.cells_of(each)[:, cells.CLOSED].sum() for each in shard.tallies(cells.CLOSED)) == 3


def test_a_repeat_does_not_erase_the_unit_that_came_back_even_after_a_restart():
    shard = LoneShard()
    shard.expose(["ann"])
    erase(shard, 4, "ann")
    erase(shard, 7, "bob")
    shard.expose(["ann"])
    shard.restart()
    erase(shard, 4, "ann")
    assert shard.expose(["ann"])[0]["reason"] == "sticky"
    erase(shard, 9, "ann")
    assert shard.expose(["ann"])[0]["reason"] == "new"


@pytest.mark.parametrize("state", ["running", "stopped"])
def test_a_snapshot_keeps_no_hash_of_the_unit_or_of_its_outcomes_ids(state):
    shard = LoneShard()
    shard.expose(["ann", "bob"])
    shard.record("ann", "revenue", 10, value=5, id="order")
    shard.advance(20)
    shard.start_epoch(state=state)
    hashes = [key_of("ann"), int(id_keys([b"order"])[0])]
    derived = shard.durable.shard.totals.rows["key"].tolist()
    assert all(each.to_bytes(8, "little") in saved_bytes(shard) for each in [*hashes, *derived])
    erase(shard, 0, "ann")
    assert derived
    assert not any(each.to_bytes(8, "little") in saved_bytes(shard) for each in [*hashes, *derived])


@pytest.mark.parametrize("seed", range(8))
def test_erasing_is_as_if_the_unit_came_back_under_another_id(seed):
    """A twin shard renames instead. Arms may differ, so totals are compared; the first also restarts."""
    configs = design(), design("other", metrics=[{"name": "purchase", "window": "3s"}, REVENUE])
    rng, shard, twin, steady = random.Random(seed), *(LoneShard(*configs) for _ in range(3))
    lives, at = dict.fromkeys("abcde", 0), 0
    for step in range(150):
        unit, action, at = rng.choice("abcde"), rng.random(), at + rng.choice([0, 40, WINDOW // 15])
        named = [(shard, unit), (steady, unit), (twin, f"{unit}{lives[unit]}")]
        fields = {"value": rng.choice([-40, 3, 300]), "id": rng.choice([None, "x", "y", "z"])}
        experiment, metric = rng.choice(["shop", "other"]), rng.choice(["purchase", "revenue"])
        for each, name in named:
            if action < 0.25:
                each.expose([name], at, experiment=experiment)
            elif action < 0.75:
                each.record(name, metric, at, **fields)
            elif action < 0.9:
                each.advance(at)
            elif each is not twin:
                erase(each, step, unit)
        lives[unit] += action >= 0.9
        if rng.random() < 0.1:
            shard.restart()
    for each in (shard, twin, steady):
        each.advance()
    assert shard.records == steady.records
    assert shard.counters() == twin.counters()
    for shard.name in ("shop", "other"):
        twin.name = shard.name
        for metric in (0, 1):
            assert (
                shard.closed_total(metric) == twin.closed_total(metric) == pytest.approx(shard.so_far(metric))
            )
