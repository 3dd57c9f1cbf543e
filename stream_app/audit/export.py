"""Writes an archive."""

import shutil
from contextlib import ExitStack
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from stream_app.audit import archive
from stream_app.audit.background import Behind
from stream_app.audit.findings import Report
from stream_app.audit.logs import Logs, Meter, Progress, no_progress
from stream_app.audit.replay import replay
from stream_app.audit.results import CODED_SCHEMAS, SCHEMAS
from stream_app.errors import ArmstreamError

_FEW_VALUES = ["experiment", "arm", "propensity", "epoch", "reason", "state", "metric", "value"]


def export(
    logs: Logs, out: Path, copying: Progress = no_progress, replaying: Progress = no_progress
) -> Report:
    """Copies the logs, and replays the copy to make the tables. The manifest comes last.

    Logs with a difference are still archived, as evidence, but without tables.
    """
    try:
        existed = out.exists()
        if existed and not (out.is_dir() and not any(out.iterdir())):
            raise ArmstreamError(f"{out} exists; an archive needs a new or empty folder")
        (out / "logs").mkdir(parents=True)
        try:
            return _fill(out, logs, copying, replaying)
        except BaseException:
            shutil.rmtree(out / "logs")
            for name in [archive.MANIFEST, archive.CHECKSUMS, *map(archive.table_file, SCHEMAS)]:
                (out / name).unlink(missing_ok=True)
            if not existed:
                out.rmdir()
            raise
    except OSError as error:
        raise ArmstreamError(f"cannot write the archive {out}: {error.strerror or error}") from None


def _writer(path: Path, table: str) -> pq.ParquetWriter:
    return pq.ParquetWriter(
        path,
        CODED_SCHEMAS[table],
        compression={name: "snappy" if name in _FEW_VALUES else "zstd" for name in SCHEMAS[table].names},
        use_dictionary=_FEW_VALUES,
        write_statistics=[*_FEW_VALUES, "ts"],  # ids are in no order, so their ranges would spare no reading
        store_schema=False,  # so that readers see coded columns as strings
    )


def _fill(folder: Path, logs: Logs, copying: Progress, replaying: Progress) -> Report:
    meter = Meter(copying, logs.extent.records)
    for log, shard in archive.logs_in(logs.extent):
        entries = logs.read(log, shard)
        counted = meter.counting(entries) if log in ("shard", "tally") else entries
        archive.write_log(folder / archive.log_file(log, shard), counted)
    kept_from = [logs.decisions_kept_from(shard) for shard in range(logs.extent.shards)]
    manifest = archive.Manifest(archive.FORMAT_NAME, archive.ARCHIVE_VERSION, logs.extent, kept_from)
    paths = {table: folder / archive.table_file(table) for table in SCHEMAS}
    with ExitStack() as stack:
        writers = {table: stack.enter_context(_writer(path, table)) for table, path in paths.items()}
        behind = {table: stack.enter_context(Behind(writer.write_batch)) for table, writer in writers.items()}

        def write(table: str, rows: pa.RecordBatch) -> None:
            if len(rows):
                behind[table].put(rows)

        report = replay(archive.Archive(folder, manifest), None, replaying, write)
    if not report.ok:
        for path in paths.values():
            path.unlink()
    manifest.digest, manifest.counts = report.digest, report.counts
    archive.seal(folder, manifest)
    return report
