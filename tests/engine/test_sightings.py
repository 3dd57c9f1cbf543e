"""What a shard says of outcomes while their windows are open."""

import itertools
import random
from collections import Counter

import msgspec
import numpy as np
import pytest

from stream_app.engine.assign import joins, sightings, similar_names, tallying
from stream_app.engine.assign.shard import Shard
from stream_app.engine.log.cells import CLOSED, ENTERED, cells_of
from stream_app.engine.log.codec import pack
from tools.support.lone_shard import LoneShard, under_first_rules
from tools.support.rig import GRACE, REVENUE, T0, WINDOW, design

PURCHASE, SPENT = 0, 1
CLOSE = WINDOW + GRACE
MINUTE = 60_000


def test_an_outcome_is_reported_at_the_next_watermark_and_only_then():
    shard = LoneShard()
    (decision,) = shard.expose(["u"])
    shard.advance(1)
    shard.record("u", "revenue", at=2, value=20)
    (record,) = shard.advance(3)
    (row,) = record.sightings[0].rows
    assert (design().arms[row["arm"]], row["metric"], row["counted"]) == (decision["arm"], SPENT, 1)
    assert shard.advance(4) == []
    shard.advance()
    assert (shard.so_far(SPENT), shard.so_far(SPENT, "squares"), shard.closed_total(SPENT)) == (20, 400, 20)


def test_the_sums_follow_what_a_unit_would_score():
    shard, seen = LoneShard(), []
    shard.expose(["u"])
    for at, value in enumerate([300, 300, -200, -1_000]):
        shard.record_all([{"unit": "u", "metric": m, "value": value} for m in ("purchase", "revenue")], at)
        shard.advance(at)
        seen.append((shard.so_far(PURCHASE), shard.so_far(SPENT), round(shard.so_far(SPENT, "squares"))))
    assert seen == [(1, 300, 300**2), (1, 500, 500**2), (1, 400, 400**2), (1, -50, 50**2)]


@pytest.mark.parametrize("copies", list(itertools.permutations([(1, 30), (2, 10), (3, 20)])))
def test_the_copy_of_an_id_that_will_count_is_the_one_in_the_sum(copies):
    shard = LoneShard()
    shard.expose(["u"])
    for at, value in copies:
        shard.record("u", "revenue", at, id="order", value=value)
        shard.advance(0)
    assert (shard.so_far(SPENT), shard.counters()) == (30, {"counted": 1})


def test_a_repeat_further_back_than_is_looked_is_left_to_the_close():
    shard = LoneShard()
    shard.expose(["u"])
    ids = [*range(sightings.LOOK_BACK), 0, "one more", 1]
    shard.record_all([{"unit": "u", "metric": "revenue", "id": id_} for id_ in ids])
    shard.advance()
    assert (shard.so_far(SPENT), shard.closed_total(SPENT)) == (len(ids) - 1, len(ids) - 2)


def busy(shard, seed, steps, after_each=lambda step: None):
    rng = random.Random(seed)
    for step in range(steps):
        at, units = step * 700, range(max(0, 20 * step - 200), 20 * step + 40)
        events = [
            {"unit": rng.choice(units), "metric": rng.choice(["purchase", "revenue", "Revenue"])}
            | {"value": rng.choice([0, 0.1, 300, -80]), "ts": T0 + at + rng.randint(-12_000, 3_000)}
            | rng.choice([{}, {"id": rng.randrange(3)}])
            for _ in range(150)
        ]
        shard.record_all(events, at + rng.randint(0, 900), exact=rng.random() < 0.5)
        for name in shard.configs:
            shard.expose(rng.sample(units, 25), at + rng.randint(0, 900), experiment=name)
        if rng.random() < 0.7:
            shard.advance(at)
        after_each(step)
    shard.advance()


def two_designs():
    return design(metrics=[{"name": "purchase", "window": "2s"}, REVENUE]), design("other", window="3s")


