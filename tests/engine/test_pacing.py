"""Which shards get a watermark, and how often."""

import pytest

from stream_app.engine import pacing
from stream_app.engine.pacing import Pacer
from tools.support.rig import T0, Rig, design

MINUTE_MS = 60_000


def a_minute(table, event_every_ms=None):
    """The times of shard 0's reports and of its watermarks. Shard 1 is idle."""
    pacer, reports, watermarks = Pacer(2), [], {0: [], 1: []}
    pacer.note_watermarks([0, 1], T0)
    for ms in range(10, MINUTE_MS + 1, 10):
        if event_every_ms and ms % event_every_ms == 0:
            if pacer.may_report(0, T0 + ms):
                reports.append(ms)
            else:
                pacer.note_unreported([0])
        due = pacer.due(T0 + ms, table)
        pacer.note_watermarks(due, T0 + ms)
        for shard in due:
            watermarks[shard].append(ms)
    assert len(watermarks[1]) <= MINUTE_MS // pacing.IDLE_WATERMARK_MS
    return reports, watermarks[0]


def test_thin_traffic_is_reported_by_its_own_blocks():
    reports, watermarks = a_minute(Rig().pipeline.table, 500)
    assert (len(reports), watermarks) == (120, [30_000, 60_000])


@pytest.mark.parametrize(("event_every_ms", "a_second"), [(50, 4), (10, 1)])
def test_thick_traffic_is_reported_by_watermarks_and_a_stream_by_fewer(event_every_ms, a_second):
    reports, watermarks = a_minute(Rig().pipeline.table, event_every_ms)
    assert len(reports) <= pacing.REPORT_BURST + 2
    assert 58 * a_second <= len(watermarks) <= 60 * a_second


@pytest.mark.parametrize(("window", "watermarks"), [("2s", 60), ("80s", 6), ("7d", 2)])
def test_a_shard_with_a_due_window_gets_them_at_a_pace_that_follows_the_window(window, watermarks):
    table = Rig(design(window=window)).pipeline.table
    table.checkpoint.next_close_ms[0] = T0
    assert len(a_minute(table)[1]) == watermarks


def test_a_block_that_reports_shows_its_outcome_with_no_watermark():
    rig, pacer = Rig(), Pacer(2)
    rig.pipeline.assign([b'{"experiment":"shop","unit":1}'], T0, pacer=pacer)
    rig.pipeline.record([b'{"unit":1,"metric":"purchase"}'], T0, pacer=pacer)
    rig.pipeline.advance(T0, only=[])
    assert (rig.status().units, sum(arm.so_far["purchase"] for arm in rig.status().arms)) == (1, 1)
    assert rig.pipeline.watermarks_ms == [0, 0]
