"""`explain`, `export` and `replay` of experiments whose audiences, arms, metrics and runs change."""

import json
from collections import Counter, defaultdict

import msgspec
import pytest

from stream_app.audit.archive import Archive
from stream_app.audit.archive_replay import replay_archive
from stream_app.audit.explain import explain
from stream_app.audit.export import export
from stream_app.audit.folder import FolderLogs
from stream_app.audit.prose import story_lines
from stream_app.audit.selection import Selection
from stream_app.engine.log.records import Delete, Restart
from stream_app.errors import ArmstreamError
from tests.audit.archived import rows_of
from tests.audit.test_faulty_runs import logs_of
from tools.simulator.attributes import segments_of
from tools.simulator.oracle import expect
from tools.simulator.simulation import Simulation
from tools.simulator.spellings import folded
from tools.support.points import TICKETS, left_out_by, point, ticket
from tools.support.queries import segment_totals, status_totals, table_totals
from tools.support.rig import REVENUE, T0, Rig, design

UNITS = [f"u{number}" for number in range(200)]
EXPLAINED_A_REASON = 3


def told(rig, unit, run=None):
    story = explain(FolderLogs(rig.store), "shop", unit, run=run)
    return story, "\n".join(story_lines(story))


def exported(rig, archive):
    report = export(FolderLogs(rig.store), archive)
    assert (report.difference, replay_archive(archive)) == (None, report)
    wanted = status_totals(report.experiments)
    assert table_totals(archive, wanted).items() >= wanted.items()
    return report


def test_an_exclusion_names_its_setting():
    layer = {"name": "page", "range": [0.25, 0.75]}
    rig = Rig(design(traffic=0.5, layer=layer, exclude={"bot": True}))
    by_setting = {left_out_by("shop", unit, 0.5, "page", layer["range"]): unit for unit in UNITS}
    rig.expose(by_setting[None], attributes={"bot": True})
    rig.expose_all(by_setting.values())

    story, text = told(rig, by_setting[None])
    assert [d.reason for d in story.decisions] == ["excluded", "new"]
    assert "an attribute that is excluded ('bot')" in text
    for setting, salt, share in [("traffic", "shop", (0, 0.5)), ("layer", "page", layer["range"])]:
        story, text = told(rig, unit := by_setting[setting])
        (cause,), own = story.causes, point(f"{setting}/{salt}", unit)
        assert (cause.kind, cause.point, story.draw) == (setting, own, None)
        assert cause.taking_part == tuple(end * TICKETS for end in share)
        assert f"is {own:,}, and those" in text


def test_an_override_a_disabled_arm_and_a_payload(tmp_path):
    rig = Rig(design(overrides={"tester": "green"}, payloads={"green": {"size": 2}}))
    green = next(d["unit"] for d in rig.expose_all(UNITS[:20]) if d["arm"] == "green")
    given = [rig.expose("tester")]
    rig.record_all([{"unit": unit, "metric": "purchase"} for unit in ("tester", green)])
    rig.switch("green")
    given.append(rig.expose_all(["tester", green])[0])
    rig.advance()

    story, text = told(rig, "tester")
    assert msgspec.to_builtins(story.decisions) == given
    assert [(d.reason, d.payload) for d in story.decisions] == [("override", {"size": 2}), ("disabled", None)]
    assert ([o.fate for o in story.outcomes], story.draw) == (["unmatched"], None)
    assert "that of its override ('green')" in text
    story, _ = told(rig, green)
    assert ([d.reason for d in story.decisions], story.causes) == (["new", "disabled"], [])
    assert (story.draw.arm, story.rewards[0].value) == ("green", 1)
    exported(rig, tmp_path)
    assert "tester" not in {row["unit"] for row in rows_of(tmp_path, "units")}


def test_appended_arms_and_metrics_count_only_later_units(tmp_path):
    rig = Rig(design(metrics=[{"name": "purchase"}]))
    rig.expose("early")
    rig.apply(design(arms=["control", "green", "blue"], metrics=[{"name": "purchase"}, REVENUE]))
    blue, silent, *_ = (d["unit"] for d in rig.expose_all(UNITS[:30], 10) if d["arm"] == "blue")
    rig.record_all([{"unit": unit, "metric": "revenue", "value": 7} for unit in ("early", blue)], 20)
    rig.advance()

    story, text = told(rig, "early")
    assert (story.later_metrics, [o.fate for o in story.outcomes]) == (["revenue"], ["metric_added_later"])
    assert ([r.metric for r in story.rewards], len(story.draw.shares)) == (["purchase"], 2)
    assert "not counting it: 'revenue'" in text
    story, _ = told(rig, blue)
    assert (story.draw.arm, story.rewards[1].value) == ("blue", 7)
    exported(rig, tmp_path)
    revenue = {
        row["unit"]: row["value"] for row in rows_of(tmp_path, "rewards") if row["metric"] == "revenue"
    }
    assert (revenue.keys(), revenue[blue], revenue[silent]) == (set(UNITS[:30]), 7, 0)
    assert [row["fate"] for row in rows_of(tmp_path, "outcomes") if row["unit"] == "early"] == [
        "metric_added_later"
    ]


