"""Which outcomes count, and for how much."""

import itertools
import statistics

import pytest

from tools.support.rig import GRACE, T0, WINDOW, Rig, design, total

SKEW = design().skew_ms


@pytest.mark.parametrize(
    ("delay", "counted"), [(-SKEW, 0), (1 - SKEW, 1), (0, 1), (WINDOW - 1, 1), (WINDOW, 0)]
)
def test_the_window_holds_the_skew_before_its_start_and_not_its_end(delay, counted):
    rig = Rig()
    rig.expose("u", ts=T0)
    rig.record("u", "purchase", ts=T0 + delay)
    status = rig.advance()
    assert (total(status, "purchase"), status.late_outcomes, rig.unmatched) == (counted, 0, 0)
    assert status.outcomes_outside_window == 1 - counted


@pytest.mark.parametrize("watermark_first", [False, True])
@pytest.mark.parametrize(("arrival", "counted"), [(WINDOW + GRACE - 1, 1), (WINDOW + GRACE, 0)])
def test_an_outcome_is_on_time_until_grace_ends(arrival, counted, watermark_first):
    rig = Rig()
    rig.expose("u")
    if watermark_first:
        rig.advance(arrival)
    rig.record("u", "purchase", at=arrival, ts=T0)
    status = rig.advance()
    assert (total(status, "purchase"), status.late_outcomes, rig.unmatched) == (counted, 1 - counted, 0)


@pytest.mark.parametrize("watermark_first", [False, True])
@pytest.mark.parametrize(("lead", "counted"), [(GRACE, 1), (GRACE + 1, 0)])
def test_an_early_outcome_waits_for_grace(lead, counted, watermark_first):
    rig = Rig()
    rig.record("u", "purchase", ts=T0)
    if watermark_first:
        rig.advance(lead)
    rig.expose("u", at=lead, ts=T0)
    assert (total(rig.advance(), "purchase"), rig.unmatched) == (counted, 1 - counted)


def test_no_unit_counts_before_it_closes_and_a_silent_one_closes_at_zero():
    rig = Rig()
    rig.expose_all(["buyer", "silent"])
    rig.record("buyer", "purchase")
    before, after = rig.advance(WINDOW + GRACE - 1), rig.advance(WINDOW + GRACE)
    assert (before.units, before.closed, total(before, "purchase")) == (2, 0, 0)
    assert (after.units, after.closed, total(after, "purchase")) == (2, 2, 1)


@pytest.mark.parametrize("skew", [-365 * 86_400_000, 365 * 86_400_000])
def test_a_clients_clock_moves_nobodys_close(skew):
    rig = Rig(shards=1)
    rig.expose("right")
    rig.expose("wrong", ts=T0 + skew)
    rig.record("wrong", "purchase", at=5, ts=T0 + skew + 5)
    assert rig.advance(WINDOW + GRACE - 1).closed == 0
    status = rig.advance(WINDOW + GRACE)
    assert (status.closed, total(status, "purchase")) == (2, 1)


def test_a_return_visit_does_not_extend_the_window():
    rig = Rig()
    rig.expose("u")
    rig.expose("u", at=WINDOW - 1)
    rig.record("u", "purchase", at=WINDOW)
    status = rig.advance(WINDOW + GRACE)
    assert (status.units, status.closed, total(status, "purchase")) == (1, 1, 0)


def test_a_server_clock_that_steps_back_shortens_no_window():
    rig = Rig()
    rig.advance(5 * WINDOW)
    rig.expose("u", at=0)
    assert rig.advance(6 * WINDOW + GRACE - 1).closed == 0


def test_a_new_grace_applies_to_new_units_only():
    rig = Rig()
    rig.expose("old")
    rig.apply(design(grace="0s"))
    rig.expose("new")
    assert [rig.advance(at).closed for at in (WINDOW - 1, WINDOW, WINDOW + GRACE)] == [0, 1, 2]


@pytest.mark.parametrize(
    ("ids", "counted"),
    [(["a", "a"], 1), (["a", "b"], 2), ([7, "7"], 1), ([0, 0], 1), ([None, None], 2), (["", ""], 2)],
)
def test_an_id_counts_once(ids, counted):
    rig = Rig()
    rig.expose("u")
    for at, id_ in enumerate(ids):
        rig.record("u", "revenue", at=at, id=id_)
    assert total(rig.advance(), "revenue") == counted


