"""A window for each metric, how closed units are cut into tallies, and clocks that disagree."""

import pytest

from stream_app.engine.log.cells import CLOSED, ENTERED, cells_of, width
from stream_app.errors import ArmstreamError
from tools.support.lone_shard import LoneShard
from tools.support.rig import GRACE, REVENUE, T0, WINDOW, design

SHORT, LONG = 2_000, 30_000
METRICS = [
    {"name": "purchase"},
    {"name": "error", "window": "2s"},
    REVENUE | {"window": "30s"},
    {"name": "click"},
]


def counts(tallies, column):
    return [int(cells_of(tally)[:, column].sum()) for tally in tallies]


def test_each_window_closes_at_its_own_time_with_its_own_metrics():
    shard = LoneShard(design(metrics=METRICS))
    shard.expose(range(5))
    shard.advance(0)
    (entered,) = shard.tallies(ENTERED)
    assert (entered.metrics, counts([entered], ENTERED)) == ([0, 1, 2, 3], [5])
    for window, metrics in [(SHORT, [1]), (WINDOW, [0, 3]), (LONG, [2])]:
        assert shard.advance(window + GRACE - 1) == []
        (record,) = shard.advance(window + GRACE)
        (tally,) = record.tallies
        assert (tally.metrics, cells_of(tally).shape[1]) == (metrics, width(len(metrics)))
        assert counts([tally], CLOSED) == [5]


@pytest.mark.parametrize("watermark_first", [False, True])
@pytest.mark.parametrize(
    ("at", "counted"), [(0, [1, 1, 1, 1]), (5_000, [1, 0, 1, 1]), (20_000, [0, 0, 1, 0])]
)
def test_an_outcome_is_late_once_its_own_metrics_window_has_closed(at, counted, watermark_first):
    shard = LoneShard(design(metrics=METRICS))
    shard.expose(["u"])
    if watermark_first:
        shard.advance(at)
    shard.record_all([{"unit": "u", "metric": metric["name"], "ts": T0} for metric in METRICS], at)
    for later in (at + 5_000, 10 * LONG):  # the first sweeps while the longest window is open
        shard.advance(later)
    assert [shard.closed_total(metric) for metric in range(4)] == counted
    assert sum(record.late.get("shop", 0) for record in shard.records) == counted.count(0)
    assert (shard.counters()["late"], sum(r.unmatched for r in shard.records)) == (counted.count(0), 0)


def test_pieces_double_within_each_window():
    shard = LoneShard(design(metrics=METRICS[:2]))
    shard.expose(range(256))
    shard.advance()
    assert counts(shard.tallies(CLOSED), CLOSED) == [32, 32, 64, 128] * 2


def test_five_windows_work_and_six_are_refused():
    metrics = [{"name": f"m{n}", "window": f"{n + 1}s"} for n in range(6)]
    shard = LoneShard(design(metrics=metrics[:5]))
    (first,) = shard.expose(["u"])
    shard.record_all([{"unit": "u", "metric": metric["name"]} for metric in metrics], 2_500)
    shard.advance()
    assert [shard.closed_total(metric) for metric in range(5)] == [0, 0, 1, 1, 1]
    assert shard.expose(["u"])[0]["arm"] == first["arm"]
    with pytest.raises(ArmstreamError, match="number of different windows"):
        design(metrics=metrics)


@pytest.mark.parametrize(
    ("cycle", "cuts"), [("none", [(400, 4)]), ("168s", [(400, 2), (1_000, 1), (5_200, 1)])]
)
def test_a_tally_tells_its_earliest_arrival_and_stays_within_a_slot(cycle, cuts):
    shard = LoneShard(design(cycle=cycle))
    for at in (5_200, 999, 400, 1_000):
        shard.expose([at], at)
    shard.advance()
    for column in (ENTERED, CLOSED):
        tallies = shard.tallies(column)
        assert (
            list(zip([each.drawn_ms - T0 for each in tallies], counts(tallies, column), strict=True)) == cuts
        )


@pytest.mark.parametrize("outcome_first", [False, True])
@pytest.mark.parametrize(("slow_ms", "counted"), [(3_000, 1), (9_999, 1), (10_000, 0)])
def test_a_producers_stamp_proves_nothing_so_its_skew_is_allowed_past_the_grace(
    slow_ms, counted, outcome_first
):
    shard = LoneShard()
    if not outcome_first:
        shard.expose(["u"], slow_ms)
    shard.record_all([{"unit": "u", "metric": "purchase"}], exact=False)
    shard.advance(slow_ms)
    shard.expose(["u"], slow_ms)
    shard.advance()
    assert (shard.so_far(0), shard.closed_total(0)) == (counted, counted)
