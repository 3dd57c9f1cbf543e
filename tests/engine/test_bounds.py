"""No input, however skewed or old, makes a shard hold or use more than the job needs."""

import tracemalloc

import pytest

from stream_app.engine.assign import joins
from stream_app.engine.log.records import InputTopic, Watermark
from tools.support.lone_shard import LoneShard
from tools.support.rig import T0, Rig, design, total

DAY = 86_400_000


def purchases(units, metric="purchase"):
    return [{"unit": unit, "metric": metric} for unit in units]


def peak_of_closing(experiments, units, outcomes_each):
    names = [f"e{number}" for number in range(experiments)]
    shard = LoneShard(*map(design, names))
    for name in names:
        shard.expose(range(units), experiment=name)
    shard.record_all(
        [
            {"unit": n % units, "metric": "revenue", "value": 0.01, "id": n}
            for n in range(units * outcomes_each)
        ]
    )
    shard.advance(1)
    tracemalloc.start()
    try:
        shard.advance()
        assert shard.closed_total(1) == pytest.approx(units * outcomes_each / 100)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("units", "outcomes_each"), [(1, 40_000), (400, 100)])
def test_closing_in_ten_experiments_takes_no_more_memory_than_in_two(units, outcomes_each):
    few, many = (peak_of_closing(count, units, outcomes_each) for count in (2, 10))
    assert many < 1.2 * few


def test_tallies_do_not_depend_on_how_many_pairs_are_taken_at_once(monkeypatch):
    def tallies():
        shard = LoneShard(design(), design("other"))
        for name in ("shop", "other"):
            shard.expose(range(200), experiment=name)
        shard.record_all([{"unit": n % 7 * n % 200, "metric": "revenue", "value": n / 7} for n in range(900)])
        shard.advance()
        return shard.records

    whole = tallies()
    monkeypatch.setattr(joins, "PAIRS_AT_ONCE", 3)
    assert tallies() == whole


def test_outcomes_wait_only_as_long_as_experiments_with_their_metric_let_them():
    shard = LoneShard(design(), design("slow", metrics=[{"name": "refund"}], grace="1d"))
    shard.record_all(
        [*purchases(range(300)), *purchases(range(20), "refund"), *purchases(range(300), "click")]
    )
    (report,) = shard.advance(60_000)
    assert (shard.durable.shard.outcomes.size, report.unmatched) == (20, 600)


@pytest.mark.parametrize(("exposures_mark", "held"), [(T0 + DAY, 0), (T0, 5_000)])
def test_a_backlog_of_outcomes_waits_only_for_exposures_that_are_still_to_be_read(exposures_mark, held):
    shard = LoneShard()
    shard.record_all(purchases(range(5_000)), exact=False)
    topics = [
        InputTopic("exposures", 1, {0: exposures_mark}),
        InputTopic("outcomes", 1, {}, only_outcomes=True),
    ]
    shard.take(Watermark(T0 + DAY, topics))
    assert (shard.durable.shard.header.watermark_ms, shard.durable.shard.outcomes.size) == (0, held)


def test_an_ended_experiment_leaves_only_its_last_epoch_and_the_others_as_they_were():
    shard, drawn = LoneShard(design(), design("other", arms=["a", "b", "c"])), []
    for turn in range(5):
        shard.expose([turn])
        drawn += shard.expose([turn], experiment="other")
        for config in shard.configs.values():
            shard.start_epoch(config)
    shard.start_epoch(state="stopped")
    assert shard.durable.shard.epoch_arms.size == 2 + 6 * 3
    again = shard.expose(range(6), experiment="other")
    assert [(d["arm"], d["epoch"]) for d in again[:5]] == [(d["arm"], d["epoch"]) for d in drawn]
    assert (again[5]["epoch"], shard.expose([9])[0]["reason"]) == (5, "stopped")


def test_thin_traffic_starts_an_epoch_about_every_ten_seconds_and_the_last_move_is_not_lost():
    rig = Rig(design(window="2s", grace="0s"))
    for turn in range(600):
        decision = rig.expose(turn, at=200 * turn)
        if turn % (2 if decision["arm"] == "green" else 3) == 0:
            rig.record(turn, "purchase", at=200 * turn)
        status = rig.advance(200 * turn)
    assert 8 < status.epoch <= 8 + 12 + 3 + 2
    assert total(rig.advance(125_000), "purchase")
    rig.advance(140_000)
    row = rig.pipeline.table.experiments["shop"]
    assert row.propensities() == pytest.approx(row.learner().allocate().propensities, rel=0.011)
