"""Late decisions and outages give a window back the time that they took, and no more."""

import pytest
from msgspec.structs import replace

from stream_app.engine.assign.stage import AssignStage
from stream_app.engine.assign.trace import TracedShard
from stream_app.engine.log import cells
from stream_app.engine.log.records import Delayed, Outage, read_shard_record
from stream_app.engine.log.snapshots import ShardHeader
from stream_app.engine.route.blocks import split_into_blocks
from stream_app.engine.route.columns import outcome_columns
from stream_app.engine.route.decoding import decode_outcomes
from stream_app.engine.route.origins import Origins
from tools.support.lone_shard import LoneShard
from tools.support.rig import GRACE, T0, WINDOW, design

LAG = 30_000


def delayed(since=LAG, until=LAG):
    return Delayed(0, 99, T0 + since, T0 + until)


def outage(since, until):
    return Outage(T0 + since, T0 + until)


def purchases(shard, at, ts=None, *, by_http=False):
    """After one more. What is sighted must be what closes."""
    event = {"unit": 1, "metric": "purchase"} | ({} if ts is None else {"ts": T0 + ts})
    shard.restart()
    shard.record_all([event], at, by_http=by_http)
    shard.advance()
    assert shard.so_far(0) == shard.closed_total(0)
    return shard.closed_total(0)


@pytest.fixture
def shard():
    shard = LoneShard()
    shard.expose([1], may_lag=True)
    return shard


@pytest.mark.parametrize(
    ("at", "ts", "counted"),
    [
        (WINDOW - 1, None, 1),
        (LAG - 1, None, 0),
        (LAG - 1, 5, 0),
        (LAG, 5, 1),
        (LAG, None, 1),
        (LAG + WINDOW - 1, None, 1),
        (LAG + WINDOW, None, 0),
        (LAG + WINDOW + GRACE - 1, LAG, 1),
        (LAG + WINDOW + GRACE, LAG, 0),
    ],
)
def test_a_late_decision_starts_a_second_window_for_what_follows_it(shard, at, ts, counted):
    shard.take(delayed())
    assert purchases(shard, at, ts) == counted


@pytest.mark.parametrize(("lag", "longer"), [(999, 0), (1_000, 1_000), (1_001, 2_000)])
@pytest.mark.parametrize("inside", [False, True])
def test_a_delay_is_in_whole_seconds(shard, lag, longer, inside):
    shard.take(delayed(lag, lag))
    assert purchases(shard, WINDOW + longer - inside) == inside


def test_nothing_closes_until_the_decision_is_confirmed_and_then_no_delay_counts(shard):
    shard.advance(LAG, published=1)
    assert not shard.tallies(cells.CLOSED)
    shard.advance(1, published=2)
    assert shard.tallies(cells.CLOSED)
    shard.take(delayed())
    assert purchases(shard, LAG) == 0


def test_a_delay_finds_its_units_after_another_experiment_has_ended():
    other = design("other")
    shard = LoneShard(design(), other)
    shard.expose(range(5), may_lag=True, experiment="other")
    shard.expose([1], may_lag=True)
    shard.start_epoch(other, state="stopped")
    shard.take(replace(delayed(), first=3))
    assert purchases(shard, LAG) == 1


@pytest.mark.parametrize(
    ("at", "ts", "by_http", "counted"),
    [
        (LAG + WINDOW - 1, None, True, 1),
        (LAG + WINDOW, None, True, 0),
        (LAG + WINDOW + GRACE - 1, WINDOW - 1, True, 1),
        (LAG + WINDOW + GRACE, WINDOW - 1, True, 0),
        (LAG + 2_000, WINDOW, True, 0),
        (WINDOW - 1, None, False, 1),
        (WINDOW, None, False, 0),
        (WINDOW + GRACE, 5, False, 0),
    ],
)
def test_an_outage_lengthens_a_window_for_outcomes_that_were_retried(shard, at, ts, by_http, counted):
    for _ in range(2):  # as two workers would
        shard.take(outage(2_000, 2_000 + LAG))
    assert purchases(shard, at, ts, by_http=by_http) == counted


