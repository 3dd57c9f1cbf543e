import json
import re
import shutil
import tempfile
from contextlib import closing
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stream_app.audit import archive as archives
from stream_app.audit import blocks, tables
from stream_app.audit.archive import Archive
from stream_app.audit.archive_replay import replay_archive
from stream_app.audit.digest import Digest
from stream_app.audit.export import export
from stream_app.audit.folder import FolderLogs
from stream_app.audit.logs import Entry, Extent
from stream_app.audit.replay import replay
from stream_app.engine.log.records import Apply, Change, Exposures, Outcomes, Tallies
from stream_app.engine.log.rows import Checkpoint
from stream_app.errors import ArmstreamError, FormatError
from stream_app.model.config import ExperimentConfig, Metric
from stream_app.runtime.embedded.pipeline import Pipeline
from stream_app.runtime.embedded.store import Store
from tests.audit.archived import rows_of
from tests.audit.forgery import Copy, adding, recompute_checksums
from tests.support.forms import unit_ids
from tools.support.queries import status_totals, table_totals
from tools.support.shop import BANNER, START_MS, events, folder_logs

TABLES = ["decisions", "units", "rewards", "outcomes"]


def examples(count):
    return settings(max_examples=count, deadline=None, derandomize=True, database=None)


def test_an_archive_replays_as_its_deployment_did(shop):
    with folder_logs(shop.folder) as logs:
        assert replay_archive(shop.archive) == replay(logs) == shop.report


def test_the_documented_query_gives_the_status(shop):
    wanted = status_totals(shop.report.experiments)
    assert all(total for _, _, total in wanted.values())
    assert table_totals(shop.archive, wanted) == wanted


def test_each_units_rewards_are_those_in_the_shops_books(shop):
    units = rows_of(shop.archive, "units")
    closed = {row["unit"] for row in units if (row["experiment"], row["state"]) == ("checkout", "closed")}
    rewards = [row for row in rows_of(shop.archive, "rewards") if row["experiment"] == "checkout"]
    assert {(row["unit"], row["metric"]): row["value"] for row in rewards} == {
        cell: value for cell, value in shop.books.items() if cell[0] in closed
    }
    assert {row["value"] for row in rewards if row["capped"]} == {50}
    assert {(row["experiment"], row["state"]) for row in units} == {
        ("checkout", "closed"),
        ("checkout", "open"),
        (BANNER, "closed"),
        (BANNER, "dropped"),
    }


def test_the_tables_do_not_depend_on_how_rows_are_batched(shop, logs, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "BATCH_ROWS", 7)
    export(logs, tmp_path / "small")
    assert replay_archive(shop.archive).ok
    for table in TABLES:
        assert rows_of(tmp_path / "small", table) == rows_of(shop.archive, table)


entries = st.builds(Entry, st.integers(-1, 2**63 - 1), st.binary(max_size=200), st.text(max_size=20))


@examples(40)
@given(st.lists(st.lists(entries, max_size=5), min_size=4, max_size=4))
def test_any_entries_come_back_as_they_were_written(contents):
    manifest = archives.Manifest(archives.FORMAT_NAME, 1, Extent(0, [0], [0], False), [(3, 4)])
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "logs").mkdir()
        for log, written in zip(manifest.logs(), contents, strict=True):
            archives.write_log(Path(name) / archives.log_file(*log), written)
        archives.seal(Path(name), manifest)
        archive = Archive.open(Path(name))
        assert [list(archive.read(*log)) for log in manifest.logs()] == contents
        assert archive.manifest == manifest


units = st.lists(st.sampled_from(["a", "b", 7]) | unit_ids(8), min_size=1, max_size=6)
steps = st.one_of(
    st.tuples(st.just("expose"), st.sampled_from("xy"), units),
    st.tuples(st.just("spend"), st.integers(-3, 12), units),
    st.tuples(st.just("wait"), st.sampled_from([1, 9, 30]), st.none()),
    st.tuples(st.just("change"), st.sampled_from(["paused", "running", "stopped"]), st.none()),
)


