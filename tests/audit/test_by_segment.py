"""`export`, `explain` and `replay` of experiments with segments, covariates and ratios."""

import csv
import re
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from stream_app.audit.archive import read_experiments
from stream_app.audit.archive_replay import replay_archive
from stream_app.audit.explain import explain
from stream_app.audit.export import export
from stream_app.audit.folder import FolderLogs
from stream_app.audit.prose import story_lines
from stream_app.audit.replay import replay
from stream_app.audit.selection import Selection
from stream_app.engine.learn.status import status_of
from stream_app.engine.log.records import Change, Epochs, Tallies
from stream_app.engine.log.rows import ExperimentRow, PackedArray, pack_row
from stream_app.model.published import LivePolicy
from stream_app.model.segments import label_of
from tests.audit.archived import files_with, rows_of
from tests.audit.forgery import Copy
from tools.support.app import EXTERNAL, PERSONAL, UNDECLARED, recount, run_app
from tools.support.points import ticket
from tools.support.queries import segment_totals, table_totals
from tools.support.rig import T0, Rig, design
from tools.support.shop import events

OPEN_BANDIT = Path(__file__).parents[3] / "shared/data/obd/random_men.csv"


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    """It has run, closed every window, and been shipped by segment."""
    rig, archive = Rig(), tmp_path_factory.mktemp("app")
    rig.expose("plain", attributes=UNDECLARED)
    visits = run_app(rig.pipeline, T0)
    first = next(visit for visit in visits if (visit.experiment, visit.platform) == (PERSONAL, "ios"))
    again = {"experiment": PERSONAL, "unit": first.unit, "attributes": {"platform": "android", "spent": 99}}
    rig.pipeline.assign(events(again), T0 + 2_000)
    rig.advance()
    rig.pipeline.execute(Change(T0 + 10**7, PERSONAL, "shipped", "green", {"platform=android": "control"}))
    rig.pipeline.assign(events(again), T0 + 10**7)
    logs = Copy.of(FolderLogs(rig.store))
    return SimpleNamespace(
        logs=logs, visits=visits, returning=first, archive=archive, report=export(logs, archive)
    )


@pytest.fixture
def logs(app):
    return Copy.of(app.logs)


def test_the_tables_the_status_and_the_books_agree_by_segment(app):
    books = recount(app.visits)
    assert replay_archive(app.archive) == app.report
    assert (
        segment_totals(app.report.experiments) == books == table_totals(app.archive, books, by_segment=True)
    )
    stored = read_experiments(app.archive)[1].experiments
    assert [status_of(stored[name]) for name in sorted(stored)] == app.report.experiments
    for status in app.report.experiments:
        for own, arm in ((each, arm) for each in status.segments for arm in each.arms):
            spend, orders = (
                books[status.experiment, label_of(own.segment), arm.arm, m][2] for m in ("spend", "order")
            )
            assert arm.means["basket"] == pytest.approx(spend / orders)


def test_a_units_row_has_what_its_first_exposure_declared_and_no_file_has_more(app):
    rows = {row["unit"]: (row["segment"], row["covariates"]) for row in rows_of(app.archive, "units")}
    wanted = {visit.unit: (visit.segment, list(visit.covariates.items()) or None) for visit in app.visits}
    assert rows == wanted | {"plain": (None, None)}
    assert files_with("android", app.archive)
    for text in ["blackberry", *UNDECLARED.keys() - {"plan"}, *map(str, UNDECLARED.values())]:
        assert not files_with(text, app.archive), text


def test_a_filtered_export_names_no_other_experiments_segments(app, tmp_path):
    assert export(app.logs, tmp_path / "plain", selection=Selection(("shop",))).ok
    assert not files_with("android", tmp_path / "plain") + files_with("spend", tmp_path / "plain")
    export(app.logs, tmp_path / "own", selection=Selection((EXTERNAL,)))
    whole = [row for row in rows_of(app.archive, "units") if row["experiment"] == EXTERNAL]
    assert rows_of(tmp_path / "own", "units") == whole


