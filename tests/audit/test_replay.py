"""Each change is made with good checksums, and the replay has to name it and not one of its effects."""

import re

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stream_app.audit import learning
from stream_app.audit import logs as logs_module
from stream_app.audit.blocks import taking
from stream_app.audit.digest import Digest, Digester
from stream_app.audit.findings import Difference
from stream_app.audit.logs import Entry
from stream_app.audit.replay import replay
from stream_app.audit.tables import SCHEMAS, Tables
from stream_app.engine.assign.trace import TracedShard
from stream_app.engine.learn import counting, experiment
from stream_app.engine.learn import learning as learn
from stream_app.engine.learn.status import status_of
from stream_app.engine.log.cells import CLOSED, cells_of
from stream_app.engine.log.codec import pack
from stream_app.engine.log.framing import ENVELOPE_VERSION, MAGIC, seal, unseal
from stream_app.engine.log.records import (
    Apply,
    Change,
    Epochs,
    Exposures,
    Outcomes,
    PackedTexts,
    Tallies,
    Tick,
    Watermark,
)
from stream_app.engine.log.rows import Checkpoint, ExperimentRow, PackedArray
from stream_app.engine.log.snapshots import ShardHeader
from stream_app.engine.policy_table import PolicyTable
from stream_app.errors import FormatError
from stream_app.model.published import LivePolicy, Receipt
from stream_app.stats.evidence import Evidence
from tests.audit.forgery import Copy, adding
from tools.support.shop import START_MS, folder_logs, run_shop


def assert_differs(logs, pattern, expected=None):
    report = replay(logs, expected)
    assert not report.ok
    assert re.search(pattern, report.difference), report.difference


def retexting(column, text=b"#"):
    def change(block):
        texts = block.texts[column]
        texts.joined = text + texts.joined[len(text) :]

    return change


def setting(**fields):
    def change(record):
        for name, value in fields.items():
            setattr(record, name, value)

    return change


def moving_tickets(count):
    def change(record):
        record.epochs[0].tickets[0] -= count
        record.epochs[0].tickets[1] += count

    return change


def closing_one_more(record):
    cells = cells_of(record.tallies[-1]).copy()
    cells[1, CLOSED] += 1
    record.tallies[-1].packed_cells = cells.tobytes()


def scaling_statistics(factor):
    def change(row):
        for name, packed in row.statistics.items():
            if packed.array().dtype.kind == "f":
                row.statistics[name] = PackedArray.of(packed.array() * factor)

    return change


def test_an_untouched_log_gives_the_published_status(logs):
    report = replay(logs)
    published = PolicyTable({entry.label: entry.data for entry in logs.read("policies")}).experiments
    assert report.ok
    assert report.experiments == [status_of(published[name]) for name in sorted(published)]
    assert report.counts.exposures == report.counts.decisions.matched == 8 * 42 * 2
    assert report.counts.tallies.matched == len(logs.indices("tally", Tallies))
    assert report.counts.epochs.matched == sum(row.epoch + 1 for row in published.values())
    assert not any(each.unpublished or each.unchecked for each in report.counts.outputs().values())


def test_the_size_of_pages_changes_nothing(shop, monkeypatch):
    monkeypatch.setattr(logs_module, "PAGE_BYTES", 1)
    with folder_logs(shop.folder) as logs:
        assert replay(logs) == shop.report


