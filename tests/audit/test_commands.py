import json
import sqlite3
from contextlib import closing

import pytest

from stream_app.audit.replay import replay
from stream_app.cli import replay as replay_command
from stream_app.runtime.embedded.pipeline import Pipeline
from stream_app.runtime.embedded.store import FILE_NAME, Store
from tools.support.shop import START_MS, events, folder_logs


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_commands_agree_on_a_folder_and_its_archive_and_change_neither(run, folder, tmp_path):
    out, before = tmp_path / "new" / "archive", contents(folder)
    exported = run("export", "--data-dir", folder, "--out", out, "--json")
    archived, digest = contents(out), json.loads(exported.out)["digest"]
    assert exported.code == 0
    assert (
        run("replay", "--data-dir", folder, "--json").out == run("replay", out, "--json").out == exported.out
    )
    status = json.loads(run("status", "--data-dir", folder, "--json").out)
    assert json.loads(exported.out)["experiments"] == status
    assert f"Digest: {digest}\n" in run("replay", out, "--expect", digest).out

    told = run("explain", "checkout", "u7", "--data-dir", folder)
    assert (told.code, told.out) == (0, run("explain", "checkout", "u7", "--archive", out).out)
    story = json.loads(run("explain", "checkout", "u7", "--archive", out, "--json").out)
    assert [line.split()[0] for line in told.out.splitlines() if "its arm" in line] == [
        repr(story["draw"]["arm"])
    ]
    assert (contents(folder), contents(out)) == (before, archived)


@pytest.mark.parametrize(
    ("statement", "named"),
    [
        (
            "DELETE FROM logs WHERE log = 'shard' AND part = 1 AND position = 9",
            "record 9 of shard 1 is missing",
        ),
        ("DELETE FROM logs WHERE log = 'tally' AND position = 0", "record 0 of the tally log is missing"),
        ("DELETE FROM logs WHERE log = 'decisions' AND position = 1", "decision 0-1-0 is missing"),
        (
            "UPDATE logs SET data = x'00' WHERE log = 'decisions'",
            "record 1 of the stored decisions is damaged",
        ),
        (
            "UPDATE logs SET data = 'text' WHERE log = 'tally' AND position = 3",
            "record 3 of the tally log is damaged",
        ),
        ("UPDATE policies SET data = x'00' WHERE key = 'checkout'", "row 'checkout' of the policy table"),
        (
            "DELETE FROM policies WHERE key = 'checkout'",
            "policy row 'checkout' as of record 0 of the tally log is missing",
        ),
    ],
)
def test_a_changed_folder_exits_1_and_is_still_exported(run, folder, tmp_path, statement, named):
    with closing(sqlite3.connect(folder / FILE_NAME)) as database, database:
        database.execute(statement)
    out = tmp_path / "out"
    for arguments in (
        ["replay", "--data-dir", folder],
        ["export", "--data-dir", folder, "--out", out],
        ["replay", out],
    ):
        result = run(*arguments)
        assert result.code == 1
        assert named in result.out


def test_bad_usage_exits_2_and_names_the_cause(run, shop, tmp_path):
    for arguments, named in [
        (["replay", shop.folder], "is not an armstream archive"),
        (["replay", shop.archive / "units.parquet"], "is not an armstream archive"),
        (["replay", shop.archive, "--data-dir", shop.folder], "not both"),
        (["replay", shop.archive, "--expect", ""], "is not a digest"),
        (["replay", "--data-dir", tmp_path / "none"], "is not an armstream data folder"),
        (["export", "--data-dir", shop.folder, "--out", shop.archive], "needs a new or empty folder"),
        (["export", "--data-dir", shop.folder, "--out", shop.archive / "SHA256SUMS/x"], "cannot write"),
        (["explain", "checkout", "\udcff", "--archive", shop.archive], "is not UTF-8"),
        (["explain", "nothing", "u1", "--archive", shop.archive], "no experiment 'nothing'"),
    ]:
        result = run(*arguments)
        assert (result.code, result.out) == (2, "")
        assert named in result.err
    assert not list(tmp_path.iterdir())


def test_progress_goes_to_standard_error_and_reaches_the_end(run, shop, monkeypatch):
    monkeypatch.setattr(replay_command, "LOG_INTERVAL_S", 0)
    monkeypatch.setenv("ARMSTREAM_DATA_DIR", "overridden-by-the-archive")
    result = run("replay", shop.archive, "--json")
    assert json.loads(result.out)["ok"]
    assert result.err.endswith("Replaying: 100%\n")


def test_what_a_worker_writes_during_a_replay_is_left_out(shop, folder):
    with closing(Store(folder)) as store, folder_logs(folder) as logs:
        pipeline = Pipeline(store)

        def write(done, total):
            if done % 20 == 1:
                now_ms = START_MS + 60_000 * done
                pipeline.assign(events({"experiment": "checkout", "unit": now_ms}), now_ms)
                pipeline.advance(now_ms)

        assert replay(logs, progress=write) == shop.report
    with folder_logs(folder) as logs:
        assert replay(logs).counts.exposures > shop.report.counts.exposures
