"""Whatever happens to stored snapshots, a recovered shard says what the original said."""

import functools
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stream_app.engine.assign import chunks, tables
from stream_app.engine.assign.snapshots import DurableShard
from stream_app.engine.log.framing import ENVELOPE_VERSION, MAGIC
from stream_app.engine.log.savepoints import prefix_of
from tools.support.lone_shard import LoneShard
from tools.support.rig import GRACE, WINDOW, Rig, design

SEEDED = settings(max_examples=40, deadline=None, derandomize=True, database=None)
STEPS = 12
fractions = st.floats(0, 1, exclude_max=True)


@functools.cache
def history():
    """A shard's log, and what it gave at each record."""
    rng, rig = random.Random(1), Rig(design(), design("other", arms=["a", "b", "c"]), shards=1)
    for step in range(STEPS):
        at, units = step * (WINDOW + GRACE) // 3, range(100 * step + 200)
        for name in ("shop", "other"):
            rig.expose_all(rng.sample(units, 150), at, experiment=name)
        rig.record_all([{"unit": unit, "metric": "purchase", "id": 1} for unit in rng.sample(units, 150)], at)
        rig.advance(at)
        if step == STEPS - 3:
            rig.change("stopped")
    log = [data for _, data in rig.store.read("shard")]
    return log, run(DurableShard(0, {}), log)


def run(durable, log):
    outputs = [durable.apply(data) for data in log[durable.position :]]
    return [(output.tallies, output.decisions and output.decisions.lines.tobytes()) for output in outputs]


def parts_of(writes):
    return dict(part for round_ in writes.rounds for part in round_.snapshot_parts[0])


def stored_at(*positions):
    durable, stored = DurableShard(0, {}), {}
    for position in positions:
        run(durable, history()[0][:position])
        stored |= {key: data for key, data in parts_of(durable.snapshot()).items() if data is not None}
    return stored


def pick(items, fraction):
    return items[int(fraction * len(items))]


@SEEDED
@given(fractions)
def test_a_shard_continues_from_a_snapshot_at_any_record(fraction):
    log, said = history()
    position = pick(range(len(log)), fraction)
    recovered = DurableShard(0, stored_at(position))
    assert recovered.position == position
    assert run(recovered, log) == said[position:]


@SEEDED
@given(fractions, fractions, st.sampled_from(["lose", "flip", "cut"]))
def test_a_damaged_snapshot_gives_way_to_an_older_one_or_to_the_log(which, where, damage):
    (log, said), stored = history(), stored_at(20, 40)
    key = pick(sorted(stored), which)
    data = stored.pop(key)
    at = pick(range(len(data)), where)
    if damage != "lose":
        stored[key] = data[:at] + (bytes([data[at] ^ 1]) + data[at + 1 :]) * (damage == "flip")
    sound = [position for position in (20, 40) if key not in stored_at(position)]
    recovered = DurableShard(0, stored)
    start = recovered.position
    assert start == max(sound, default=0)
    assert run(recovered, log) == said[start:]


def test_a_newer_versions_snapshot_is_named_and_passed_over():
    stored = stored_at(20, 40)
    key = max(stored)
    stored[key] = MAGIC + bytes([ENVELOPE_VERSION + 1]) + stored[key][len(MAGIC) + 1 :]
    recovered = DurableShard(0, stored)
    assert recovered.position == 20
    assert f"{key.decode()} of shard 0 has format version {ENVELOPE_VERSION + 1}" in recovered.skipped[0]


@pytest.mark.parametrize("chunk_bytes", [1_000, chunks.CHUNK_BYTES])
def test_pruning_leaves_exactly_the_last_snapshot(chunk_bytes, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", chunk_bytes)
    (log, said), durable, stored = history(), DurableShard(0, {}), {}
    for position in range(5, 45, 5):
        run(durable, log[:position])
        snapshot = durable.snapshot()
        stored = {key: data for key, data in (stored | parts_of(snapshot)).items() if data is not None}
        snapshot.on_acknowledged()
    assert run(DurableShard(0, stored), log) == said[40:]
    for key in stored:
        assert DurableShard(0, {other: data for other, data in stored.items() if other != key}).position == 0


def test_outcomes_that_stay_are_not_written_again_when_others_among_them_go():
    shard = LoneShard(design(window="1h"))
    for at, units in ((0, range(0, 40_000, 10)), (1_000_000, range(40_000))):
        shard.expose(units, at)
    shard.record_all(
        [{"unit": unit, "metric": "purchase", "id": f"order-{unit}"} for unit in range(40_000)], 1_000_000
    )
    shard.advance(1_000_000)
    first = shard.durable.snapshot()
    first.on_acknowledged()
    shard.advance(3_700_000)
    assert shard.durable.shard.outcomes.size == 36_000
    stored, more = parts_of(first), parts_of(shard.durable.snapshot())
    assert sum(map(len, filter(None, more.values()))) < sum(map(len, stored.values())) / 10
    recovered = DurableShard(0, {key: data for key, data in (stored | more).items() if data})
    for name in ("outcomes", "totals"):
        assert (recovered.shard.tables()[name].rows == shard.durable.shard.tables()[name].rows).all()


def test_a_savepoint_serves_when_no_snapshot_is_newer_and_is_never_removed():
    log, said = history()
    saved = {prefix_of(7) + key: data for key, data in (stored_at(30) | {b"row:manifest:99": b"row"}).items()}
    assert DurableShard(0, saved | stored_at(40)).position == 40
    recovered = DurableShard(0, saved | stored_at(20))
    assert (recovered.position, recovered.skipped, run(recovered, log)) == (30, [], said[30:])
    assert not saved.keys() & parts_of(recovered.snapshot()).keys()


def test_a_snapshot_that_was_never_stored_is_not_built_upon():
    (log, said), durable = history(), DurableShard(0, {})
    run(durable, log[:20])
    durable.snapshot()
    run(durable, log[:22])
    recovered = DurableShard(0, {key: data for key, data in parts_of(durable.snapshot()).items() if data})
    assert (recovered.position, run(recovered, log)) == (22, said[22:])


def test_columns_are_read_by_name_whatever_their_order_and_a_new_one_is_zero(monkeypatch):
    log, said = history()
    stored = stored_at(30)
    monkeypatch.setattr(tables, "WINDOW", np.dtype([("added", "<i2"), *reversed(tables.WINDOW.descr)]))
    recovered = DurableShard(0, stored)
    assert recovered.shard.windows.size
    assert not recovered.shard.windows.rows["added"].any()
    assert (recovered.position, run(recovered, log)) == (30, said[30:])