def test_an_id_belongs_to_one_unit_and_metric():
    rig = Rig()
    rig.expose_all(["u", "v"])
    for unit, metric in itertools.product("uv", ["purchase", "revenue"]):
        rig.record(unit, metric, id="order")
    status = rig.advance()
    assert (total(status, "purchase"), total(status, "revenue")) == (2, 2)


@pytest.mark.parametrize("copies", list(itertools.permutations([(1, 30), (2, 10), (3, 20)])))
def test_the_first_copy_of_an_id_to_arrive_counts_whichever_is_read_first(copies):
    rig = Rig()
    rig.expose("u")
    for at, value in copies:
        rig.record("u", "revenue", at=at, id="order", value=value)
    assert total(rig.advance(), "revenue") == 30


@pytest.mark.parametrize(
    ("values", "converted", "revenue", "capped"),
    [
        ([0], 0, 0, 0),
        ([-5], 0, -5, 0),
        ([19.9, -19.9], 1, 0, 0),
        ([0.1, 0.2], 1, 0.3, 0),
        ([500], 1, 500, 0),
        ([500.01], 1, 500, 1),
        ([300, 300], 1, 500, 1),
        ([700, -300], 1, 400, 0),
        ([-50], 0, -50, 0),
        ([-50.01], 0, -50, 1),
        ([1e15, 1e15], 1, 500, 1),
        ([499.8, 0.1, 0.1], 1, 500, 0),
    ],
)
def test_values_add_up_and_only_the_total_is_capped(values, converted, revenue, capped):
    rig = Rig()
    rig.expose("u")
    rig.record_all([{"unit": "u", "metric": m, "value": v} for m in ("purchase", "revenue") for v in values])
    status = rig.advance()
    assert (total(status, "purchase"), total(status, "revenue")) == (converted, revenue)
    assert status.capped_units == {"purchase": 0, "revenue": capped}


@pytest.mark.parametrize(
    "bounds", [[0, 2e9], [-2e9, 2e9], [-2e9, 0], [0, 1e-15], [-3, 2147.483647], [0, 2147.483648], [0, 0.3]]
)
def test_extreme_ranges_keep_their_means_and_variances(bounds):
    rig = Rig(design(metrics=[{"name": "m", "kind": "sum", "range": bounds}]))
    decisions = rig.expose_all(range(3_000))
    values = [[*bounds, sum(bounds) / 2][unit % 3] for unit in range(3_000)]
    rig.record_all([{"unit": unit, "metric": "m", "value": value} for unit, value in enumerate(values)])
    status, span = rig.advance(), bounds[1] - bounds[0]
    for arm in status.arms:
        own = [value for value, decision in zip(values, decisions, strict=True) if decision["arm"] == arm.arm]
        assert arm.means["m"] == pytest.approx(statistics.fmean(own), rel=0, abs=1e-12 * span)
        assert arm.variances["m"] == pytest.approx(statistics.variance(own), rel=1e-6, abs=0)
    assert -span / 5 < status.effects[0].lower < 0 < status.effects[0].upper < span / 5
    assert status.capped_units == {"m": 0}


def test_a_unit_with_100_000_outcomes():
    rig = Rig()
    rig.expose("robot")
    rig.record_all(
        [{"unit": "robot", "metric": "revenue", "value": 0.01, "id": n % 40_000} for n in range(100_000)]
    )
    assert total(rig.advance(), "revenue") == 400


def test_an_outcome_counts_in_each_experiment_that_has_its_unit_its_metric_and_an_open_window():
    many = [design(f"e{n}", window=f"{n + 1}s") for n in range(200)]
    rig = Rig(*many, design("other metric", metrics=[{"name": "click"}]), design("other unit"))
    for name in [*(config.name for config in many), "other metric"]:
        rig.expose("u", experiment=name)
    rig.expose("v", experiment="other unit")
    rig.advance(99_500)
    rig.record("u", "purchase", at=99_500, id="order")
    rig.advance()
    rows = rig.pipeline.table.experiments
    assert [name for name, row in rows.items() if any(row.sums[0])] == [f"e{n}" for n in range(99, 200)]
    assert [name for name, row in rows.items() if row.late] == [f"e{n}" for n in range(98)]
    assert rig.unmatched == 0


