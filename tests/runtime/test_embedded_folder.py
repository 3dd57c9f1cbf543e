"""A data folder: who may use it, and what happens when it is damaged."""

import json
import random
import sqlite3
import threading
from contextlib import closing

import pytest

from stream_app.engine.assign import snapshots
from stream_app.engine.learn.status import status_of
from stream_app.engine.log.records import Apply, Change
from stream_app.errors import ArmstreamError, FormatError, UnavailableError
from stream_app.runtime.embedded.deployment import EmbeddedDeployment
from stream_app.runtime.embedded.pipeline import Pipeline
from stream_app.runtime.embedded.store import FILE_NAME, STORE_VERSION, FolderInUseError, Store
from tools.support.rig import T0, WINDOW, design, total

UNITS = 300
EXPOSURES = [b'{"experiment":"shop","unit":%d}' % unit for unit in range(UNITS)]
PURCHASES = [b'{"metric":"purchase","unit":%d}' % unit for unit in range(0, UNITS, 3)]


def fill(folder):
    """100 of 300 units buy. Half of the windows have closed, and the last writes are not yet tallied."""
    with closing(Store(folder, create=True, shards=2)) as store:
        pipeline = Pipeline(store)
        pipeline.execute(Apply(T0, [design()]))
        pipeline.assign(EXPOSURES[:150], T0)
        pipeline.record(PURCHASES[:50], T0)
        pipeline.advance(T0 + 2 * WINDOW)
        pipeline.assign(EXPOSURES[150:], T0 + 2 * WINDOW)
        pipeline.record(PURCHASES[50:], T0 + 2 * WINDOW)
    return folder


@pytest.fixture
def folder(tmp_path):
    return fill(tmp_path / "data ?#%é")


def finish(folder):
    """Start on the folder as a worker does, and close every window."""
    with closing(Store(folder, create=True)) as store:
        pipeline = Pipeline(store)
        pipeline.execute(Apply(T0, [design()]))
        pipeline.advance(T0 + 9 * WINDOW)
        status = status_of(pipeline.table.experiments["shop"])
    return status.units, status.closed, total(status, "purchase")


def alter(folder, statement):
    with closing(sqlite3.connect(folder / FILE_NAME)) as db, db:
        assert db.execute(statement).rowcount != 0


def test_a_folder_has_one_worker_at_a_time(folder):
    with closing(Store(folder)) as first:
        Pipeline(first)
        with pytest.raises(FolderInUseError, match="is in use by another process"):
            finish(folder)
    assert finish(folder) == (300, 300, 100)


def test_a_command_needs_no_worker(folder):
    with EmbeddedDeployment(Store(folder)) as deployment:
        assert deployment.execute(Change(T0, "shop", "paused"))
        assert deployment.table().experiments["shop"].state == "paused"
    assert finish(folder) == (300, 300, 100)


def test_a_command_takes_over_when_the_process_that_it_waits_for_leaves(folder):
    other = Store(folder)
    other.lock()
    threading.Timer(0.3, other.close).start()
    with EmbeddedDeployment(Store(folder)) as deployment:
        assert deployment.execute(Change(T0, "shop", "paused"))


def test_a_failed_commit_leaves_nothing_in_memory_either(folder, monkeypatch):
    with closing(Store(folder)) as store:
        pipeline, visitor = Pipeline(store), [b'{"experiment":"shop","unit":"visitor"}']
        with monkeypatch.context() as patch:
            patch.setattr(store, "append_to_tally_log", lambda _: store._db.execute("no room"))
            with pytest.raises(UnavailableError):
                pipeline.advance(T0 + 9 * WINDOW)
        assert json.loads(pipeline.assign(visitor, T0)[0])["reason"] == "new"
    assert finish(folder) == (301, 301, 100)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        (f"PRAGMA user_version = {STORE_VERSION + 1}", f"has format version {STORE_VERSION + 1}"),
        ("PRAGMA application_id = 7", "is not an armstream database"),
        ("DELETE FROM deployment", "is damaged"),
        ("UPDATE deployment SET shards = 3", "is damaged"),
        ("UPDATE deployment SET shards = 1", "is damaged"),
        ("UPDATE logs SET data = x'00' WHERE log = 'shard' AND part = 1", "record 0 of shard 1 is damaged"),
        ("UPDATE logs SET data = replace(data, 'shop', 'shoe')", "record 0 of shard 0 is damaged"),
        ("UPDATE policies SET data = 'text' WHERE key = 'shop'", "row 'shop' of the policy table is damaged"),
        ("DELETE FROM logs WHERE log = 'shard' AND position = 2", "records were removed"),
        ("DELETE FROM logs WHERE log = 'shard' AND position >= 2", "records were removed"),
        ("DELETE FROM logs WHERE log = 'tally' AND position >= 2", "records were removed"),
    ],
)
def test_a_damaged_or_newer_folder_is_refused_by_name(folder, statement, message):
    alter(folder, statement)
    with pytest.raises(FormatError, match=message):
        finish(folder)


@pytest.mark.parametrize("statement", ["DELETE FROM policies", "DELETE FROM policies WHERE key = 'shop'"])
def test_lost_results_are_rebuilt_from_the_log(folder, statement):
    alter(folder, statement)
    assert finish(folder) == (300, 300, 100)


@pytest.mark.parametrize(
    "statement", ["UPDATE snapshots SET data = data", "UPDATE snapshots SET data = x'00'"]
)
def test_a_snapshot_only_shortens_recovery(tmp_path, statement, monkeypatch):
    monkeypatch.setattr(snapshots, "MIN_WORK_BETWEEN_SNAPSHOTS", 1)
    alter(fill(tmp_path), statement)
    assert finish(tmp_path) == (300, 300, 100)


def test_a_file_that_is_cut_short_or_overwritten_gives_the_right_results_or_an_error(folder):
    rng, path = random.Random(0), folder / FILE_NAME
    sound, refused = path.read_bytes(), 0
    damaged = [sound[:length] for length in (50, 4_096, len(sound) // 2, len(sound) - 4_096)]
    for start in range(0, len(sound), 4_096):
        damaged += [
            sound[:start] + page + sound[start + 4_096 :] for page in (bytes(4_096), rng.randbytes(4_096))
        ]
    for data in damaged:
        for leftover in folder.iterdir():
            leftover.unlink()
        path.write_bytes(data)
        try:
            assert finish(folder) == (300, 300, 100)
        except FormatError:
            refused += 1
    assert refused > len(damaged) / 2


def test_the_number_of_shards_cannot_change(folder):
    with pytest.raises(ArmstreamError, match="created with 2 shards, and cannot change to 4"):
        Store(folder, create=True, shards=4)


def test_reading_a_folder_that_is_not_there_creates_nothing(tmp_path):
    with pytest.raises(ArmstreamError, match="is not an armstream data folder"):
        Store(tmp_path / "typo")
    assert not list(tmp_path.iterdir())
