"""`forget`, as the audit's commands see it."""

import io
import json
import shutil
import sqlite3
import sys
from contextlib import closing

import pyarrow.parquet as pq
import pytest

from stream_app.audit.archive_replay import replay_archive
from stream_app.audit.blanking import BlankedLogs
from stream_app.audit.digest import Digest
from stream_app.audit.explain import explain
from stream_app.audit.export import export
from stream_app.audit.folder import FolderLogs
from stream_app.audit.forgotten import Forgotten
from stream_app.audit.logs import NOWHERE, Entry
from stream_app.audit.replay import replay
from stream_app.cli import forget as command
from stream_app.cli.unit_lists import units_in
from stream_app.engine.log.codec import pack
from stream_app.engine.log.records import Exposures, Forget, Outcomes
from stream_app.errors import ArmstreamError
from stream_app.runtime.embedded.store import FILE_NAME
from tests.audit.archived import files_with, rows_of
from tests.audit.forgery import Copy, adding
from tests.audit.test_erasing import key_of
from tools.fixtures import FIXTURES
from tools.support.queries import status_totals, table_totals
from tools.support.rig import T0, Rig, total

ANN, ORDER = 'ann-"é"@example.com', "order-of-hers"


@pytest.fixture
def rig():
    rig = Rig(shards=1)
    rig.expose_all(["bob", ANN, "cy", ANN])
    rig.record_all(
        [
            {"unit": unit, "metric": "revenue", "value": 9, "id": id_}
            for unit, id_ in [(ANN, ORDER), ("bob", "his")]
        ],
        10,
    )
    return rig


def forgetting(at):
    return Forget(T0 + at, {0: [key_of(ANN)]})


def leaks(archive):
    return [*files_with("ann-", archive), *files_with("@example", archive), *files_with(ORDER, archive)]


def assert_a_stranger(logs):
    story = explain(logs, "shop", ANN)
    assert (story.decisions, story.draw, story.window, story.outcomes, story.rewards) == (
        [],
        None,
        None,
        [],
        [],
    )


@pytest.mark.parametrize("is_taken_up", [True, False])
def test_the_id_is_in_no_byte_of_an_export_and_totals_and_the_digest_stay(rig, tmp_path, is_taken_up):
    rig.advance()
    before = export(FolderLogs(rig.store), tmp_path / "before")
    assert len(set(leaks(tmp_path / "before"))) == 6
    if is_taken_up:
        rig.pipeline.execute(forgetting(0))
    else:
        rig.store.append_to_tally_log(pack(forgetting(0)))
    logs, archive = FolderLogs(rig.store), tmp_path / "after"
    assert_a_stranger(logs)
    report = export(logs, archive)
    assert (leaks(archive), report.experiments) == ([], before.experiments)
    assert replay_archive(archive, Digest.parse(before.digest)) == report == replay(logs)
    wanted = status_totals(report.experiments)
    assert table_totals(archive, wanted) == wanted
    assert [row["unit"] for row in rows_of(archive, "decisions")] == ["bob", None, "cy", None]
    assert [(row["unit"], row["id"]) for row in rows_of(archive, "outcomes")] == [
        (None, None),
        ("bob", "his"),
    ]
    assert explain(logs, "shop", "bob").rewards[1].value == 9


def test_a_later_visit_is_a_new_unit_with_a_story_of_its_own(rig, tmp_path):
    rig.pipeline.execute(forgetting(20))
    assert rig.expose(ANN, 5_000)["reason"] == "new"
    rig.record(ANN, "revenue", 5_010, value=4)
    rig.advance()
    logs = FolderLogs(rig.store)
    story = explain(logs, "shop", ANN)
    assert ([each.ts for each in story.decisions], story.rewards[1].value) == ([T0 + 5_000], 4)
    assert export(logs, tmp_path).ok
    assert not files_with(ORDER, tmp_path)
    assert [(row["unit"], row["value"]) for row in rows_of(tmp_path, "rewards")] == [
        ("bob", 9),
        (None, 9),
        (ANN, 4),
    ]


@pytest.mark.parametrize(("watermark", "on_return"), [(0, "new"), (150, "sticky")])
def test_events_that_had_arrived_and_were_logged_after_the_erasure_are_forgotten_too(
    rig, tmp_path, watermark, on_return
):
    """Only a write that hung can come after the watermark has passed it."""
    rig.pipeline.execute(forgetting(100))
    rig.advance(watermark)
    rig.expose(ANN, 50)
    rig.record(ANN, "revenue", 60, id=ORDER)
    assert_a_stranger(FolderLogs(rig.store))
    assert (export(FolderLogs(rig.store), tmp_path).ok, leaks(tmp_path)) == (True, [])
    rig.expose(ANN, 200)
    story = explain(FolderLogs(rig.store), "shop", ANN)
    assert ([each.reason for each in story.decisions], story.outcomes) == ([on_return], [])


def test_a_backlog_from_before_the_command_counts_for_the_unit_as_it_was(tmp_path):
    rig = Rig(shards=1)
    arm = rig.expose(ANN)["arm"]
    rig.record(ANN, "revenue", 10, id=ORDER, value=5)
    rig.pipeline.execute(forgetting(100))
    assert rig.expose(ANN, 50)["reason"] == "sticky"
    rig.record_all([{"unit": ANN, "metric": "revenue", "id": id_, "value": 5} for id_ in (ORDER, "next")], 60)
    status = rig.advance()
    assert (status.units, total(status, "revenue")) == (1, 10)
    assert export(FolderLogs(rig.store), tmp_path).ok
    outcomes = pq.read_table(tmp_path / "outcomes.parquet", columns=["unit", "arm", "fate"]).to_pylist()
    assert [tuple(row.values()) for row in outcomes] == [
        (None, arm, fate) for fate in ("counted", "repeated_id", "counted")
    ]