def test_outcomes_that_nothing_wants_are_counted_as_unmatched():
    rig = Rig()
    rig.expose("u")
    rig.record("stranger", "purchase")
    rig.record("u", "no such metric")
    assert (rig.advance().late_outcomes, rig.unmatched) == (0, 2)


def test_100_arms_by_20_metrics():
    arms, metrics = [f"a{n}" for n in range(100)], [f"m{n}" for n in range(20)]
    tables = [{"name": name, "kind": "sum", "range": [0, 2_000]} for name in metrics]
    rig = Rig(design(arms=arms, metrics=tables))
    drawn = [arms.index(decision["arm"]) for decision in rig.expose_all(range(1_500))]
    rig.record_all(
        [
            {"unit": u, "metric": f"m{m}", "value": 20 * arm + m}
            for u, arm in enumerate(drawn)
            for m in range(20)
        ]
    )
    status = rig.advance()
    assert [arm.totals for arm in status.arms] == [
        {f"m{m}": (20 * arm + m) * drawn.count(arm) for m in range(20)} for arm in range(100)
    ]
    assert len({(effect.metric, effect.arm, effect.versus) for effect in status.effects}) == 20 * 4_950


def test_a_backlog_of_300_000_windows_closes_in_one_step():
    rig = Rig(shards=1)
    rig.pipeline.assign([b'{"experiment":"shop","unit":%d}' % unit for unit in range(300_000)], T0)
    rig.pipeline.record([b'{"metric":"purchase","unit":%d}' % unit for unit in range(0, 300_000, 7)], T0)
    status = rig.advance()
    assert (status.units, status.closed, total(status, "purchase")) == (300_000, 300_000, 42_858)


@pytest.mark.parametrize("cap", [500, 1e6, 2e9])
def test_cents_add_up_exactly_however_wide_the_range(cap):
    rig = Rig(design(metrics=[{"name": "m", "kind": "sum", "range": [-cap, cap]}]))
    rig.expose_all(range(100))
    rig.record_all(
        [{"unit": unit, "metric": "m", "value": -0.01 if unit % 2 else 19.99} for unit in range(100)]
    )
    status = rig.advance()
    assert total(status, "m") == pytest.approx(999, rel=1e-15, abs=0)
    for arm in status.arms:
        share = (arm.means["m"] + 0.01) / 20
        assert arm.variances["m"] == pytest.approx(
            400 * share * (1 - share) * arm.closed / (arm.closed - 1), abs=0.5
        )


def test_a_new_skew_applies_to_new_units_only():
    rig = Rig(design(skew="0s"))
    rig.expose("old")
    rig.apply(design(skew="501ms"))
    rig.expose("new")
    for unit in ("old", "new"):
        rig.record_all(
            [{"unit": unit, "metric": "revenue", "value": 2**n, "ts": T0 - 499 - n} for n in range(3)]
        )
    status = rig.advance()
    assert (total(status, "revenue"), status.outcomes_outside_window) == (1 + 2, 3 + 1)


@pytest.mark.parametrize(
    ("clock", "delay"),
    [(lambda ms: ms - 2_000, 500), (lambda ms: ms // 1_000 * 1_000, 200)],
    ids=["slow", "floored"],
)
def test_an_ordinary_clock_loses_no_outcome(clock, delay):
    rig = Rig()
    for unit, at in enumerate(range(0, 2_000, 100)):
        rig.expose(unit, at)
        rig.record(unit, "purchase", at + delay, ts=clock(T0 + at + delay))
    assert total(rig.advance(), "purchase") == 20


def test_skew_does_not_excuse_an_outcome_that_arrived_before_its_exposure():
    rig = Rig()
    rig.record("u", "purchase")
    rig.expose("u", at=1)
    status = rig.advance()
    assert (total(status, "purchase"), status.outcomes_outside_window) == (0, 1)
