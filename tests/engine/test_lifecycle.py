"""Rolling back, restarting and deleting, and a worker's older file."""

import pytest

from stream_app.audit.folder import FolderLogs
from stream_app.audit.replay import replay
from stream_app.engine.learn import commands
from stream_app.engine.learn.learning import Learn
from stream_app.engine.log.records import Apply, Change, Delete, Restart, Tallies, read_tally_record
from stream_app.engine.policy_table import PolicyTable
from stream_app.errors import ArmstreamError
from stream_app.model.events import BadEventError
from stream_app.runtime.embedded.pipeline import Pipeline
from tools.support.rig import GRACE, T0, WINDOW, Rig, design, total


def purchases(units):
    return [{"unit": unit, "metric": "purchase"} for unit in units]


def answers(rig, units, at=0):
    return {(each["arm"], each["reason"]) for each in rig.expose_all(units, at)}


def assert_replays(rig):
    report = replay(FolderLogs(rig.store))
    assert report.ok, report.difference


def test_ship_and_stop_follow_each_other():
    rig = Rig(design(arms=["control", "green", "blue"]))
    rig.expose_all(range(20))
    for state, arm in [("shipped", "green"), ("stopped", None), ("shipped", "blue"), ("shipped", "green")]:
        rig.change(state, arm)
        assert answers(rig, range(40)) == {(arm or "control", state)}
        assert (rig.status().state, rig.status().shipped, rig.advance().units) == (state, arm, 20)
    with pytest.raises(ArmstreamError, match="can be stopped, shipped or restarted"):
        rig.change("running")
    assert_replays(rig)


def test_the_end_of_shipping_does_not_undo_a_rollback_that_came_first():
    rig = Rig()
    rig.change("shipping", "green")
    rig.change("shipped", "control")
    with pytest.raises(ArmstreamError, match="no longer due"):
        rig.pipeline.execute(Change(T0, "shop", "shipped", "green", by=commands.SCHEDULE))
    assert answers(rig, range(5)) == {("control", "shipped")}


def test_shipping_lets_open_units_keep_their_arms_and_count_first():
    rig, start = Rig(), WINDOW + GRACE
    rig.expose_all(range(100))
    rig.advance(start)
    opened = rig.expose_all(range(100, 200), start)
    rig.change("shipping", "green", at=start)
    assert answers(rig, [*range(100), "new"], start) == {("green", "shipped")}
    assert [each["arm"] for each in rig.expose_all(range(100, 200), start)] == [
        each["arm"] for each in opened
    ]
    rig.record_all(purchases(range(100, 200)), start + 1)
    assert rig.advance(start + WINDOW).state == "shipping"
    status = rig.advance(2 * start)
    assert (status.state, status.shipped, status.closed, total(status, "purchase")) == (
        "shipped",
        "green",
        200,
        100,
    )
    assert answers(rig, range(200), 2 * start) == {("green", "shipped")}
    assert_replays(rig)


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_restart_counts_afresh_draws_afresh_and_keeps_the_earlier_results(has_ended):
    rig = Rig(design(), design("other"))
    first = rig.expose_all(range(400))
    rig.record_all(purchases(range(100)), 1)
    rig.advance(WINDOW + GRACE)
    at = 2 * WINDOW
    for name in ("shop", "other"):
        rig.expose_all(range(400, 450), at, experiment=name)
    if has_ended:
        rig.change("shipped", "green")
    rig.pipeline.execute(Restart(T0 + at, "shop"))
    assert (rig.status().state, rig.status().units) == ("running", 0)
    rig.pipeline = Pipeline(rig.store)
    second = rig.expose_all(range(400), at + 1)
    assert {each["reason"] for each in second} == {"new"}
    assert 160 < sum(one["arm"] == other["arm"] for one, other in zip(first, second, strict=True)) < 240
    assert second[0]["epoch"] > first[0]["epoch"]
    rig.record_all(purchases([0, 1, 2, 400]), at + 2)
    status = rig.advance()
    assert (status.units, status.closed, total(status, "purchase")) == (400, 400, 3)
    assert (rig.status("other").closed, total(rig.status("other"), "purchase")) == (50, 1)
    (earlier,) = rig.pipeline.table.experiments["shop"].earlier_runs
    assert (earlier.status().closed, total(earlier.status(), "purchase"), earlier.ended_ms) == (
        400,
        100,
        T0 + at,
    )
    assert_replays(rig)


def test_a_deleted_experiment_is_unknown_and_its_name_is_free():
    rig = Rig()
    rig.expose_all(range(30))
    with pytest.raises(ArmstreamError, match="first stop it"):
        rig.pipeline.execute(Delete(T0, "shop"))
    rig.change("stopped")
    rig.pipeline.execute(Delete(T0, "shop"))
    rig.pipeline = Pipeline(rig.store)
    assert not rig.pipeline.table.experiments
    with pytest.raises(BadEventError, match="no experiment 'shop'"):
        rig.expose(1)
    rig.apply(design(arms=["x", "y", "z"], window="1s"))
    assert {each["arm"] for each in rig.expose_all(range(60))} == {"x", "y", "z"}
    assert (rig.advance().closed, rig.pipeline.table.experiments["shop"].earlier_runs) == (60, [])
    assert_replays(rig)