@examples(25)
@given(st.integers(1, 3), st.lists(steps, min_size=4, max_size=20))
def test_any_past_is_exported_with_the_decisions_that_were_given(shards, past):
    configs = [ExperimentConfig(name, ("a", "é"), (Metric("m", "sum", (-2, 9)),), 10, 2) for name in "xy"]
    now_ms, given_out, stopped = START_MS, [], False
    with tempfile.TemporaryDirectory() as name, closing(Store(None, create=True, shards=shards)) as store:
        pipeline, archive = Pipeline(store), Path(name, "archive")
        pipeline.execute(Apply(now_ms, configs))
        for action, value, who in [*past, ("wait", 1, None)]:
            if action == "expose":
                given_out += pipeline.assign(events(*({"experiment": value, "unit": u} for u in who)), now_ms)
            elif action == "spend":
                pipeline.record(events(*({"unit": u, "metric": "m", "value": value} for u in who)), now_ms)
            elif action == "wait":
                pipeline.advance(now_ms := now_ms + value)
            elif not stopped:
                pipeline.execute(Change(now_ms, "x", value))
                stopped = value == "stopped"
        report = export(FolderLogs(store), archive)
        assert replay_archive(archive) == report
        decisions = {decision["id"]: decision | {"run": 1} for decision in map(json.loads, given_out)}
        assert {row["id"]: row for row in rows_of(archive, "decisions")} == decisions
        shared = ("experiment", "unit", "arm", "propensity", "epoch", "ts")
        assert sorted([row[key] for key in shared] for row in rows_of(archive, "units")) == sorted(
            [each[key] for key in shared] for each in decisions.values() if each["reason"] == "new"
        )


@examples(80)
@given(data=st.data())
def test_any_damage_to_any_file_is_refused_by_name(shop, data):
    with tempfile.TemporaryDirectory() as name:
        archive = shutil.copytree(shop.archive, Path(name, "archive"))
        path = data.draw(st.sampled_from(sorted(path for path in archive.rglob("*") if path.is_file())))
        content = bytearray(path.read_bytes())
        at = data.draw(st.integers(0, len(content) - 2))
        match data.draw(st.sampled_from(["flip", "cut", "remove"])):
            case "flip":
                content[at] ^= data.draw(st.integers(1, 255))
                path.write_bytes(content)
            case "cut":
                path.write_bytes(content[:at])
            case "remove":
                path.unlink()
        with pytest.raises(ArmstreamError, match=re.escape(path.name)):
            replay_archive(archive)


def test_a_newer_archive_is_refused_before_anything_else_is_read(archive):
    (archive / "manifest.json").write_text('{"format": "armstream-archive", "version": 3}')
    with pytest.raises(FormatError, match=r"manifest\.json has format version 3.*upgrade"):
        replay_archive(archive)


@pytest.mark.parametrize("name", ["units.parquet", "logs/shard-1.parquet"])
def test_a_file_that_is_not_parquet_is_refused_even_with_its_checksum(archive, name):
    (archive / name).write_bytes((archive / name).read_bytes()[:-20])
    recompute_checksums(archive)
    with pytest.raises(FormatError, match=f"{name} is damaged"):
        replay_archive(archive)


def changed(value, kind):
    if kind == pa.string():
        return (value or "") + "x"
    if pa.types.is_map(kind):
        return [*(value or []), ("revenue", 1)]
    return not value if kind == pa.bool_() else (value or 0) + 1


@pytest.mark.parametrize("table", TABLES)
def test_any_change_to_a_table_is_named_even_with_its_checksum(archive, table):
    rows, schema = rows_of(archive, table), tables.SCHEMAS[table]
    last = len(rows) - 1
    forgeries = [
        ([*rows[:last], rows[last] | {key: changed(rows[last][key], schema.field(key).type)}], f"row {last}")
        for key in schema.names
    ]
    forgeries += [
        (rows[:last], f"ends at row {last}"),
        (rows[1:], "row 0"),
        ([*rows, rows[0]], "no more rows"),
    ]
    for forged, named in forgeries:
        pq.write_table(pa.Table.from_pylist(forged, schema), archive / f"{table}.parquet")
        recompute_checksums(archive)
        assert re.match(f"{table}.parquet .*{named}", replay_archive(archive).difference)
    pq.write_table(pa.Table.from_pylist(rows, schema).drop_columns("arm"), archive / f"{table}.parquet")
    recompute_checksums(archive)
    assert "has other columns" in replay_archive(archive).difference


@pytest.mark.parametrize(
    ("forge", "named"),
    [
        (lambda logs: None, None),
        (lambda logs: logs.alter("shard", Exposures, -1, adding("ticket", 1)), "has ticket"),
        (lambda logs: logs.entries["decisions", 1].pop(), r"decision 1-\d+-0 is missing from the archive"),
        (
            lambda logs: logs.entries["policies", 0].pop(logs.indices("policies", Checkpoint)[0]),
            "policy row .* is missing from the archive",
        ),
        (
            lambda logs: logs.entries["decisions", 0].append(logs.entries["decisions", 0][0]),
            "was exported with",
        ),
        (lambda logs: logs.entries["tally", 0].pop(), "of the tally log, which is missing"),
        (lambda logs: logs.entries["tally", 0].pop(logs.indices("tally", Tallies)[-1]), "is missing"),
        (lambda logs: logs.entries["shard", 0].pop(), "missing from shard 0|the log gives none"),
    ],
)
def test_a_forged_log_cannot_pass_its_losses_off_as_unpublished(archive, logs, forge, named):
    forge(logs.unvouched())
    logs.overwrite(archive)
    difference = replay_archive(archive).difference
    assert re.search(named, difference) if named else difference is None