def test_a_story_has_the_segment_its_propensities_and_the_covariates(app):
    shares = {}
    for visit in app.visits[-24:]:
        story = explain(app.logs, visit.experiment, visit.unit)
        draw, text = story.draw, "\n".join(story_lines(story))
        assert (label_of(draw.segment), draw.covariates) == (visit.segment, visit.covariates)
        assert (draw.arm, draw.propensity) == (visit.decision["arm"], visit.decision["propensity"])
        assert f"Segment: '{visit.segment}'." in text
        assert ("Covariates: " in text, "in its segment:" in text) == (
            bool(visit.covariates),
            visit.experiment == PERSONAL,
        )
        if draw.is_personalised:
            (own,) = (each for each in draw.shares if each.arm == draw.arm)
            assert own.first_ticket <= ticket(PERSONAL, visit.unit, 0) <= own.last_ticket
            shares[visit.platform] = draw.shares[1].propensity
    assert shares["ios"] > 0.5 > shares["android"]
    assert explain(app.logs, "shop", "plain").draw.segment is None


def test_a_story_tells_when_an_exposures_own_segment_decided(app):
    story = explain(app.logs, PERSONAL, app.returning.unit)
    assert [(d.reason, d.arm) for d in story.decisions[1:]] == [
        ("sticky", story.draw.arm),
        ("shipped", "control"),
    ]
    assert [(cause.decision, cause.kind, cause.names) for cause in story.causes] == [
        (story.decisions[1].id, "other_segment", ["platform=android"]),
        (story.decisions[2].id, "shipped_to_segment", ["platform=android"]),
    ]
    assert (story.draw.segment, story.draw.covariates) == ({"platform": "ios"}, app.returning.covariates)
    assert "this is that of its exposure's ('platform=android')" in "\n".join(story_lines(story))


def forge(logs, log, kind, part_of, change, shards=(0,)):
    """Changes the part of the last record that has one."""
    for shard in shards:
        records = ((index, logs.record(log, index, shard)) for index in logs.indices(log, kind, shard)[::-1])
        index, record = next(each for each in records if part_of(each[1]))
        change(part_of(record))
        logs.entries[log, shard][index].data = pack_row(record)


def running_epoch(record):
    return next((e for e in record.epochs if e.segment_tickets and e.state == "running"), None)


def shipped_epoch(record):
    return next((epoch for epoch in record.epochs if epoch.segment_arms), None)


def detail_of(name):
    def find(record):
        own = (t.detail for t in record.tallies if t.experiment == name and "ratio0" in t.detail.extras)
        return next((detail for detail in own if len(detail.segments) == 3), None)

    return find


def personal_row(row):
    return row if row.config.name == PERSONAL else None


def personal_policy(policy):
    return policy if policy.segments else None


def moving_tickets(count):
    def change(holder):
        holder.segment_tickets[1][0] -= count
        holder.segment_tickets[1][1] += count

    return change


def raising_last(packed, dtype):
    numbers = np.frombuffer(packed, dtype).copy()
    numbers[-1] += 1
    return numbers.tobytes()


def raising(field, dtype):
    return lambda detail: setattr(detail, field, raising_last(getattr(detail, field), dtype))


def raising_extra(name):
    return lambda detail: detail.extras.update({name: raising_last(detail.extras[name], "<f8")})


def setting(field, value):
    return lambda part: setattr(part, field, value)


def shifting_propensity(by):
    return lambda policy: policy.segments[1].__setitem__(0, policy.segments[1][0] + by)


def doubling_cells(row):
    row.segment_cells = PackedArray.of(row.segment_cells.array() * 2)


