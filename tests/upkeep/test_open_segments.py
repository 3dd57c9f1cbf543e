"""Open windows keep their segments and covariates through savepoints, backups and erasures."""

import shutil
import struct
from collections import Counter
from contextlib import closing
from types import SimpleNamespace

import pytest

from stream_app.audit.archive_replay import replay_archive
from stream_app.audit.explain import explain
from stream_app.audit.export import export
from stream_app.audit.folder import FolderLogs
from stream_app.audit.prose import story_lines
from stream_app.engine.assign.snapshots import state_of
from stream_app.engine.keys import locate
from stream_app.engine.log.codec import encode, pack
from stream_app.engine.log.records import Forget, Save, Tallies, read_tally_record
from stream_app.model.segments import label_of
from stream_app.runtime.embedded.deployment import EmbeddedDeployment
from stream_app.runtime.embedded.pipeline import Pipeline
from stream_app.runtime.embedded.store import Store
from stream_app.upkeep.backup_file import reading
from stream_app.upkeep.cutting import cut
from tests.audit.archived import rows_of
from tests.upkeep.backups import DAY_MS, back_up_folder, restore_folder, running
from tools.simulator.details import extras_of
from tools.support.app import NAMES, UNDECLARED, recount, run_app
from tools.support.queries import segment_totals
from tools.support.rig import T0


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    """One of the units with every window open is forgotten."""
    folder = tmp_path_factory.mktemp("app") / "data"
    with closing(Store(folder, create=True, shards=2)) as store:
        pipeline = Pipeline(store)
        visits = run_app(pipeline, T0, rounds=4, count=40)
        forgotten, *others = (visit for visit in visits[-80:] if visit.spend and len(visit.covariates) == 2)
        shard, key = locate([forgotten.unit.encode()], 2)
        pipeline.execute(Forget(T0 + 760, {int(shard[0]): [int(key[0])]}))
    return SimpleNamespace(
        folder=folder, visits=visits, still_open=visits[-80:], forgotten=forgotten, others=others
    )


def save(folder, at_ms):
    with EmbeddedDeployment(Store(folder)) as deployment:
        pipeline, position = Pipeline(deployment.store), deployment.append(pack(Save(at_ms, 1)))
        pipeline.catch_up()
        cut(deployment, position)


def products_of(logs):
    """By experiment, segment and arm: the sum of the covariate times the spend, over the logs' tallies."""
    found = Counter()
    for entry in logs.read("tally"):
        record = read_tally_record(entry.data, entry.position)
        for tally in record.tallies if isinstance(record, Tallies) else ():
            for name, segment, arm, numbers in extras_of(tally):
                if name == "covariate1":
                    platform = ("ios", "android", "other")[segment]
                    found[tally.experiment, f"platform={platform}", ("control", "green")[arm]] += numbers[6]
    return +found


@pytest.mark.parametrize("shards", [None, 2, 6], ids=["cut", "restored", "restored into more shards"])
def test_they_close_as_they_would_have(app, shards, tmp_path):
    folder = shutil.copytree(app.folder, tmp_path / "data")
    if shards:
        back_up_folder(folder, tmp_path / "backup", shards=shards)
        folder = restore_folder(tmp_path / "backup", tmp_path / "new")
    else:
        save(folder, T0 + 761)
    with running(folder) as pipeline:
        pipeline.advance(T0 + DAY_MS)
        logs = FolderLogs(pipeline.store)
        report = export(logs, tmp_path / "archive")
        for visit in app.others[:4]:
            draw = explain(logs, visit.experiment, visit.unit).draw
            assert (label_of(draw.segment), draw.covariates) == (visit.segment, visit.covariates)
        assert explain(logs, app.forgotten.experiment, app.forgotten.unit).draw is None
        products = products_of(logs)
    assert replay_archive(tmp_path / "archive") == report
    assert segment_totals(report.experiments) == recount(app.visits)
    rows, wanted = rows_of(tmp_path / "archive", "units"), Counter()
    assert sorted((r["experiment"], r["segment"], r["arm"], r["covariates"] or []) for r in rows) == sorted(
        (v.experiment, v.segment, v.decision["arm"], list(v.covariates.items())) for v in app.still_open
    )
    for visit in app.still_open:
        wanted[visit.experiment, visit.segment, visit.decision["arm"]] += (
            visit.covariates.get("spend", 0) * visit.spend
        )
    assert products == +wanted


def test_a_closed_unit_keeps_no_attribute_but_what_its_tickets_tell(app, tmp_path):
    folder = shutil.copytree(app.folder, tmp_path / "data")
    with running(folder) as pipeline:
        pipeline.advance(T0 + DAY_MS)
    save(folder, T0 + DAY_MS)
    with closing(Store(folder)) as store:
        for visit in app.others[:8]:
            story = explain(FolderLogs(store), visit.experiment, visit.unit)
            is_known = visit.experiment == NAMES[0]
            assert (label_of(story.draw.segment), story.draw.covariates) == (visit.segment * is_known, {})
            assert ("Segment: gone" in "".join(story_lines(story))) != is_known
    back_up_folder(folder, tmp_path / "backup")
    assert not any(len(tables["covariates"]) for _, tables in states_in(tmp_path / "backup"))


def states_in(path):
    with reading(path) as backup:
        return [state_of(number, backup.parts(number)) for number in range(backup.shards)]


def test_a_snapshot_has_the_declared_attributes_alone(app, tmp_path):
    back_up_folder(app.folder, tmp_path / "backup")
    states = states_in(tmp_path / "backup")
    kept = [value for _, tables in states for value in tables["covariates"]["value"].tolist()]
    assert sorted(kept) == sorted(value for visit in app.visits for value in visit.covariates.values())
    stored = b"".join(encode(header) + b"".join(map(bytes, tables.values())) for header, tables in states)
    balances = (struct.pack(form, UNDECLARED["balance"]) for form in ("<f", "<d"))
    assert b"android" in stored
    assert not any(each in stored for each in (b"blackberry", b"platinum", b"example.com", *balances))