def test_ended_experiments_do_not_count_towards_the_limit(monkeypatch):
    monkeypatch.setattr(commands, "MAX_EXPERIMENTS", 2)
    rig = Rig(design(), design("second"))
    with pytest.raises(ArmstreamError, match="at most 2 experiments that have not ended"):
        rig.apply(design("third"))
    rig.change("stopped")
    rig.apply(design(), design("second"), design("third"))
    with pytest.raises(ArmstreamError, match="at most 2"):
        rig.pipeline.execute(Restart(T0, "shop"))


def test_a_workers_older_file_undoes_nothing_and_a_newer_one_applies():
    rig = Rig(design("first"))

    def start_with(*configs):
        rig.pipeline.execute(Apply(T0, list(configs), by=commands.AT_START))
        return rig.pipeline.table.experiments

    start_with(design(traffic=0.1))
    rig.apply(design(traffic=0.5, arms=["control", "green", "blue"]))
    assert start_with(design(traffic=0.1), design("added"))["shop"].config.traffic == 0.5
    assert start_with(design(traffic=0.7, arms=["control", "green", "blue"]))["shop"].config.traffic == 0.7
    rig.name = "added"
    rig.change("stopped")
    rig.pipeline.execute(Delete(T0, "added"))
    assert "added" not in start_with(design("added"))
    assert_replays(rig)


@pytest.mark.parametrize(("first", "newer"), [(0.0, 1.0), (1.0, 0.0)])
def test_a_file_with_no_traffic_is_not_taken_for_one_with_all_of_it(first, newer):
    rig = Rig(design(traffic=first))
    rig.apply(design(traffic=0.5))
    rig.pipeline.execute(Apply(T0, [design(traffic=newer)], by=commands.AT_START))
    assert rig.status().traffic == newer


def test_an_older_file_does_not_undo_what_changed_after_the_end():
    rig, older = Rig(), design(traffic=0.5, description="older")
    rig.change("stopped")
    rig.apply(older)
    rig.apply(design(description="newer"))
    rig.pipeline.execute(Apply(T0, [older], by=commands.AT_START))
    assert rig.status().description == "newer"


def test_an_arm_that_is_being_shipped_is_not_disabled_by_its_guardrail():
    rig = Rig(design(metrics=[{"name": "purchase", "guardrail": 0.1}], policy="uniform"))
    drawn = rig.expose_all(range(2_000))
    rig.record_all(purchases([each["unit"] for each in drawn if each["arm"] == "control"]), 1)
    rig.change("shipping", "green", at=2)
    assert [rig.advance(at).state for at in (WINDOW + GRACE, 2 * WINDOW)] == ["shipping", "shipped"]
    assert all(receipt.accepted for receipt in rig.pipeline.table.receipts())


def test_the_end_of_shipping_does_not_undo_a_ship_that_came_just_before_it():
    rig = Rig(design(arms=["control", "green", "blue"]))
    rig.change("shipping", "green")
    rig.change("shipped", "blue")
    with pytest.raises(ArmstreamError, match="no longer due"):
        rig.pipeline.execute(Change(T0, "shop", "shipped", "green", by=commands.SCHEDULE))


def test_one_that_ended_after_its_end_can_be_given_another_and_restarted():
    rig, day = Rig(design(ends="2026-01-01T01:00:00Z")), 86_400_000
    rig.change("shipped", "green", at=day)
    with pytest.raises(ArmstreamError, match="apply a later end"):
        rig.pipeline.execute(Restart(T0 + day, "shop"))
    rig.pipeline.execute(Apply(T0 + 9 * day, [design()]))
    assert rig.status().verdict.headline == "green was shipped on 2026-01-02"
    rig.pipeline.execute(Restart(T0 + 9 * day, "shop"))
    assert rig.advance(10 * day).state == "running"
    assert_replays(rig)


def test_a_run_that_is_set_aside_names_the_winner_of_its_last_tallies():
    rig = Rig(design(arms=["control", "green", "blue"], policy="uniform"))
    drawn = rig.expose_all(range(900))
    rig.record_all(purchases([each["unit"] for each in drawn if each["arm"] == "green"]), 1)
    rig.record_all(purchases(range(0, 900, 5)), 1)
    rig.advance()
    table = PolicyTable({})
    learn, logged = Learn(table), (read_tally_record(data, at) for at, data in rig.store.read("tally"))
    without_ticks = [record for record in logged if isinstance(record, Apply | Tallies)]
    for position, record in enumerate([*without_ticks, Restart(T0 + 2 * WINDOW, "shop")]):
        for key, data in learn.apply(position, record).rows.items():
            table.offer(key, data)
    status = table.experiments["shop"].earlier_runs[0].status()
    assert (status.verdict.arm, status.winner, status.winner_epoch) == ("green", "green", 0)


def test_a_file_that_only_splits_an_excluded_value_is_a_change():
    rig = Rig(design(exclude={"plan": "staff, trial"}))
    split = Apply(T0, [design(exclude={"plan": ["staff", "trial"]})], by=commands.AT_START)
    assert not commands.is_idle(split, rig.pipeline.table)