@pytest.mark.parametrize("seed", range(3))
def test_sightings_add_up_to_the_closed_tallies_whatever_the_batches_and_restarts(seed, monkeypatch):
    plain, restarted = LoneShard(*two_designs()), LoneShard(*two_designs())
    busy(plain, seed, 30)
    for metric in (PURCHASE, SPENT):
        assert plain.so_far(metric) == pytest.approx(plain.closed_total(metric), rel=1e-12)
    assert len(plain.counters()) == 4
    assert plain.durable.shard.totals.size == 0
    monkeypatch.setattr(joins, "PAIRS_AT_ONCE", 1)
    busy(restarted, seed, 30, lambda _: restarted.restart())
    assert restarted.records == plain.records


@pytest.mark.parametrize("watermark_first", [False, True])
@pytest.mark.parametrize(
    ("ts", "arrival", "counter"),
    [
        (5, 5, "counted"),
        (-MINUTE, 5, "early"),
        (WINDOW, WINDOW, "just_after"),
        (WINDOW + MINUTE, 5, None),
        (5, CLOSE, "late"),
        (WINDOW - 1, 9 * MINUTE, "late"),
        (CLOSE, CLOSE, "just_after"),
        (2 * WINDOW, 9 * MINUTE, "just_after"),
        (WINDOW + MINUTE - 1, WINDOW + MINUTE, "just_after"),
        (WINDOW + MINUTE, WINDOW + MINUTE, None),
        (-MINUTE, CLOSE, None),
    ],
)
def test_each_counter_has_its_outcomes(ts, arrival, counter, watermark_first):
    shard = LoneShard()
    shard.expose(["u"])
    if watermark_first:
        shard.advance(arrival)
    shard.record("u", "purchase", arrival, ts=T0 + ts)
    shard.advance()
    assert shard.counters() == ({counter: 1} if counter else {})


def test_a_unit_enters_is_sighted_and_closes_in_that_order_over_bounded_parts(monkeypatch):
    monkeypatch.setattr(tallying, "MAX_RECORD_BYTES", 700)
    monkeypatch.setattr(sightings, "MAX_ROWS_TOGETHER", 5)
    shard = LoneShard()
    for first in range(0, 200, 20):
        shard.start_epoch()
        shard.expose(range(first, first + 20))
    shard.record_all([{"unit": unit, "metric": "purchase"} for unit in range(200)])
    records, order = shard.advance(), []
    for record in records:
        closes = [bool(cells_of(tally)[:, CLOSED].any()) for tally in record.tallies]
        order += [0] * closes.count(False) + [1] * len(record.sightings) + [2] * closes.count(True)
    assert (order, Counter(order)[1], shard.so_far(PURCHASE)) == (sorted(order), 4, 200)
    assert max(len(pack(record)) for record in records) < 800


def test_the_first_rules_report_nothing_new():
    shard = LoneShard(under_first_rules(design()))
    busy(shard, 0, 20)
    assert shard.closed_total(PURCHASE)
    assert not shard.sightings()
    assert {tally.drawn_ms for record in shard.records for tally in record.tallies} == {0}


def test_an_upgrade_reports_the_units_that_are_open_and_not_those_that_closed():
    shard = LoneShard(under_first_rules(design()))
    shard.expose(["closed"])
    shard.expose(["open"], at=WINDOW)
    shard.record_all([{"unit": unit, "metric": "revenue", "value": 3} for unit in ("closed", "open")], WINDOW)
    shard.advance(CLOSE)
    shard.record("open", "revenue", CLOSE, value=4)
    shard.start_epoch(design())
    shard.record("closed", "revenue", CLOSE, ts=T0)
    shard.advance(CLOSE)
    shard.advance()
    assert (shard.so_far(SPENT), shard.counters()) == (7, {"counted": 2})
    assert [tally.drawn_ms for tally in shard.tallies(CLOSED)] == [0, T0 + WINDOW]


