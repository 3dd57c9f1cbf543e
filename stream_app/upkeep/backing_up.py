"""Writes a deployment's state to a file, while its workers go on."""

from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from pathlib import Path

from stream_app.audit.logs import (
    CutWhileReadingError,
    Entry,
    Progress,
    entries_of_parts,
    no_progress,
    parts_of_entries,
)
from stream_app.audit.opening import logs_of
from stream_app.audit.spool import Spool
from stream_app.engine.assign.snapshots import parts_of
from stream_app.engine.log.codec import pack
from stream_app.engine.log.records import NEVER_MS
from stream_app.engine.log.rows import pack_row
from stream_app.runtime.clock import wall_ms
from stream_app.runtime.deployment import Deployment
from stream_app.upkeep.backup_file import BackupWriter, Contents, writing
from stream_app.upkeep.capturing import Capture
from stream_app.upkeep.splitting import check_split, split

ATTEMPTS = 5


def back_up(
    deployment: Deployment, out: Path, shards: int | None = None, progress: Progress = no_progress
) -> Contents:
    """`shards` is that of the backup, if it is to have more than the deployment."""
    for _ in range(ATTEMPTS - 1):
        with suppress(CutWhileReadingError):
            return _attempt(deployment, out, shards, progress)
    return _attempt(deployment, out, shards, progress)


def _attempt(deployment: Deployment, out: Path, shards: int | None, progress: Progress) -> Contents:
    with writing(out) as writer, closing(Spool(Entry)) as snapshots:
        unread = deployment.await_inputs()
        # Copied first, since workers go on to replace them by ones from beyond the extent.
        for number in range(deployment.shards):
            for entry in entries_of_parts(deployment.live_snapshot(number)):
                snapshots.add(entry.position, entry, number)

        def snapshot_of(number: int) -> dict[bytes, bytes]:
            progress(number, deployment.shards)
            return parts_of_entries(entry for _, entry in snapshots.read(number))

        input_offsets, table = deployment.input_offsets(), deployment.table()
        with logs_of(deployment) as logs:
            contents = write_shards(writer, Capture(table, logs), snapshot_of, shards)
        contents.input_offsets, contents.unread = input_offsets, unread
        contents.read_until_ms = deployment.read_until_ms(input_offsets, contents.read_until_ms)
        writer.finish(contents)
        return contents


def write_shards(
    writer: BackupWriter,
    capture: Capture,
    snapshot_of: Callable[[int], Mapping[bytes, bytes]],
    shards: int | None,
) -> Contents:
    """It holds one shard's state at a time. Of the inputs, the contents then know only the watermark."""
    logs, shards = capture.logs, shards or capture.logs.extent.shards
    check_split(logs, shards)
    rows = {key: pack_row(row) for key, row in capture.table.rows.items()}
    contents = Contents(wall_ms(), rows, [], {}, NEVER_MS, 0, 0, 0)
    for number in range(logs.extent.shards):
        shard = capture.shard(number, snapshot_of(number))
        for state in split(shard, logs, shards):
            writer.add_shard(state.header.shard, parts_of(state))
            del state
        contents.read_until_ms = min(contents.read_until_ms, shard.header.watermark_ms)
        contents.next_id = max(contents.next_id, shard.header.position + shard.header.id_offset)
        contents.units += shard.units.size
        del shard
    contents.tallies = list(map(pack, capture.uncounted))
    contents.unconfirmed_decisions = capture.unconfirmed_decisions
    return contents
