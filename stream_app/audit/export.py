"""Writes an archive."""

import shutil
from contextlib import ExitStack
from pathlib import Path

import pyarrow.parquet as pq

from stream_app.audit import archive
from stream_app.audit.background import Behind
from stream_app.audit.blanking import BlankedLogs, ScouredLogs
from stream_app.audit.findings import Report
from stream_app.audit.forgotten import Forgotten
from stream_app.audit.logs import Entry, Logs, Meter, Progress, no_progress
from stream_app.audit.replay import replay
from stream_app.audit.selection import Selection
from stream_app.audit.tables import CODED_SCHEMAS, SCHEMAS, Tables
from stream_app.errors import ArmstreamError
from stream_app.runtime.clock import wall_ms

_FEW_VALUES = ["experiment", "arm", "propensity", "epoch", "reason", "state", "metric", "value", "fate"]
_FEW_VALUES += ["segment", "covariates.key_value.key"]


def export(
    logs: Logs,
    out: Path,
    copying: Progress = no_progress,
    replaying: Progress = no_progress,
    selection: Selection | None = None,
) -> Report:
    """Copies the logs, and replays the copy to make the tables. The manifest comes last.

    Logs with a difference are still archived, as evidence, but without tables. With a selection no logs are
    copied, so a difference leaves nothing.
    """
    try:
        existed, is_written = out.exists(), False
        if existed and not (out.is_dir() and not any(out.iterdir())):
            raise ArmstreamError(f"{out} exists; an archive needs a new or empty folder")
        out.mkdir(parents=True, exist_ok=True)
        try:
            report = _fill(out, logs, copying, replaying, selection or None)
            is_written = report.ok or not selection
            return report
        finally:
            if not is_written:
                _empty(out)
                if not existed:
                    out.rmdir()
    except OSError as error:
        raise ArmstreamError(f"cannot write the archive {out}: {error.strerror or error}") from None


def _empty(folder: Path) -> None:
    if (folder / "logs").exists():
        shutil.rmtree(folder / "logs")
    for name in [archive.MANIFEST, archive.CHECKSUMS, archive.EXPERIMENTS, *map(archive.table_file, SCHEMAS)]:
        (folder / name).unlink(missing_ok=True)


def _writer(path: Path, table: str) -> pq.ParquetWriter:
    columns = [*SCHEMAS[table].names, "covariates.key_value.value"]
    return pq.ParquetWriter(
        path,
        CODED_SCHEMAS[table],
        compression=dict.fromkeys(columns, "zstd") | dict.fromkeys(_FEW_VALUES, "snappy"),
        use_dictionary=_FEW_VALUES,
        write_statistics=[*_FEW_VALUES, "ts"],  # ids are in no order, so their ranges would spare no reading
        store_schema=False,  # so that readers see coded columns as strings
    )


def _fill(
    folder: Path, logs: Logs, copying: Progress, replaying: Progress, selection: Selection | None
) -> Report:
    exported_ms, forgotten = wall_ms(), Forgotten.read(logs.extent.savepoint, logs.read("tally"))
    blanked = BlankedLogs(logs, forgotten)
    if not selection:
        _copy(blanked, folder, copying)
    kept_from = [logs.decisions_kept_from(shard) for shard in range(logs.extent.shards)]
    manifest = archive.Manifest(archive.FORMAT_NAME, archive.ARCHIVE_VERSION, logs.extent, kept_from)
    copy = archive.Archive(folder, manifest)
    report = _write_tables(blanked if selection else copy, folder, replaying, selection)
    if selection and not report.ok:
        return report
    if forgotten and not report.ok:
        _scour(ScouredLogs(copy, forgotten), folder)
    manifest.digest, manifest.counts, manifest.selection = report.digest, report.counts, selection
    manifest.rewritten = report.rewritten = len(blanked.rewritten)
    manifest.exported_ms = exported_ms
    archive.seal(folder, manifest)
    return report


def _copy(logs: Logs, folder: Path, progress: Progress) -> None:
    (folder / "logs").mkdir()
    meter = Meter(progress, logs.extent.records)
    for log, shard in archive.logs_in(logs.extent):
        entries = logs.read(log, shard)
        counted = meter.counting(entries) if log in ("shard", "tally") else entries
        archive.write_log(folder / archive.log_file(log, shard), counted)


def _scour(scoured: Logs, folder: Path) -> None:
    for log, shard in archive.logs_in(scoured.extent):
        if log in ("shard", "decisions"):
            archive.write_log(folder / "logs/scoured", scoured.read(log, shard))
            (folder / "logs/scoured").replace(folder / archive.log_file(log, shard))


def _write_tables(logs: Logs, folder: Path, progress: Progress, selection: Selection | None) -> Report:
    paths = {table: folder / archive.table_file(table) for table in SCHEMAS}
    with ExitStack() as stack:
        writers = {table: stack.enter_context(_writer(path, table)) for table, path in paths.items()}
        behind = {table: stack.enter_context(Behind(writer.write_batch)) for table, writer in writers.items()}
        tables = Tables(paths, lambda table, rows: behind[table].put(rows), selection)
        report = replay(logs, None, progress, tables)
    if report.experiments is None:
        for path in paths.values():
            path.unlink()
        return report
    report.experiments = [s for s in report.experiments if not selection or selection.has(s.experiment)]
    names = enumerate(status.experiment for status in report.experiments)
    archive.write_log(
        folder / archive.EXPERIMENTS, (Entry(n, tables.experiments[name], name) for n, name in names)
    )
    return report
