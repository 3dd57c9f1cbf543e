"""Makes a new deployment of a backup: one whose logs are cut at a savepoint at position 0."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

from stream_app.audit.logs import Progress, no_progress
from stream_app.engine.assign.rebasing import rebase
from stream_app.engine.assign.snapshots import parts_of, state_of
from stream_app.engine.assign.state import ShardState
from stream_app.engine.learn.rebasing import rebased_receipts, rebased_rows, rebased_tallies
from stream_app.engine.log.codec import pack, unpack
from stream_app.engine.log.records import Barrier, Save, Tallies
from stream_app.engine.log.rows import SAVEPOINT_KEY, ExperimentRow, Row, pack_row
from stream_app.engine.log.savepoints import Savepoint, parts_of_rows, prefix_of
from stream_app.engine.policy_table import PolicyTable
from stream_app.errors import FormatError
from stream_app.model.published import POLICY_PREFIX, RECEIPT_PREFIX, Receipt
from stream_app.model.wording import date_and_time
from stream_app.runtime.destination import Destination, Origin
from stream_app.stats.learner import ALGORITHM_VERSION
from stream_app.upkeep.backup_file import BackupReader

# Ids start from a clock that runs faster than any shard's log grows. So they are above those that the old
# deployment gave after the backup, and those of any earlier restore.
IDS_SINCE_MS = 1_767_225_600_000  # 2026
IDS_A_MILLISECOND = 10


def restore(backup: BackupReader, into: Destination, now_ms: int, progress: Progress = no_progress) -> None:
    """It reads all of the backup before it writes, and holds one shard's state at a time."""
    contents, shards = backup.contents, backup.shards
    with _naming(backup):
        table, tallies = _readable_parts(backup)
    starts = into.begin(
        Origin(backup.checksum, shards, table.sources, contents.input_offsets, contents.read_until_ms)
    )
    id_offset = max(contents.next_id, (now_ms - IDS_SINCE_MS) * IDS_A_MILLISECOND)
    saved = rebased_rows(table, starts)
    saved_rows = {key: pack_row(row) for key, row in saved.items()}
    for number in range(shards):
        progress(number, shards)
        parts = _rebased_parts(backup, number, id_offset) | (parts_of_rows(saved_rows) if number == 0 else {})
        into.put_shard(number, pack(Barrier(0)), {prefix_of(0) + key: data for key, data in parts.items()})
        del parts
    # So a digest of the new logs also vouches for the backup that they began from.
    hashes = [hashlib.sha256(b"%s%d" % (backup.checksum, log)).digest() for log in range(shards + 1)]
    own = Receipt(0, now_ms, "restore", f"restore the backup of {date_and_time(contents.taken_ms)}", None)
    others: dict[str, Row] = {
        SAVEPOINT_KEY: Savepoint(0, contents.taken_ms, [0] * shards, hashes, id_offset),
        **{f"{RECEIPT_PREFIX}{each.position}": each for each in [*rebased_receipts(table), own]},
        **{
            POLICY_PREFIX + k: row.live_policy() for k, row in saved.items() if isinstance(row, ExperimentRow)
        },
    }
    into.finish(
        [pack(record) for record in (Save(contents.taken_ms, 0), *rebased_tallies(tallies))],
        {key: pack_row(row) for key, row in others.items()} | saved_rows,
    )


def _readable_parts(backup: BackupReader) -> tuple[PolicyTable, list[Tallies]]:
    """The shards' states are only tried."""
    table = PolicyTable(backup.contents.policy_rows)
    if any(row.algorithm > ALGORITHM_VERSION for row in table.experiments.values()):
        raise FormatError("a newer algorithm made its results; upgrade armstream")
    for number in range(backup.shards):
        try:
            _state(backup, number)
        except (LookupError, ValueError, TypeError) as error:
            raise FormatError(f"shard {number} is damaged, or a newer release wrote it: {error}") from None
    return table, [unpack(data, (Tallies,), "a tally") for data in backup.contents.tallies]


def _state(backup: BackupReader, number: int) -> ShardState:
    return ShardState(*state_of(number, backup.parts(number)))


def _rebased_parts(backup: BackupReader, number: int, id_offset: int) -> dict[bytes, bytes]:
    state = _state(backup, number)
    rebase(state, id_offset)
    return parts_of(state)


@contextmanager
def _naming(backup: BackupReader) -> Iterator[None]:
    try:
        yield
    except FormatError as error:
        raise type(error)(f"cannot restore {backup.path}: {error}") from None
