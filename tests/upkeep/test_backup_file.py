"""What a backup holds, and what `backup` and `restore` refuse, on data folders."""

import hashlib
import json
import shutil
from contextlib import closing

import pytest

from stream_app.audit.explain import explain
from stream_app.audit.export import export
from stream_app.audit.folder import FolderLogs
from stream_app.engine.keys import locate
from stream_app.engine.learn.status import status_of
from stream_app.engine.log.codec import pack
from stream_app.engine.log.records import Change, Forget
from stream_app.errors import ArmstreamError, FormatError, NewerFormatError
from stream_app.runtime.embedded.store import Store
from stream_app.upkeep.backup_file import MAGIC, reading
from tests.upkeep.backups import DAY_MS, back_up_folder, restore_folder, running
from tools.fixtures import FIXTURES
from tools.support.shop import START_MS, events, run_shop
from tools.support.workers import armstream

LATER_MS = START_MS + DAY_MS
UNITS = [f"u{number}" for number in range(320)]


@pytest.fixture
def shop(tmp_path):
    run_shop(tmp_path / "shop")
    return tmp_path / "shop"


@pytest.fixture
def backup(shop, tmp_path):
    back_up_folder(shop, tmp_path / "shop.backup")
    return tmp_path / "shop.backup"


def visit(pipeline, units):
    exposures = events(*({"experiment": "checkout", "unit": unit} for unit in units))
    return list(map(json.loads, pipeline.assign(exposures, LATER_MS)))


def future_of(folder):
    """Its units' draws, and its results once every window has closed."""
    with running(folder) as pipeline:
        draws = [(d["reason"], d["arm"], d["propensity"], d["epoch"]) for d in visit(pipeline, UNITS)]
        pipeline.advance(LATER_MS + DAY_MS)
        rows = pipeline.table.experiments
        return draws, {name: (row.state, row.units, row.closed, row.sums) for name, row in rows.items()}


@pytest.mark.parametrize("fixture", sorted(FIXTURES.glob("records*")), ids=lambda path: path.name)
def test_a_folder_of_any_format_is_only_read_and_its_copy_has_the_same_future(fixture, tmp_path):
    old = shutil.copytree(fixture / "data", tmp_path / "old")
    back_up_folder(old, tmp_path / "backup")
    assert {p.name: p.read_bytes() for p in old.iterdir()} == {
        p.name: p.read_bytes() for p in (fixture / "data").iterdir()
    }
    future = future_of(restore_folder(tmp_path / "backup", tmp_path / "new"))
    assert future == future_of(old)
    assert future[0][0][0] == "sticky"


def test_it_holds_no_ids(backup):
    with reading(backup) as found:
        parts = [data for shard in range(found.shards) for data in found.parts(shard).values()]
    assert not any(b"order-u" in data or b"u317" in data for data in parts)


def test_commands_that_no_worker_has_obeyed_are_in_it(shop, tmp_path):
    (shard,), (key,) = locate([b"u7"], 2)
    with closing(Store(shop)) as store, store.transaction():
        store.append_to_tally_log(pack(Forget(LATER_MS - 1, {int(shard): [int(key)]})))
        store.append_to_tally_log(pack(Change(LATER_MS, "checkout", "paused")))
    back_up_folder(shop, tmp_path / "backup")
    with running(restore_folder(tmp_path / "backup", tmp_path / "new")) as pipeline:
        assert [each["reason"] for each in visit(pipeline, ["u7", "u8"])] == ["paused", "sticky"]
        pipeline.execute(Change(LATER_MS, "checkout", "running"))
        assert [each["reason"] for each in visit(pipeline, ["u7", "u8"])] == ["new", "sticky"]
        verbs = [each.command.split()[0] for each in pipeline.table.receipts()]
    assert verbs == ["apply", "pause", "resume", "ship", "forget", "pause", "restore", "resume"]


def test_ids_rise_with_each_restore_even_if_the_clock_is_behind(shop, backup, tmp_path):
    folders = [shop, *(restore_folder(backup, tmp_path / f"{ms}", LATER_MS + ms) for ms in (0, 1))]
    positions = []
    for folder in folders:
        with running(folder) as pipeline:
            positions.append(int(visit(pipeline, ["u0"])[0]["id"].split("-")[1]))
    back_up_folder(folders[-1], tmp_path / "second.backup")
    with running(restore_folder(tmp_path / "second.backup", tmp_path / "behind", now_ms=0)) as pipeline:
        positions.append(int(visit(pipeline, ["u0"])[0]["id"].split("-")[1]))
    assert positions == sorted(set(positions))


def test_export_and_explain_work_on_a_restored_folder(backup, tmp_path):
    with running(restore_folder(backup, tmp_path / "new")) as pipeline:
        (decision,) = visit(pipeline, ["newcomer"])
        pipeline.advance(LATER_MS + DAY_MS)
        logs = FolderLogs(pipeline.store)
        assert explain(logs, "checkout", "newcomer").draw.arm == decision["arm"]
        assert export(logs, tmp_path / "archive").ok