@pytest.mark.parametrize(
    ("since", "at", "ts", "counted"),
    [(WINDOW + 5, WINDOW, None, 0), (WINDOW + 5, LAG, 5, 1), (WINDOW + GRACE, LAG, 5, 0)],
)
def test_an_outage_reopens_nothing_that_was_over(shard, since, at, ts, counted):
    shard.take(outage(since, LAG))
    assert purchases(shard, at, ts, by_http=True) == counted


@pytest.mark.parametrize("since_ms", [0, T0], ids=["a start", "a zombie"])
@pytest.mark.parametrize("inside", [False, True])
def test_an_outage_begins_no_sooner_than_the_last_watermark(shard, since_ms, inside):
    shard.advance(6_000)
    shard.take(Outage(since_ms, T0 + 9_000))
    assert purchases(shard, WINDOW + 3_000 - inside, by_http=True) == inside


def test_a_total_outlives_its_windows_first_close(shard):
    shard.record(1, "purchase", 5)
    shard.advance(10)
    shard.take(outage(10, 10 + LAG))
    shard.advance(LAG)
    assert purchases(shard, LAG + 20, by_http=True) == 1


@pytest.mark.parametrize(
    ("topic", "ts", "counted"),
    [("clock", "", 1), ("clock", f',"ts":{T0 - 600_000}', 0), ("new source", "", 0)],
)
def test_an_outcome_with_no_ts_is_no_earlier_than_its_own_inputs_mark(shard, topic, ts, counted):
    """As after a restart, when route has no mark to hold a slow producer's stamp to."""
    shard.advance(5)
    origins = Origins.direct(1, T0 - 600_000)
    origins.exact = False
    decoded = decode_outcomes([f'{{"unit":1,"metric":"purchase"{ts}}}'.encode()], None)
    shard.take(split_into_blocks([outcome_columns(decoded, origins, 1)], [(topic, 0)])[0].block)
    shard.advance()
    assert shard.closed_total(0) == counted


@pytest.mark.parametrize(("slow_ms", "counted"), [(3_000, 1), (11_000, 0)])
def test_a_slow_producers_stamp_may_follow_a_late_decision(shard, slow_ms, counted):
    shard.take(delayed())
    shard.record_all([{"unit": 1, "metric": "purchase"}], LAG + 500 - slow_ms, exact=False)
    shard.advance()
    assert shard.closed_total(0) == counted


def test_a_trace_has_a_windows_limits(shard):
    shard.take(delayed(4_200, 4_500))
    shard.take(outage(6_000, 9_000))
    traced = TracedShard(ShardHeader(0))
    for position, data in enumerate(shard.log):
        traced.trace(position, read_shard_record(data, 0, position))
    columns = ["on_time_until", "decided_from", "delay_ms", "retried_ms", "undated_ms", "close_at"]
    first_close = T0 + WINDOW + GRACE
    assert traced.open_units()[columns].tolist() == [
        (first_close, T0 + 4_200, 5_000, 8_000, 8_000, first_close + 8_000)
    ]


@pytest.mark.parametrize(
    ("sent", "acknowledged", "before", "after"),
    [
        (5, 999, [], []),
        (5, 1_000, [], [1_000]),
        (LAG, LAG + 999, [LAG], []),
        (LAG, 2 * LAG, [LAG], [2 * LAG]),
    ],
)
def test_the_stage_logs_a_delay_before_late_decisions_and_after_slow_ones(
    shard, sent, acknowledged, before, after
):
    stage = AssignStage()
    stage.resume({0: 0})
    stage.load(0, {})
    for position, data in enumerate(shard.log):
        stage.offer(0, position, data)
    writes = stage.step(T0 + sent)
    rounds = list(writes.in_order(lambda: T0 + acknowledged))
    logged = [[read_shard_record(data, 0, 0) for data in each.shard_records.get(0, [])] for each in rounds]
    assert logged == [[Delayed(1, 2, T0 + sent, T0 + ms) for ms in times] for times in (before, [], after)]
    assert (list(rounds[1].decisions), stage.published(0)) == ([0], 0)
    writes.on_acknowledged()
    assert stage.published(0) == 2