def as_first_stored(shard):
    """Without the columns, tables and fields that the first rules had no need of."""
    newer = {
        "spans",
        "span_of",
        "sights",
        "just_upgraded",
        "has_counted",
        "ts_s",
        "span",
        "skew",
        "exact_arrival",
    }
    stored = {}
    for name, table in shard.tables().items():
        columns = {column: table.rows[column] for column in table.rows.dtype.names if column not in newer}
        columns |= {column: columns[column][:, 0] for column in columns.keys() & {"window", "closed"}}
        stored[name] = np.zeros(table.size, [(key, c.dtype, c.shape[1:]) for key, c in columns.items()])
        for key, column in columns.items():
            stored[name][key] = column
    del stored["totals"]
    return Shard(msgspec.structs.replace(shard.header, sighted_units=0, sighted_outcomes=0), stored)


@pytest.mark.parametrize("upgrade_step", [20, 23])
def test_an_older_snapshot_goes_on_as_the_log_does(upgrade_step):
    def run(from_snapshot):
        shard = LoneShard(under_first_rules(design()))
        record_all = shard.record_all
        # No block of that time said that its arrivals were exact.
        shard.record_all = lambda events, at, exact: record_all(events, at, exact and at > 16_000)

        def after_each(step):
            if step == 20 and from_snapshot:
                shard.durable.shard = as_first_stored(shard.durable.shard)
            if step == upgrade_step:
                shard.start_epoch(design())

        busy(shard, 1, 30, after_each)
        return shard

    assert run(True).records == run(False).records
    assert run(True).so_far(PURCHASE)


def test_the_end_of_one_experiment_leaves_anothers_sightings_whole():
    shard = LoneShard(*two_designs())
    busy(shard, 0, 20, lambda step: step == 9 and shard.start_epoch(two_designs()[1], state="stopped"))
    assert shard.so_far(SPENT) == pytest.approx(shard.closed_total(SPENT), rel=1e-12)
    assert sum(cells_of(t)[:, ENTERED].sum() for t in shard.tallies(ENTERED) if t.experiment == "other")


def test_outcomes_that_find_no_unit_are_told_until_their_metric_has_counted_one():
    shard = LoneShard(design(), design("paused"))
    shard.start_epoch(design("paused"), state="paused")
    for at in (0, MINUTE):
        shard.record_all([{"unit": "stranger", "metric": m} for m in ("purchase", "revenue", "revenue")], at)
        shard.advance(at + MINUTE)
        shard.expose([at], at + MINUTE)
        shard.record(at, "purchase", at + MINUTE)
    assert [each.unmatched for each in shard.sightings()] == [{PURCHASE: 1, SPENT: 2}, {SPENT: 2}]
    assert not shard.sightings("paused")


def told_names(shard):
    shard.advance(0)
    return sum((Counter(each.similar_names) for each in shard.sightings()), Counter())


def test_names_that_are_nearly_right_are_told():
    metrics = [{"name": name} for name in ("purchase", "add_to_cart", "reply", "step1", "like")]
    near = [
        "Purchase",
        "purchases",
        "purchse",
        "pruchase",
        "purchased",
        "addToCart",
        "Add to cart",
        "replies",
    ]
    far = ["purchase", "step2", "live", "page_view", "remove_from_cart", "Reply", "_"]
    shard = LoneShard(design(metrics=metrics), design("other", metrics=[{"name": "Reply"}]))
    shard.record_all([{"unit": "u", "metric": name} for name in [*far, *near] * 2])
    assert told_names(shard) == dict.fromkeys(near, 2)


def test_a_flood_of_names_is_bounded_and_hides_no_common_one():
    shard = LoneShard()
    for block in range(3):
        flood = [f"purchase{chr(0x4E00 + 2_000 * block + n)}" for n in range(2_000)]
        shard.record_all([{"unit": "u", "metric": name} for name in [*flood, "Purchase", "Purchase"]])
        names = told_names(shard)
    assert (len(names), names["Purchase"]) == (similar_names.MAX_NAMES_AN_EXPERIMENT, 6)