def test_a_split_backup_has_the_same_future_and_goes_on_from_the_rewards_so_far(shop, tmp_path):
    now_ms, results = START_MS + 32_000, []
    with running(shop) as pipeline:
        shards, keys = locate([unit.encode() for unit in UNITS[-10:]], 2)
        pipeline.execute(Forget(now_ms, {shard: keys[shards == shard].tolist() for shard in range(2)}))
    back_up_folder(shop, tmp_path / "backup", shards=6)
    for folder in (shop, restore_folder(tmp_path / "backup", tmp_path / "new")):
        with running(folder) as pipeline:
            orders = ({"unit": unit, "metric": "revenue", "value": 40} for unit in UNITS)
            pipeline.record(events(*orders), now_ms)
            pipeline.advance(now_ms)
            so_far = [arm.so_far for arm in status_of(pipeline.table.experiments["checkout"]).arms]
        results.append((so_far, future_of(folder)))
    assert results[0] == results[1]
    assert pipeline.store.shards == 6


def test_only_whole_logs_are_split_and_only_evenly(shop, backup, tmp_path):
    with pytest.raises(ArmstreamError, match="must be a multiple of this deployment's 2"):
        back_up_folder(shop, tmp_path / "split", shards=3)
    with pytest.raises(ArmstreamError, match="without the earlier ids"):
        back_up_folder(restore_folder(backup, tmp_path / "new"), tmp_path / "split", shards=4)


def resealed(data):
    return data[:-32] + hashlib.sha256(data[:-32]).digest()


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda data: b"", "is not a file that `armstream backup` wrote"),
        (lambda data: b"SQLite format 3\0" + data, "is not a file that `armstream backup` wrote"),
        (lambda data: data[:20], "damaged or cut short"),
        (lambda data: data[:-1], "damaged or cut short"),
        (lambda data: data + b"\n", "damaged or cut short"),
        (lambda data: data[:500] + bytes([data[500] ^ 1]) + data[501:], "damaged or cut short"),
        (lambda data: resealed(data[:18] + bytes(32)), "is damaged"),
        (lambda data: resealed(data[:-40] + b"\xff" * 40), "is damaged"),
        (lambda data: resealed(data[:18] + b"\x7f" + data[19:]), "is damaged"),
        (lambda data: resealed(data[:26] + bytes(8) + data[34:]), "is damaged"),
        (lambda data: MAGIC + b"\0\2" + data[18:], "has format version 2, and this release reads up to"),
    ],
)
def test_a_bad_file_is_refused_before_anything_is_written(backup, tmp_path, change, complaint):
    backup.write_bytes(change(backup.read_bytes()))
    with pytest.raises(FormatError, match=complaint):
        restore_folder(backup, tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_a_newer_record_within_it_is_refused_before_anything_is_written(backup, tmp_path, monkeypatch):
    monkeypatch.setattr("stream_app.engine.log.snapshots.Manifest.version", 1)
    with pytest.raises(NewerFormatError, match=r"cannot restore .*backup: .*upgrade armstream"):
        restore_folder(backup, tmp_path / "new")
    assert not (tmp_path / "new").exists()


def interrupt(done, total):
    if done:
        raise KeyboardInterrupt


def test_a_backup_never_overwrites_and_leaves_no_half_file(shop, tmp_path):
    out = tmp_path / "backups" / "one"
    with pytest.raises(ArmstreamError, match=r"cannot write .* No such file"):
        back_up_folder(shop, out)
    out.parent.mkdir()
    with pytest.raises(KeyboardInterrupt):
        back_up_folder(shop, out, progress=interrupt)
    assert not list(out.parent.iterdir())
    for _ in ("another took the name meanwhile", "it was there before"):
        with pytest.raises(ArmstreamError, match="never overwrites"):
            back_up_folder(shop, out, progress=lambda *_: out.write_text("mine"))
        assert [(path, path.read_text()) for path in out.parent.iterdir()] == [(out, "mine")]


def test_an_interrupted_restore_keeps_workers_out_until_it_is_run_again(shop, backup, tmp_path):
    new = tmp_path / "new"
    with pytest.raises(KeyboardInterrupt):
        restore_folder(backup, new, progress=interrupt)
    with pytest.raises(ArmstreamError, match="has not finished"):
        Store(new, create=True)
    assert future_of(restore_folder(backup, new)) == future_of(shop)
    with pytest.raises(ArmstreamError, match="holds a deployment"):
        restore_folder(backup, new)
    assert sorted(path.name for path in new.iterdir()) == ["armstream.sqlite", "lock"]


def test_another_number_of_shards_is_refused(backup, tmp_path):
    done = armstream("restore", backup, "--data-dir", tmp_path / "new", "--shards", 8)
    assert (done.returncode, "--shards is 8, and the backup has 2" in done.stderr) == (2, True)
    assert not (tmp_path / "new").exists()