@pytest.mark.parametrize(
    ("log", "kind", "change", "named"),
    [
        ("shard", Exposures, adding("ticket", 1), r"row 0 of record {} of shard 0.* has ticket"),
        ("shard", Exposures, adding("key", 1, row=3), r"row 3 of record {} of shard 0.* has key"),
        ("shard", Exposures, adding("salt", 1), r"record {} of shard 0.* has ticket"),
        ("shard", Exposures, adding("ts", 1), r'"id":"0-{}-0".*000\}}.*the log gives.*001\}}'),
        ("shard", Exposures, adding("input", 9), r"cannot take record {} of shard 0"),
        ("shard", Exposures, retexting(0), r"record {} of shard 0, for unit '#.* has key"),
        ("shard", Exposures, retexting(0, b"\xff"), r"record {} of shard 0 has malformed texts"),
        ("shard", Exposures, retexting(0, b"u" * 999), r"record {} of shard 0 has malformed texts"),
        ("shard", Outcomes, retexting(2), r"record {} of shard 0.* has metric key"),
        ("shard", Outcomes, retexting(1), r"record {} of shard 0.* has id key"),
        ("shard", Outcomes, adding("value", -1, row=slice(None)), r"the tally of record \d+ of shard 0, has"),
        ("shard", Epochs, moving_tickets(1_000), r"in record {} of shard 0 has tickets"),
        ("shard", Epochs, moving_tickets(1), r"unlike epoch \d+ of .* in record {} of shard 0"),
        ("shard", Epochs, moving_tickets(10**9), r"in record {} of shard 0 has tickets"),
        (
            "shard",
            Epochs,
            lambda r: setattr(r.epochs[0], "state", "stopped"),
            r"record {} of shard 0 has state",
        ),
        ("shard", Epochs, setting(algorithm=0), r"record {} of shard 0 names no algorithm"),
        ("shard", Epochs, setting(position=10**6), r"record {} of shard 0 was made from record 1000000"),
        ("tally", Tallies, closing_one_more, r"record {} of the tally log, the tally .* in arm 1 of epoch"),
        ("tally", Tallies, setting(unmatched=77), r"record {} of the tally log, .* has unmatched 77"),
        ("tally", Tallies, setting(shard=5), r"record {} of the tally log is from no shard"),
        ("tally", Change, setting(state="stopped"), r"has state 'running', and the log gives 'stopped'"),
        ("policies", ExperimentRow, setting(sums=[[0, 0], [0, 0]]), r"policy row .* has sums\[0\]"),
        (
            "policies",
            LivePolicy,
            lambda row: row.propensities.update(old=0.5),
            r"'policy/.* has propensities",
        ),
        ("policies", LivePolicy, setting(active=[]), r"policy row 'policy/.* has active"),
        ("policies", Receipt, setting(refusal="no"), r"policy row 'command/.* has accepted False"),
        ("policies", ExperimentRow, setting(winner=0), r"policy row .* has winner 0"),
        ("policies", ExperimentRow, scaling_statistics(1.00001), r"policy row .* has statistics\["),
        ("policies", ExperimentRow, lambda row: row.history.pop(), r"policy row .* has history"),
    ],
)
def test_an_altered_record_is_named(logs, log, kind, change, named):
    assert_differs(logs, named.format(logs.alter(log, kind, 1, change)))


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(data=st.data())
def test_no_change_to_a_records_bytes_passes_a_kept_digest_or_crashes_the_replay(shop, data):
    with folder_logs(shop.folder) as stored:
        logs = Copy.of(stored)
    entry = data.draw(st.sampled_from([*logs.entries["shard", 0], *logs.entries["tally", 0]]))
    kind, version, body, tail = unseal(entry.data)
    both = bytearray(body) + tail
    both[data.draw(st.integers(0, len(both) - 1))] ^= data.draw(st.sampled_from([1, 2, 16, 64, 128]))
    entry.data = seal(kind, version, bytes(both[: len(body)]), not tail, bytes(both[len(body) :]))
    try:
        assert not replay(
            logs, Digest.parse(shop.report.digest), tables=Tables(SCHEMAS, lambda *_: None, None)
        ).ok
    except FormatError as error:
        assert "algorithm version" in str(error)  # noqa: PT017


def test_an_epoch_that_does_not_fit_its_experiment_is_never_drawn_from(logs):
    logs.alter("shard", Epochs, 0, lambda record: setattr(record.epochs[0], "tickets", [10**7] * 100))
    with (
        pytest.raises(Difference, match=r"cannot take record 0 of shard 0: tickets .* among 3 arms"),
        taking(0, 0),
    ):
        TracedShard(ShardHeader(0)).trace(0, logs.record("shard", 0))


def test_an_altered_design_or_checkpoint_is_named(logs):
    logs.alter("policies", Checkpoint, 0, setting(unmatched=99))
    assert_differs(logs, "policy row '/checkpoint' .* has unmatched 99")
    logs.alter("tally", Apply, 0, lambda apply: apply.experiments.pop())
    assert_differs(logs, "epoch 0 of 'banni.* does not follow from record 0 of the tally log")


def test_a_block_in_the_wrong_shard_is_named(logs):
    index = logs.indices("shard", Outcomes, shard=1)[0]
    logs.entries["shard", 0].append(logs.entries["shard", 1][index])
    assert_differs(logs, "of shard 0, for unit .* has shard 0, and its text gives 1")