def test_shipping_tells_open_windows_from_closed_ones():
    rig = Rig()
    rig.expose("closed")
    rig.advance(20_000)
    rig.expose("open", 20_000)
    rig.change("shipping", "green", at=20_001)
    rig.expose_all(["closed", "open"], 20_002)
    kinds = [cause.kind for unit in ("closed", "open") for cause in told(rig, unit)[0].causes]
    assert kinds == ["shipping", "open_while_shipping"]


def test_runs_are_numbered_as_in_the_status_and_kept_apart(tmp_path):
    rig = Rig()
    given = {1: rig.expose("ann")}
    rig.record("ann", "revenue", 10, value=5)
    rig.advance(20_000)
    rig.pipeline.execute(Restart(T0 + 20_000, "shop"))
    assert [each.run for each in rig.status().earlier_runs] == [1]
    given[2] = rig.expose("ann", 20_010)
    rig.record("ann", "revenue", 20_020, value=6)
    rig.change("stopped", at=20_030)
    rig.pipeline.execute(Delete(T0 + 20_040, "shop"))
    assert told(rig, "ann")[0].is_set_aside
    rig.apply(design(arms=["old", "new"]))
    given[4] = rig.expose("ann", 40_000)
    rig.record("ann", "revenue", 40_010, value=7)
    rig.advance()

    for run, state, revenue in [(1, "closed", [5]), (2, "dropped", []), (4, "closed", [7])]:
        story, text = told(rig, "ann", run)
        assert (msgspec.to_builtins(story.decisions), story.window.state) == ([given[run]], state)
        assert [reward.value for reward in story.rewards[1:]] == revenue
        assert (story.draw.ticket, story.is_set_aside) == (ticket("shop", "ann", run - 1), run < 4)
        assert f"This is run {run}" in text
    assert told(rig, "ann") == (story, text)
    with pytest.raises(ArmstreamError, match="'shop' has no run 3; it has 1, 2, 4"):
        told(rig, "ann", 3)
    exported(rig, tmp_path / "whole")
    export(FolderLogs(rig.store), tmp_path / "some", selection=Selection(("shop",)))
    for archive in (tmp_path / "whole", tmp_path / "some"):
        units = [(row["experiment"], row["run"], row["state"]) for row in rows_of(archive, "units")]
        assert units == [("shop/1", 1, "closed"), ("shop/2", 2, "dropped"), ("shop", 4, "closed")]
    assert explain(Archive.open(tmp_path / "whole"), "shop", "ann", run=2) == told(rig, "ann", 2)[0]


def account_for(seed, archive, explained_a_reason=EXPLAINED_A_REASON):
    """The oracle's decisions are those of the tables, and of the stories of some units of each reason."""
    cluster = Simulation(seed).run(steps=1_000)
    logs, expected = logs_of(cluster, compact=True), expect(cluster)
    report = export(logs, archive)
    assert (report.difference, report.counts.decisions.matched) == (None, len(expected.decisions))
    wanted = status_totals(report.experiments)
    assert table_totals(archive, wanted).items() >= wanted.items()
    wanted = segment_totals(report.experiments)
    assert table_totals(archive, wanted, by_segment=True).items() >= wanted.items()
    rows = {row["id"]: row for row in rows_of(archive, "decisions")}
    by_unit, chosen = defaultdict(list), defaultdict(dict)
    for id_, decision in expected.decisions.items():
        name, row = decision["experiment"], rows.pop(id_)
        run = row.pop("run")
        assert row["experiment"] in (name, f"{name}/{run}")
        assert row | {"experiment": name} == {key: decision[key] for key in row}
        unit = decision["unit"] if name in expected.unfolded else folded(decision["unit"])
        by_unit[name, run, unit].append(decision)
        chosen[decision["reason"]][name, run, unit] = None
    assert not rows
    seen = Counter()
    for name, run, unit in {own for each in chosen.values() for own in list(each)[-explained_a_reason:]}:
        story = explain(logs, name, unit, run=run)
        assert json.loads(msgspec.json.encode(story.decisions)) == by_unit[name, run, unit]
        assert all(decision.arm in "".join(story_lines(story)) for decision in story.decisions)
        if story.draw:
            drawn = expected.enrolments[story.draw.decision]
            parts = {f"{name}={value}" for name, value in (story.draw.segment or {}).items()}
            assert parts == segments_of(drawn.config)[drawn.declared.segment]
            assert story.draw.covariates == drawn.declared.covariates
        causes = {cause.decision: cause.kind for cause in story.causes}
        assert all(decision.id in causes for decision in story.decisions if decision.reason == "excluded")
        seen.update([*(decision.reason for decision in story.decisions), *causes.values()])
        seen["a later run"] += run > 1
    return +seen


def test_every_decision_of_an_operated_run_with_faults_is_accounted_for(tmp_path):
    seen = sum((account_for(seed, tmp_path / str(seed)) for seed in (0, 1, 2, 23)), Counter())
    assert seen.keys() >= {"new", "sticky", "paused", "stopped", "shipped", "a later run"}
    assert seen.keys() >= {"disabled", "override", "excluded"}