@pytest.mark.parametrize(
    ("log", "kind", "part_of", "change", "named"),
    [
        ("shard", Epochs, running_epoch, moving_tickets(1_000), r"'app' .* has segment_tickets\[1\] \["),
        ("shard", Epochs, running_epoch, moving_tickets(1), "has segment_tickets .* unlike epoch"),
        (
            "shard",
            Epochs,
            shipped_epoch,
            setting("segment_arms", [1, 1, 1]),
            r"segment_arms\[1\] 1, .* gives 0",
        ),
        (
            "tally",
            Tallies,
            detail_of(PERSONAL),
            raising("packed_cells", "<i8"),
            r"sums\) for segment 2 in epoch",
        ),
        (
            "tally",
            Tallies,
            detail_of(PERSONAL),
            raising("packed_tickets", "<u4"),
            r"\(tickets\) for segment 2",
        ),
        (
            "tally",
            Tallies,
            detail_of(EXTERNAL),
            raising("packed_inverse", "<f8"),
            "over propensities.* 'mailing'",
        ),
        ("tally", Tallies, detail_of(PERSONAL), raising_extra("covariate1"), r"'covariate1'\) for segment 2"),
        (
            "tally",
            Tallies,
            detail_of(PERSONAL),
            lambda d: d.extras.pop("ratio0"),
            "the sums .* gives .*'ratio0'",
        ),
        (
            "tally",
            Tallies,
            detail_of(PERSONAL),
            setting("segments", b"\0\2\1"),
            r"segments \[0, 2, 1\], 2 arms",
        ),
        ("tally", Tallies, detail_of(PERSONAL), setting("packed_cells", b""), "has 0 bytes of entered"),
        ("policies", ExperimentRow, personal_row, doubling_cells, r"has segment_cells\[0, 0, 0\]"),
        ("policies", ExperimentRow, personal_row, setting("segment_cells", None), "has segment_cells None"),
        ("policies", ExperimentRow, personal_row, setting("segment_arms", []), r"has segment_arms \[\]"),
        (
            "policies",
            LivePolicy,
            personal_policy,
            shifting_propensity(1e-5),
            r"has segments\[1\]\[0\] 1\.0000",
        ),
        ("policies", LivePolicy, personal_policy, setting("segments", msgspec.UNSET), "has segments None"),
    ],
)
def test_a_change_is_named(logs, log, kind, part_of, change, named):
    forge(logs, log, kind, part_of, change)
    assert re.search(named, difference := replay(logs).difference), difference


def test_another_processors_rounding_is_no_difference(logs):
    forge(logs, "shard", Epochs, running_epoch, moving_tickets(1), shards=(0, 1))
    forge(logs, "policies", ExperimentRow, personal_row, moving_tickets(1))
    forge(logs, "policies", LivePolicy, personal_policy, shifting_propensity(1e-9))
    assert replay(logs).difference is None


@pytest.mark.skipif(not OPEN_BANDIT.exists(), reason="the public data sets are not in ../shared/data")
def test_open_bandits_uniform_log_gives_each_segment_a_plain_recount(tmp_path):
    """The Open Bandit Dataset is by Saito, Aihara, Matsutani and Narita (2020). A row is one impression."""
    with OPEN_BANDIT.open() as file:
        rows = list(csv.DictReader(file))
    *declared, _ = (value for value, _ in Counter(row["user_feature_3"] for row in rows).most_common())
    settings = {"arms": list(map(str, range(34))), "metrics": [{"name": "click"}], "policy": "external"}
    rig, shown, clicks = Rig(design(segments={"user_feature_3": declared}, **settings)), Counter(), Counter()
    for at in range(0, len(rows), 1_000):
        exposures = [
            {"experiment": "shop", "unit": row[""], "arm": row["item_id"], "attributes": row}
            | {"propensity": float(row["propensity_score"])}
            for row in rows[at : at + 1_000]
        ]
        rig.pipeline.assign(events(*exposures), T0 + 5 * at)
        clicked = [row for row in rows[at : at + 1_000] if row["click"] == "1"]
        rig.record_all([{"unit": row[""], "metric": "click"} for row in clicked], 5 * at + 1)
    for row in rows:
        value = row["user_feature_3"] if row["user_feature_3"] in declared else "other"
        cell = "shop", f"user_feature_3={value}", row["item_id"], "click"
        shown[cell] += 1
        clicks[cell] += int(row["click"])
    status, wanted = rig.advance(), {cell: (count, count, clicks[cell]) for cell, count in shown.items()}
    assert (shown.total(), clicks.total(), status.sample_ratio.mismatch) == (10_000, 46, False)
    assert export(FolderLogs(rig.store), tmp_path).experiments == [status]
    assert segment_totals([status]) == wanted == table_totals(tmp_path, wanted, by_segment=True)
