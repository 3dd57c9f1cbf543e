"""A savepoint stands in for the logs before it, whatever crashes and zombies did around it."""

from functools import cache

import msgspec
import pytest

from stream_app.audit.archive_replay import replay_archive
from stream_app.audit.digest import Digest
from stream_app.audit.export import export
from stream_app.audit.logs import Entry
from stream_app.audit.replay import replay
from stream_app.engine.log.codec import pack
from stream_app.engine.log.records import Epochs, Erasure, Exposures, Save
from stream_app.engine.log.rows import RetentionRow, pack_row, read_row
from stream_app.errors import FormatError, UnavailableError
from stream_app.upkeep.retention import Retention
from tests.audit.forgery import Copy, adding
from tests.audit.test_faulty_runs import Watched, logs_of


class Marked(Watched):
    def _pass_time(self):
        if self._passes % 20 == 10 and not self.cluster.healthy:
            self.cluster.tally_log.append(pack(Save(self.cluster.now_ms, 1)))
        super()._pass_time()


@cache
def history(seed):
    simulation = Marked(seed)
    return logs_of(simulation.run(steps=1_000), compact=seed % 2), simulation.moments


def cut_copy(seed=0, nth=0):
    whole = history(seed)[0]
    entries = {key: [msgspec.structs.replace(each) for each in log] for key, log in whole.entries.items()}
    return Copy(entries, whole.acknowledged, False).cut(whole.indices("tally", Save)[nth])


@pytest.mark.parametrize("seed", range(4))
def test_each_savepoint_from_the_last_gives_the_same_results_and_digest(seed):
    logs = history(seed)[0]
    whole, saves, in_flight = replay(logs), logs.indices("tally", Save), 0
    assert whole.digest == logs.digest()
    assert len(saves) >= 2
    for position in saves:
        logs = logs.cut(position)
        report = replay(logs)
        assert (report.difference, report.digest) == (None, whole.digest)
        assert report.experiments == whole.experiments
        in_flight += report.counts.tallies.unchecked
    assert report.counts.exposures < whole.counts.exposures
    assert in_flight, "tallies should have crossed a cut"


def test_an_earlier_digest_holds_until_the_cut_passes_it():
    logs, moments = history(0)
    found = set()
    for position in logs.indices("tally", Save)[::2]:
        cut = logs.cut(position)
        for digest in (Digest.parse(earlier.digest()) for earlier in moments):
            overlaps = all(
                n >= kept.start for n, kept in zip(digest.lengths, cut.extent.positions, strict=True)
            )
            report = replay(cut, digest)
            assert report.ok == overlaps
            assert overlaps or "only an archive of the records in between" in report.difference
            found.add(overlaps)
    assert found == {True, False}


def test_an_earlier_archive_and_a_later_one_vouch_for_each_other(tmp_path):
    earlier, later = tmp_path / "earlier", tmp_path / "later"
    first, second = export(history(0)[0], earlier), export(cut_copy(nth=1), later)
    assert replay_archive(later, Digest.parse(first.digest)) == second
    assert replay_archive(earlier, Digest.parse(second.savepoint)).ok


def test_a_savepoint_with_another_past_breaks_the_chain():
    logs, digest = cut_copy(), Digest.parse(history(0)[0].digest())
    logs.savepoint.hashes[1] = bytes(32)
    assert "no longer start with" in replay(logs, digest).difference


def test_a_change_after_the_savepoint_is_still_found():
    logs = cut_copy()
    logs.alter("shard", Exposures, -1, adding("key", 1))
    assert "its text gives" in replay(logs).difference


def test_changed_totals_in_a_savepoint_are_found():
    logs = cut_copy()
    (entry,) = (each for each in logs.entries["savepoint", 0] if each.label == "row:steady")
    row = read_row("steady", entry.data)
    row.units[0] += 1
    entry.data = pack_row(row)
    assert "policy row 'steady'" in replay(logs).difference


def test_an_epoch_that_claims_to_be_from_before_the_savepoint_is_found():
    logs = cut_copy()
    record = logs.record("shard", logs.indices("shard", Epochs)[0])
    record.position = logs.savepoint.position
    logs.entries["shard", 0].append(Entry(0, pack(record)))
    assert "which the savepoint does not know" in replay(logs).difference


@pytest.mark.parametrize(
    ("after", "named"), [(1, "no command asked for"), (0, "the savepoint does not know")]
)
def test_an_erasure_that_nobody_asked_for_is_found(after, named):
    logs = cut_copy()
    logs.entries["shard", 0].append(Entry(0, pack(Erasure(logs.savepoint.position + after, 0, [7]))))
    assert named in replay(logs).difference


@pytest.mark.parametrize("lost", ["row:steady", "manifest:", "chunk:"])
def test_a_savepoint_that_lacks_a_part_is_refused(lost):
    logs = cut_copy()
    logs.entries["savepoint", 0] = [e for e in logs.entries["savepoint", 0] if not e.label.startswith(lost)]
    with pytest.raises(FormatError, match="missing"):
        replay(logs)


def test_nothing_is_saved_past_what_a_shard_has_published():
    logs = history(0)[0]
    with pytest.raises(UnavailableError, match="shard 0 has not come that far"):
        Copy(logs.entries, logs.acknowledged, False).unvouched().cut(logs.indices("tally", Save)[0])


def test_records_are_cut_before_they_are_as_old_as_the_retention():
    retention, row, ages = Retention.parse("8h"), RetentionRow(), []
    for now_ms in range(0, 40 * 3_600_000, 60_000):
        if retention.save_is_due(row, now_ms):
            row.retention_ms, row.saves = retention.duration_ms, [*row.saves, (now_ms, now_ms)]
        if (position := retention.place_to_cut(row, now_ms)) >= 0:
            assert retention.cut_deadline_ms(row, position) == position + retention.duration_ms
            ages.append((now_ms - position) / 3_600_000)
    assert (min(ages), round(max(ages))) == (6, 7)
    assert Retention(0).place_to_cut(row, 10**12) == -1