def test_the_removal_of_any_record_that_has_an_effect_is_caught(logs):
    logs.entries["policies", 0].reverse()
    for (log, _), entries in logs.entries.items():
        for index in (0, len(entries) // 2, len(entries) - 1):
            entry = entries.pop(index)
            assert not replay(logs).ok, (log, index)
            entries.insert(index, entry)
    assert replay(logs).ok


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda text: text.replace(b'"arm":"', b'"arm":"x', 1), r'is .*"arm":"x.*, and the log gives'),
        (lambda text: text + text.replace(b'"new"', b'"sticky"'), r'is .*"sticky".*, and the log gives'),
        (lambda text: text + text.replace(b'-0",', b'-999",'), r"-999.*no exposure in the log accounts"),
        (lambda text: text.split(b"\n", 1)[1], r"decision 0-\d+-0 is missing"),
        (lambda text: text + b"\x1b[2J", r"is '\\x1b\[2J'"),
    ],
)
def test_a_changed_decision_is_named_even_in_the_last_block(logs, change, named):
    entry = logs.unvouched().entries["decisions", 0][-1]
    entry.data = change(entry.data)
    assert_differs(logs, named)


@pytest.mark.parametrize("position", [-1, 0, 10**6])
def test_a_decision_without_an_exposure_is_named(logs, position):
    logs.entries["decisions", 0].append(Entry(position, b'{"id":"0-0-0"}\n'))
    assert_differs(logs, "no exposure in the log accounts for it")


def test_repeats_are_counted_and_a_repeat_with_other_contents_is_named(logs):
    logs.unvouched()
    tally, epochs = logs.indices("tally", Tallies)[2], logs.indices("shard", Epochs)[1]
    for log, index in [("decisions", 1), ("tally", tally), ("shard", epochs), ("policies", 0)]:
        logs.entries[log, 0].append(msgspec.structs.replace(logs.entries[log, 0][index]))
    assert all(each.repeats for each in replay(logs).counts.outputs().values())

    index = logs.alter("shard", Epochs, -1, moving_tickets(1))
    assert_differs(logs, f"in record {index} of shard 0 has tickets .* unlike")
    logs.entries["shard", 0].pop()
    index = logs.alter("tally", Tallies, -1, closing_one_more)
    assert_differs(logs, f"record {index} of the tally log")


def test_an_altered_sighting_is_named(logs):
    def count_one_more(record):
        rows = record.sightings[0].rows.copy()
        rows["counted"][0] += 1
        record.sightings[0].packed_rows = rows.tobytes()

    records = [logs.record("tally", index) for index in logs.indices("tally", Tallies)]
    nth = next(n for n, each in enumerate(records) if each.sightings and each.sightings[0].packed_rows)
    index = logs.alter("tally", Tallies, nth, count_one_more)
    assert_differs(logs, f"record {index} of the tally log, .* in the sightings of")


def test_a_tally_that_another_overtook_is_named(logs):
    own = [index for index in logs.indices("tally", Tallies) if logs.record("tally", index).shard == 0]
    entries = logs.entries["tally", 0]
    entries[own[-2]], entries[own[-1]] = entries[own[-1]], entries[own[-2]]
    assert_differs(logs, "of shard 0 is out of order")


def test_output_of_the_tail_is_awaited_until_a_worker_vouches_for_it(logs):
    logs.unvouched()
    lost = logs.entries["decisions", 0].pop()
    late = START_MS + 10**6
    last = logs.record("shard", logs.indices("shard", Watermark)[-1])
    last.at_ms = last.topics[0].marks_ms[0] = late
    logs.entries["shard", 1].append(Entry(0, pack(last)))
    logs.entries["tally", 0].append(Entry(0, pack(Change(late, "checkout", "paused"))))
    counts = replay(logs).counts
    assert counts.decisions.unpublished == lost.data.count(b"\n")
    assert (counts.tallies.unpublished, counts.epochs.unpublished, counts.policy_rows.unpublished) == (
        1,
        1,
        3,  # the experiment's, the receipt and the checkpoint
    )

    logs.acknowledged = [lost.position + 1, 0]
    assert_differs(logs, f"decision 0-{lost.position}-0 is missing")
    logs.acknowledged = [0, 10**6]
    assert_differs(logs, r"the tally of record \d+ of shard 1 is missing")


def test_in_a_folder_only_commands_can_wait_for_a_worker(logs):
    logs.entries["tally", 0].append(Entry(0, pack(Change(START_MS, "checkout", "paused"))))
    assert replay(logs).counts.epochs.unpublished == 1
    logs.entries["tally", 0].append(Entry(0, pack(Tick(START_MS))))
    assert_differs(logs, r"epoch \d+ of 'checkout' is missing from shard 0")


