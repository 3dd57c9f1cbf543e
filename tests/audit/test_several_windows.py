"""The story and the tables of units whose metrics close at different times, and whose arm is disabled."""

from collections import defaultdict

import pytest

from stream_app.audit.explain import explain
from stream_app.audit.logs import Entry
from stream_app.audit.prose import story_lines
from stream_app.audit.results import Results
from stream_app.audit.story import Reward
from stream_app.audit.tables import SCHEMAS, Tables
from stream_app.engine.hashing import TICKETS
from stream_app.engine.log.records import read_shard_record
from stream_app.engine.log.snapshots import ShardHeader
from tests.audit.forgery import Copy
from tools.support.lone_shard import LoneShard
from tools.support.rig import REVENUE, T0, design

METRICS = [{"name": "purchase"}, {"name": "error", "window": "2s"}, REVENUE | {"window": "30s"}]


@pytest.fixture
def shard():
    """`u` is in green, which is disabled once the shortest window has closed. `quiet` does nothing."""
    shard = LoneShard(design(metrics=METRICS))
    shard.start_epoch(tickets=[1, TICKETS - 1])
    shard.expose(["u", "quiet"])
    shard.record_all(
        [{"unit": "u", "metric": each["name"], "value": 7, "ts": T0 - 500} for each in METRICS], 9
    )
    shard.advance(5_000)
    shard.record("u", "error", 5_000, ts=T0)
    shard.record("u", "revenue", 5_000)
    shard.start_epoch(tickets=[TICKETS, 0])
    shard.expose(["u", "newcomer"], 5_000)
    return shard


def story_of(shard, unit="u"):
    entries = {("tally", 0): [], ("shard", 0): [Entry(0, data) for data in shard.log]}
    return explain(Copy(entries, [0], atomic=False), "shop", unit)


def tables_of(shard):
    tables = defaultdict(list)
    out = Tables(SCHEMAS, lambda table, rows: tables[table].extend(rows.to_pylist()), None)
    results = Results((ShardHeader(0), {}), out, {})
    for position, data in enumerate(shard.log):
        results.apply(position, read_shard_record(data, 0, position))
    results.finish()
    return tables


def columns(rows, *names):
    return [tuple(row[name] for name in names) for row in rows]


def test_a_story_has_each_window_and_the_disabled_arm(shard):
    story = story_of(shard)
    assert [(each.metrics, each.state, each.end_ts - T0) for each in story.windows] == [
        (["purchase"], "open", 10_000),
        (["error"], "closed", 2_000),
        (["revenue"], "open", 30_000),
    ]
    assert [each.fate for each in story.outcomes] == ["counted"] * 3 + ["late", "counted"]
    assert [reward.value for reward in story.rewards] == [1, 1, 8]
    text = "\n".join(story_lines(story))
    assert "Window of 'error'" in text
    assert "'control', disabled: its arm was disabled" in text
    assert "0.000000000  disabled" in "\n".join(story_lines(story_of(shard, "newcomer")))


def test_an_end_drops_only_the_windows_that_are_open(shard):
    shard.start_epoch(state="stopped")
    story = story_of(shard)
    assert [each.fate for each in story.outcomes] == ["dropped", "counted", "dropped", "late", "dropped"]
    assert story.rewards == [Reward("error", 1, False)]
    assert columns(tables_of(shard)["units"], "state") == [("dropped",)] * 3


def test_a_unit_has_one_row_and_another_windows_metrics_have_their_zeros(shard):
    shard.advance(11_000)
    tables = tables_of(shard)
    assert columns(tables["units"], "unit", "state") == [
        ("u", "closed"),
        ("quiet", "closed"),
        ("newcomer", "open"),
    ]
    assert columns(tables["rewards"], "unit", "metric", "value") == [
        ("u", "error", 1),
        ("quiet", "error", 0),
        ("u", "purchase", 1),
        ("newcomer", "error", 0),
    ]
    assert columns(tables["decisions"][2:], "arm", "reason", "propensity") == [
        ("control", "disabled", None),
        ("control", "new", 1),
    ]
