"""Replays an archive: its logs, and also its tables and what its manifest says of them."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from stream_app.audit.archive import EXPERIMENTS, Archive, Manifest, reading, table_file
from stream_app.audit.background import Behind
from stream_app.audit.digest import Digest
from stream_app.audit.findings import Counts, Report, quoted
from stream_app.audit.learning import COUNTED_FIELDS
from stream_app.audit.logs import Progress, no_progress
from stream_app.audit.replay import replay
from stream_app.audit.tables import BATCH_ROWS, CODED_SCHEMAS, NAME, NOT_IN_VERSION_1, SCHEMAS, Tables
from stream_app.audit.tolerance import first_mismatch
from stream_app.engine.log.rows import ExperimentRow, read_row
from stream_app.stats.learner import ALGORITHM_VERSION


def replay_archive(folder: Path, expected: Digest | None = None, progress: Progress = no_progress) -> Report:
    archive = Archive.open(folder)
    manifest = archive.manifest
    checks = {table: _TableCheck(folder, table, manifest.version) for table in manifest.tables()}
    with ExitStack() as stack:
        behind = {table: stack.enter_context(Behind(check.compare)) for table, check in checks.items()}
        tables = Tables(checks, lambda table, rows: behind[table].put(rows), None)
        report = replay(archive, expected, progress, tables if checks else None)
    report.rewritten = manifest.rewritten
    if report.counts is None:
        return report
    differences: list[str | None] = [*_unlike_manifest(manifest, report.counts)]
    if report.digest != manifest.digest:
        differences.append(
            f"the logs have the digest {report.digest}, and the manifest {quoted(manifest.digest)}"
        )
    differences += (check.finish() for check in checks.values())
    if manifest.has_experiments:
        differences += _unlike_experiments(archive.experiment_rows(), tables.experiments, report.counts)
    unlisted = {*map(table_file, SCHEMAS), EXPERIMENTS} - set(manifest.files())
    differences += (f"{name} is not the export's" for name in sorted(unlisted) if (folder / name).exists())
    difference = next(filter(None, differences), None)
    return Report(False, difference) if difference else report


def _unlike_manifest(manifest: Manifest, counts: Counts) -> Iterator[str]:
    """Output that was there at the export cannot pass for unpublished, nor a repeat come or go."""
    if manifest.counts is None:
        yield "the manifest says that the export found a difference, and the logs now have none"
        return
    for (kind, now), then in zip(counts.outputs().items(), manifest.counts.outputs().values(), strict=True):
        if now.unpublished > then.unpublished:
            yield f"{now.first_unpublished} is missing from the archive"
        # A later algorithm takes some epochs unchecked, and does not count their copies.
        elif kind != "epochs":
            held, exported = (
                each.matched + each.repeats + (each.unchecked if kind == "policy rows" else 0)
                for each in (now, then)
            )
            if held != exported:
                yield f"the archive holds {held:,} published {kind}, and was exported with {exported:,}"


def _unlike_experiments(stored: dict[str, bytes], made: dict[str, bytes], counts: Counts) -> Iterator[str]:
    if stored.keys() != made.keys():
        yield f"{EXPERIMENTS} and the logs differ in having {quoted(min(stored.keys() ^ made.keys()))}"
        return
    for name in (name for name in stored if stored[name] != made[name]):
        row = read_row(name, stored[name])
        assert isinstance(row, ExperimentRow)  # as its key says
        # Only counts are the same under any algorithm.
        is_older = counts.epochs.unchecked and row.algorithm < ALGORITHM_VERSION
        fields = COUNTED_FIELDS if is_older else row.__struct_fields__
        if mismatch := first_mismatch(row, read_row(name, made[name]), fields):
            yield f"{quoted(name)} in {EXPERIMENTS} {mismatch}"


class _TableCheck:
    """Keeps its first difference for later, since one in the logs would explain it."""

    def __init__(self, folder: Path, table: str, version: int) -> None:
        self._name = table_file(table)
        absent = NOT_IN_VERSION_1 if version == 1 else ()
        self._schema = pa.schema([field for field in SCHEMAS[table] if field.name not in absent])
        self._coded = [name for name in self._schema.names if CODED_SCHEMAS[table].field(name).type == NAME]
        self._difference: str | None = None
        self._batches = self._read(folder / self._name)
        self._stored: pa.RecordBatch | None = None
        self._row = 0

    def compare(self, recomputed: pa.RecordBatch) -> None:
        recomputed = recomputed.select(self._schema.names)
        while len(recomputed) and not self._difference:
            if (stored := self._next_stored()) is None:
                self._differ(f"ends at row {self._row:,}, and the log goes on with {_shown(recomputed, 0)}")
                return
            count = min(len(stored), len(recomputed))
            if not _same(stored[:count], recomputed[:count]):
                row = next(n for n in range(count) if not _same(stored[n : n + 1], recomputed[n : n + 1]))
                self._differ(
                    f"has {_shown(stored, row)} in row {self._row + row:,}, "
                    f"and the log gives {_shown(recomputed, row)}"
                )
            self._stored, recomputed = stored[count:], recomputed[count:]
            self._row += count

    def finish(self) -> str | None:
        if not self._difference and (stored := self._next_stored()) is not None:
            self._differ(f"has {_shown(stored, 0)} in row {self._row:,}, and the log gives no more rows")
        return self._difference

    def _differ(self, how: str) -> None:
        self._difference = self._difference or f"{self._name} {how}"

    def _next_stored(self) -> pa.RecordBatch | None:
        if self._stored is None or not len(self._stored):
            self._stored = next(filter(len, self._batches), None)
        return self._stored

    def _read(self, path: Path) -> Iterator[pa.RecordBatch]:
        with reading(path):
            if (schema := pq.read_schema(path)) != self._schema:
                self._differ(f"has other columns: {quoted([f'{f.name} {f.type}' for f in schema])}")
                return
            with pq.ParquetFile(path, pre_buffer=False, read_dictionary=self._coded) as file:
                yield from file.iter_batches(BATCH_ROWS, use_threads=False)


def _same(stored: pa.RecordBatch, recomputed: pa.RecordBatch) -> bool:
    for found, wanted in zip(stored.columns, recomputed.columns, strict=True):
        if wanted.type == NAME:
            # The file has codes of its own. A name that the log lacks becomes null, which is one too many.
            same = pc.index_in(found.dictionary, wanted.dictionary).take(found.indices).equals(wanted.indices)
        else:
            same = found.equals(wanted)
        if not same or found.null_count != wanted.null_count:
            return False
    return True


def _shown(batch: pa.RecordBatch, row: int) -> str:
    try:
        return quoted(batch[row : row + 1].to_pylist()[0])
    except UnicodeDecodeError:
        return "text that is not UTF-8"
