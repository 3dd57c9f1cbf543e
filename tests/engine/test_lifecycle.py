"""Rolling back, restarting and deleting, and a worker's older file."""

import pytest

from stream_app.audit.folder import FolderLogs
from stream_app.audit.replay import replay
from stream_app.engine.learn import commands
from stream_app.engine.log.records import Apply, Change, Delete, Restart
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