def test_a_change_with_no_effect_is_caught_by_the_manifests_digest_or_by_a_kept_one(shop, archive, logs):
    logs.alter("shard", Outcomes, -1, adding("value", 1))
    archives.write_log(archive / "logs/shard-0.parquet", logs.read("shard"))
    recompute_checksums(archive)
    assert "and the manifest" in replay_archive(archive).difference
    logs.overwrite(archive)
    assert "expected digest" in replay_archive(archive, Digest.parse(shop.report.digest)).difference


def test_an_archive_of_a_live_tail_keeps_awaiting_it(logs, tmp_path):
    logs.unvouched().entries["decisions", 0].pop()
    report = export(logs, tmp_path / "live")
    assert report.counts.decisions.unpublished
    assert replay_archive(tmp_path / "live") == report


def test_logs_with_a_difference_are_archived_as_evidence(logs, tmp_path):
    logs.alter("shard", Exposures, 2, adding("ticket", 1))
    report = export(logs, tmp_path / "evidence")
    assert "has ticket" in report.difference
    assert replay_archive(tmp_path / "evidence") == report
    assert not list((tmp_path / "evidence").glob("*.parquet"))


def test_a_folder_that_was_made_private_for_the_archive_stays_so(logs, tmp_path):
    (tmp_path / "private").mkdir(0o700)
    assert export(logs, tmp_path / "private").ok
    assert (tmp_path / "private").stat().st_mode & 0o777 == 0o700


def test_decisions_that_are_filed_under_another_block_are_named(archive):
    path = archive / "logs/decisions-0.parquet"
    entries = list(Archive.open(archive).read("decisions"))
    entries[-1].position = 0
    archives.write_log(path, entries)
    recompute_checksums(archive)
    assert not replay_archive(archive).ok


def test_a_failed_export_leaves_nothing(logs, tmp_path):
    class Failing(Copy):
        def read(self, log, shard=0):
            if log == "shard":
                raise OSError(28, "No space left on device")
            return super().read(log, shard)

    with pytest.raises(ArmstreamError, match=r"cannot write the archive .*No space left"):
        export(Failing.of(logs), tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("table", "column"), [("decisions", "arm"), ("units", "state"), ("rewards", "metric")]
)
def test_names_are_compared_and_not_their_codes(archive, table, column):
    path, schema = archive / f"{table}.parquet", tables.SCHEMAS[table]
    assert pq.read_schema(path) == schema
    rows = rows_of(archive, table)
    first, second = list(dict.fromkeys(row[column] for row in rows))[:2]
    for names, sound in [({}, True), ({first: second, second: first}, False), ({first: None}, False)]:
        forged = [row | {column: names.get(row[column], row[column])} for row in rows]
        for options in [{"row_group_size": 50}, {"use_dictionary": False}]:
            pq.write_table(pa.Table.from_pylist(forged, schema), path, **options)
            recompute_checksums(archive)
            assert replay_archive(archive).ok == sound


def test_a_forged_row_is_named_wherever_the_hashing_is_extent(logs, monkeypatch):
    monkeypatch.setattr(blocks, "HASHED_ROWS", 3)
    assert replay(logs).ok
    sizes = [len(logs.record("shard", index).rows) for index in logs.indices("shard", Exposures)]
    row = max(sizes) - 1
    assert row > 3
    position = logs.alter("shard", Exposures, sizes.index(row + 1), adding("ticket", 1, row))
    assert replay(logs).difference.startswith(f"row {row} of record {position} of shard 0")


def test_a_write_that_fails_on_another_thread_fails_the_export(logs, tmp_path, monkeypatch):
    write = pq.ParquetWriter.write_batch

    def full(writer, rows):
        if "capped" in rows.schema.names:
            raise OSError(28, "No space left on device")
        write(writer, rows)

    monkeypatch.setattr(pq.ParquetWriter, "write_batch", full)
    with pytest.raises(ArmstreamError, match="No space left"):
        export(logs, tmp_path / "out")
    assert not list(tmp_path.iterdir())