def test_a_blank_that_no_command_accounts_for_is_a_difference(rig):
    forgotten = Forgotten()
    forgotten.add(0, forgetting(0))
    logs = Copy.of(BlankedLogs(FolderLogs(rig.store), forgotten))
    assert "has a blank unit, which no command has forgotten" in replay(logs).difference


def damage_a_block(logs):
    entry = logs.entries["shard", 0][logs.indices("shard", Outcomes)[0]]
    entry.data = entry.data[:30] + b"?" + entry.data[31:]


def change_decisions(change):
    def forge(logs):
        (entry,) = logs.entries["decisions", 0]
        logs.entries["decisions", 0] = change(entry)

    return forge


@pytest.mark.parametrize(
    "forge",
    [
        damage_a_block,
        lambda logs: logs.alter("shard", Exposures, 0, adding("key", 1, row=1)),
        lambda logs: logs.alter("shard", Outcomes, 0, adding("key", 1)),
        change_decisions(lambda entry: [Entry(NOWHERE, entry.data.splitlines(True)[1]), entry]),
        change_decisions(lambda entry: [Entry(entry.position, entry.data.replace(b'-1","', b'-9","'))]),
        change_decisions(
            lambda entry: [Entry(entry.position, entry.data.replace(b'"unit":"a', b'"unit": "a'))]
        ),
        change_decisions(lambda entry: [Entry(entry.position, entry.data.replace(b'"unit":"a', b'"who"a'))]),
        change_decisions(lambda entry: [Entry(entry.position, entry.data.splitlines(True)[0])]),
    ],
)
def test_a_difference_puts_the_id_in_no_message_and_no_evidence(rig, tmp_path, forge):
    rig.pipeline.execute(forgetting(20))
    logs = Copy.of(FolderLogs(rig.store))
    forge(logs)
    for report in (replay(logs), export(logs, tmp_path), replay_archive(tmp_path)):
        assert "ann-" not in report.difference
    assert leaks(tmp_path) == []
    assert files_with("bob", tmp_path)


def test_records_of_format_1_are_rewritten_and_the_export_says_so(run, tmp_path):
    stored = shutil.copytree(FIXTURES / "records1-store1-archive1", tmp_path / "stored")
    digest, target = (
        json.loads((stored / "expected.json").read_text())["digest"],
        ("--data-dir", stored / "data"),
    )
    assert files_with("order-u164", stored / "archive")
    assert run("forget", "u164", *target).code == 0
    exported = run("export", *target, "--out", tmp_path / "out")
    assert (exported.code, files_with("u164", tmp_path / "out")) == (0, [])
    assert "rewrote 2 records of format 1" in exported.out
    assert run("replay", tmp_path / "out").out == exported.out
    assert run("replay", *target, "--expect", digest).code == 0
    refused = run("replay", tmp_path / "out", "--expect", digest)
    assert (refused.code, "its digest differs" in refused.out) == (1, True)


def test_the_command_takes_lists_logs_no_id_and_says_what_remains(run, folder, tmp_path, monkeypatch):
    (tmp_path / "list").write_bytes(b"\xef\xbb\xbfu164\r\n\r\nu165\r\n")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"u166\nnever-seen")))
    done = run("forget", "u163", "u164", "-", "--file", tmp_path / "list", "--data-dir", folder)
    assert done.out.startswith("Forgot 5 units")
    assert all(words in done.out for words in ("No retention", "--retention", "backup", "earlier archives"))
    history = run("experiment", "history", "--data-dir", folder).out
    assert "forget 5 units" in history
    assert "u16" not in done.out + done.err + history
    with closing(sqlite3.connect(folder / FILE_NAME)) as database:
        assert "never-seen" not in repr(database.execute("SELECT * FROM logs").fetchall())
    for number in range(163, 168):
        story = json.loads(run("explain", "checkout", f"u{number}", "--data-dir", folder, "--json").out)
        assert bool(story["draw"]) == (number == 167)


def test_bad_usage_is_refused_without_the_id(run, shop, monkeypatch):
    monkeypatch.setattr(command, "MAX_UNITS", 2)
    for units, named in [
        ([], "no unit was given"),
        (["secret", ""], "unit 2 of the arguments has 0 characters"),
        (["secret" * 100], "has 600 characters"),
        (["secret\udcff"], "is not UTF-8"),
        (["secret1", "secret2", "secret3"], "at most 2 at a time"),
    ]:
        result = run("forget", *units, "--data-dir", shop.folder)
        assert (result.code, named in result.err, "secret" in result.err) == (2, True, False)


def test_a_list_is_read_as_people_and_spreadsheets_save_it():
    text = ' a \r"b,c"\n\n,,\nd;;\n" e ""f"\ng h\t\n007'
    assert list(units_in(io.BytesIO(text.encode()))) == [b"a", b"b,c", b"d", b' e "f', b"g h", b"007"]


@pytest.mark.parametrize(
    ("data", "named"),
    [
        (b"a\nsecret,Ann", "line 2 has several columns"),
        (b"secret;Ann", "line 1 has several columns"),
        (b'a\n"secret\nb', "line 2 cannot be read"),
        (b"1.23457E+15", "a spreadsheet has rounded"),
        ("secret".encode("utf-16-le"), "not UTF-8"),
        (b"secret\xe9", "not UTF-8"),
    ],
)
def test_a_list_that_may_be_misread_is_refused(data, named):
    with pytest.raises(ArmstreamError, match=named) as refusal:
        list(units_in(io.BytesIO(data)))
    assert "secret" not in str(refusal.value)