def test_a_gap_before_later_output_is_never_awaited(logs):
    logs.unvouched()
    removed = logs.entries["decisions", 1].pop(-2)
    assert_differs(logs, f"decision 1-{removed.position}-0 is missing")
    logs.entries["decisions", 1].append(removed)
    del logs.entries["policies", 0][logs.indices("policies", ExperimentRow)[0]]
    assert_differs(logs, "policy row 'checkout' .* is missing")


def test_another_processors_rounding_is_no_difference(tmp_path, monkeypatch):
    errors_of, to_tickets = Evidence.errors_of, experiment.to_tickets
    with monkeypatch.context() as other:
        other.setattr(
            Evidence, "errors_of", lambda self, p, n, s, q: errors_of(self, p, n, s * (1 + 1e-13), q)
        )
        other.setattr(
            experiment,
            "to_tickets",
            lambda p, enabled: (to_tickets(p, enabled) + np.r_[1, -1, 0][: len(p)]).tolist(),
        )
        run_shop(tmp_path)
    with folder_logs(tmp_path) as logs:
        assert replay(logs).difference is None


def test_an_older_algorithms_epochs_are_facts_and_its_counts_are_still_checked(logs, monkeypatch):
    monkeypatch.setattr(learning, "ALGORITHM_VERSION", learning.ALGORITHM_VERSION + 1)
    for module in (learn, counting):
        monkeypatch.setattr(module, "ALGORITHM_VERSION", learning.ALGORITHM_VERSION)
    monkeypatch.setattr(experiment, "to_tickets", lambda p, _: [10**9 // len(p)] * len(p))
    counts = replay(logs).counts
    assert (counts.epochs.matched, counts.policy_rows.unchecked, counts.decisions.matched) == (0, 2, 672)
    assert counts.epochs.unchecked > 5
    logs.alter("policies", ExperimentRow, 0, lambda row: row.units.reverse())
    assert_differs(logs, r"has units\[0\]")


def test_a_newer_algorithm_or_record_is_refused_and_a_damaged_record_is_a_difference(logs):
    newer = Copy.of(logs)
    newer.alter("shard", Epochs, 0, setting(algorithm=999))
    with pytest.raises(FormatError, match="record 0 of shard 0 was made by algorithm version 999"):
        replay(newer)
    entry = logs.entries["shard", 1][4]
    entry.data = entry.data[:-1]
    assert_differs(logs, "record 4 of shard 1 is damaged")
    entry.data = MAGIC + bytes([ENVELOPE_VERSION + 1]) + entry.data[3:]
    with pytest.raises(FormatError, match="record 4 of shard 1 has format version"):
        replay(logs)


def test_a_digest_holds_for_a_grown_log_and_for_no_other(logs, tmp_path):
    kept = Digest.parse(replay(logs).digest)
    assert str(kept) == logs.digest()
    logs.entries["shard", 0].append(logs.entries["shard", 0][logs.indices("shard", Watermark)[0]])
    grown = replay(logs, kept)
    assert grown.digest == logs.digest() != str(kept)

    # Nothing that was published depends on an outcome whose window is open.
    logs.alter("shard", Outcomes, -1, adding("value", 1))
    assert replay(logs).ok
    assert_differs(logs, "no longer start with what had the expected digest", kept)
    logs.entries["shard", 0].pop()
    assert_differs(logs, r"shard 0 has \d+ records, and had \d+", Digest.parse(grown.digest))
    assert_differs(logs, "digest is of 1 shards", Digest((1, 1), "0" * 64))


def test_raw_ids_can_be_erased_under_a_digest(logs):
    kept = Digest.parse(replay(logs).digest)

    def erase(block):
        block.raw_ids = [PackedTexts(b"", bytes(len(column.packed_lengths))) for column in block.raw_ids]

    for kind in (Exposures, Outcomes):
        for nth in range(len(logs.indices("shard", kind))):
            logs.alter("shard", kind, nth, erase)
    assert not any(b"order-u" in entry.data or b"u10" in entry.data for entry in logs.read("shard"))
    digester = Digester(logs.extent, kept)
    for index, log in enumerate([("tally", 0), ("shard", 0), ("shard", 1)]):
        list(digester.hashing(index, logs.read(*log)))
    assert digester.finish() == kept
