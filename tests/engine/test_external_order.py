"""An external unit's window does not depend on how its shard's log was ordered or cut into blocks."""

from itertools import permutations

import numpy as np
import pytest

from stream_app.engine.log.records import DIRECT_INPUT, Outage
from stream_app.engine.route.blocks import split_into_blocks
from stream_app.engine.route.columns import exposure_columns
from stream_app.engine.route.decoding import decode_exposures
from stream_app.engine.route.origins import Origins
from stream_app.engine.route.spans import Spans
from tools.support.lone_shard import LoneShard
from tools.support.rig import T0, WINDOW, Rig, design

SHOP = design(policy="external", weights=[1, 1], skew="0s")
OUTAGE_MS = 60_000


def expose(shard, *visits):
    """In one block. A visit is its arrival and its `ts`, in ms after T0."""
    events = [{"experiment": "shop", "unit": "u", "arm": "green", "ts": T0 + ts} for _, ts in visits]
    origins = Origins.direct(len(events), T0)
    origins.rows["arrival"] += np.array([at for at, _ in visits])
    decoded = decode_exposures(Spans.encoding(events), Rig(SHOP).pipeline.table.experiments)
    (routed,) = split_into_blocks([exposure_columns(decoded, origins, 1)], [DIRECT_INPUT])
    shard.take(routed.block)


@pytest.mark.parametrize("is_one_block", [False, True])
def test_an_exposure_that_came_after_the_close_of_a_moved_window_moves_nothing(is_one_block):
    shard, visits = LoneShard(SHOP), [(5 * WINDOW, 5 * WINDOW), (0, 0), (2 * WINDOW, -900)]
    for block in [visits] if is_one_block else [[each] for each in visits]:
        expose(shard, *block)
    shard.record("u", "revenue", 1, value=1, ts=T0 - 500)
    shard.record("u", "revenue", WINDOW - 1, value=20)
    shard.advance()
    assert shard.closed_total(1) == 20


@pytest.mark.parametrize("order", [*permutations(["first visit", "second visit", "outage"])], ids=", ".join)
def test_an_outcome_that_an_outage_held_up_counts_whatever_was_logged_first(order):
    shard = LoneShard(SHOP)
    steps = {
        "first visit": lambda: expose(shard, (1_000, 1_000)),
        "second visit": lambda: expose(shard, (40_000, 40_000)),
        "outage": lambda: shard.take(Outage(T0 + 500, T0 + OUTAGE_MS)),
    }
    for name in order:
        steps[name]()
        shard.restart()
    shard.record("u", "revenue", OUTAGE_MS + WINDOW, value=20, ts=T0 + 3_000)
    shard.record("u", "revenue", OUTAGE_MS + WINDOW, value=1, ts=T0 + 41_000)
    shard.advance()
    assert (shard.closed_total(1), shard.durable.shard.outages.size) == (20, 0)


def test_a_backlog_from_before_the_very_first_start_keeps_its_windows():
    shard = LoneShard(SHOP)
    shard.take(Outage(0, T0 + OUTAGE_MS))
    expose(shard, (0, 0))
    shard.record("u", "revenue", OUTAGE_MS + 1, value=20)
    shard.advance()
    assert shard.closed_total(1) == 0


@pytest.mark.parametrize("is_swept", [False, True])
@pytest.mark.parametrize(("delay", "overdue"), [(WINDOW + 5, 0), (WINDOW + 6, 1)])
def test_an_exposure_is_overdue_once_it_costs_an_outcome_with_or_without_a_sweep(delay, overdue, is_swept):
    shard = LoneShard(SHOP)
    shard.record("u", "revenue", 5, value=20)
    if is_swept:
        shard.advance(delay)
    expose(shard, (delay, 0))
    shard.advance()
    assert shard.closed_total(1) == 20 * (1 - overdue)
    assert sum(record.overdue.get("shop", 0) for record in shard.records) == overdue
