"""`export` by experiment and dates, and `status` and `report` from an archive."""

import json
import re
from datetime import datetime
from shutil import copytree

import pytest

from stream_app.audit import archive as archives
from stream_app.audit.archive_replay import replay_archive
from stream_app.audit.export import export
from stream_app.audit.folder import FolderLogs
from stream_app.audit.logs import Entry
from stream_app.audit.selection import Selection
from stream_app.cli.times import time_ms
from stream_app.engine.log.codec import pack
from stream_app.engine.log.records import Exposures
from stream_app.engine.log.rows import read_row
from stream_app.errors import ArmstreamError
from tests.audit.archived import files_with, rows_of
from tests.audit.forgery import adding, recompute_checksums
from tools.fixtures import FIXTURES
from tools.support.rig import T0, Rig, design
from tools.support.shop import BANNER, START_MS

TABLES = ["decisions", "units", "rewards", "outcomes"]


def test_dates_select_units_with_all_that_they_did_and_decisions_by_their_own(run, shop, tmp_path):
    dates = "--from", "2026-01-01 00:00:04", "--to", "2026-01-01T01:00:08.001+01:00"
    done = run(
        "export", "--data-dir", shop.folder, "--out", tmp_path, "--experiment", "checkout", *dates, "--json"
    )
    assert [each["experiment"] for each in json.loads(done.out)["experiments"]] == ["checkout"]
    whole = {t: [r for r in rows_of(shop.archive, t) if r["experiment"] == "checkout"] for t in TABLES}
    in_time = {
        t: [r for r in whole[t] if 4_000 <= r["ts"] - START_MS <= 8_000] for t in ("decisions", "units")
    }
    units = {row["unit"] for row in in_time["units"]}
    assert len(units) == 80
    for table in TABLES:
        wanted = in_time.get(table) or [row for row in whole[table] if row["unit"] in units]
        assert rows_of(tmp_path, table) == wanted != []
    assert max(row["ts"] for row in rows_of(tmp_path, "outcomes")) > START_MS + 8_001
    assert [files_with(text, tmp_path) for text in ("u39", "u120", "nobody", BANNER)] == [[]] * 4
    assert not (tmp_path / "logs").exists()
    for arguments in (["replay", tmp_path], ["explain", "checkout", "u40", "--archive", tmp_path]):
        refused = run(*arguments)
        assert (refused.code, "is a filtered export ('checkout', from 2026" in refused.err) == (2, True)
    shown = run("status", "checkout", "--archive", tmp_path)
    live = run("status", "checkout", "--data-dir", shop.folder).out
    assert shown.out.split() == re.sub(r"History:.*?\n\n", "", live, flags=re.DOTALL).split()
    assert "of the whole experiment" in shown.err


def test_an_outcome_that_met_no_unit_goes_by_its_own_time_and_into_no_experiment(tmp_path):
    rig = Rig(design(), design("other"))
    rig.expose("theirs", experiment="other")
    for at, unit in enumerate(["sooner", "stranger", "theirs"]):
        rig.record(unit, "purchase", at)
    for name, selection, units in [
        ("dates", Selection(from_ms=T0 + 1), ["stranger"]),
        ("shop", Selection(("shop",)), []),
        ("both", Selection(("other", "shop")), ["theirs"]),
    ]:
        assert export(FolderLogs(rig.store), tmp_path / name, selection=selection).ok
        assert [row["unit"] for row in rows_of(tmp_path / name, "outcomes")] == units


def test_a_filtered_export_of_logs_with_a_difference_leaves_nothing(logs, tmp_path):
    logs.alter("shard", Exposures, 2, adding("ticket", 1))
    assert not export(logs, tmp_path / "out", selection=Selection(("checkout",))).ok
    assert not list(tmp_path.iterdir())


def test_a_bad_filter_is_refused_before_anything_is_written(run, shop, tmp_path):
    for flags, named in [
        (["--experiment", "chekout"], "did you mean 'checkout'"),
        (["--from", "01/02/2026"], "as in 2026-03-01"),
        (["--from", "2026-01-03", "--to", "2026-01-02"], "is not before"),
    ]:
        result = run("export", "--data-dir", shop.folder, "--out", tmp_path / "out", *flags)
        assert (result.code, named in result.err) == (2, True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("spellings", "start", "end"),
    [
        (
            [
                "2026-03-01",
                " 2026/3/1 ",
                "20260301",
                "1 Mar 2026",
                "March 1, 2026",
                "01-mar-2026",
                "2026-03-01Z",
            ],
            "2026-03-01T00:00Z",
            "2026-03-02T00:00Z",
        ),
        (["2026-03-01+01:00", "2026-03-01 UTC+01:00"], "2026-02-28T23:00Z", "2026-03-01T23:00Z"),
        (
            [
                *("2026-03-01 14:30", "2026-03-01t14:30:00.000z", "2026-03-01 14:30:00 UTC", "1772375400000"),
                *("2026-03-01 15:30:00+01", "2026-03-01T09:30-0500", "1 March 2026, 2:30 pm"),
            ],
            "2026-03-01T14:30Z",
            "2026-03-01T14:30Z",
        ),
    ],
)
def test_times_are_read_as_people_type_them(spellings, start, end):
    wanted = [datetime.fromisoformat(each).timestamp() * 1_000 for each in (start, end)]
    for text in spellings:
        assert [time_ms("--from", text), time_ms("--to", text, through_the_day=True)] == wanted, text


@pytest.mark.parametrize(
    "text",
    ["03/01/2026", "1.3.2026", "26-03-01", "2026-02-30", "2026-03-01 14:30 CST", "1772375400", "2026", ""],
)
def test_a_time_that_could_mean_two_is_refused(text):
    with pytest.raises(ArmstreamError, match="give the year first"):
        time_ms("--to", text)


def test_status_and_report_show_an_archive_as_its_deployment(run, shop, tmp_path):
    first = FIXTURES / "records1-store1-archive1"
    for archive, folder in [
        (shop.archive, shop.folder),
        (first / "archive", copytree(first / "data", tmp_path / "1")),
    ]:
        for arguments in (
            ["status"],
            ["status", "--json"],
            ["report", BANNER, "--out", tmp_path / "page.html"],
        ):
            live, archived = run(*arguments, "--data-dir", folder), run(*arguments, "--archive", archive)
            assert (archived.code, archived.out, archived.err) == (0, live.out, "")
        assert "bannière" in (tmp_path / "page.html").read_text()
    assert "not both" in run("status", "--archive", shop.archive, "--data-dir", shop.folder).err


def test_status_has_the_replays_figures_where_the_published_rows_are_behind(run, shop, logs, tmp_path):
    logs.unvouched().entries["policies", 0] = []
    assert export(logs, tmp_path).ok
    assert (
        run("status", "--archive", tmp_path, "--json").out
        == run("status", "--data-dir", shop.folder, "--json").out
    )


def test_changed_figures_are_refused_by_status_and_found_by_replay(run, archive):
    rows = {
        name: read_row(name, data) for name, data in archives.Archive.open(archive).experiment_rows().items()
    }
    rows["checkout"].units[0] += 1
    forged = (Entry(row.position, pack(row), name) for name, row in rows.items())
    archives.write_log(archive / "experiments.parquet", forged)
    assert "experiments.parquet is damaged" in run("status", "--archive", archive).err
    recompute_checksums(archive)
    assert "'checkout' in experiments.parquet has units[0]" in replay_archive(archive).difference
