"""An archive: a folder with a copy of the logs, tables made from them, a manifest and checksums."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from stream_app.audit.background import THREADS, Behind, read_ahead
from stream_app.audit.findings import Counts
from stream_app.audit.logs import Entry, Extent, LogName, Logs, Place, pages
from stream_app.audit.selection import Selection
from stream_app.audit.tables import SCHEMAS
from stream_app.engine.policy_table import PolicyTable
from stream_app.errors import ArmstreamError, FormatError, NewerFormatError

ARCHIVE_VERSION = 2
FORMAT_NAME = "armstream-archive"
MANIFEST = "manifest.json"
CHECKSUMS = "SHA256SUMS"
EXPERIMENTS = "experiments.parquet"
_FIRST_TABLES = ["decisions", "units", "rewards"]  # of version 1
LOG_SCHEMA = pa.schema(
    [
        pa.field(*each, nullable=False)
        for each in zip(Entry.__struct_fields__, ("int64", "binary", "string"), strict=True)
    ]
)
# zstd has a cost for each page, which only a large column repays.
_LOG_CODECS = {"position": "snappy", "data": "zstd", "label": "snappy"}


class _Stamp(msgspec.Struct):
    format: str
    version: int


class Manifest(_Stamp):
    extent: Extent = msgspec.field(name="cut")
    decisions_kept_from: list[Place]
    # What the export's own replay found. Null if it found a difference, and then there are no tables.
    digest: str | None = None
    counts: Counts | None = None
    selection: Selection | None = None  # a filtered export has one, and no logs
    rewritten: int = 0  # as in a report
    exported_ms: int | None = None

    def __post_init__(self) -> None:
        if not self.extent.shards == len(self.extent.acknowledged) == len(self.decisions_kept_from):
            raise ValueError("its lists differ in the number of shards")

    def logs(self) -> list[tuple[LogName, int]]:
        return [] if self.selection else logs_in(self.extent)

    def tables(self) -> list[str]:
        return [] if not self.digest else _FIRST_TABLES if self.version == 1 else list(SCHEMAS)

    @property
    def has_experiments(self) -> bool:
        return bool(self.digest) and self.version > 1

    def files(self) -> list[str]:
        made = [*map(table_file, self.tables()), *[EXPERIMENTS] * self.has_experiments]
        return [MANIFEST, *(log_file(*each) for each in self.logs()), *made]


def logs_in(extent: Extent) -> list[tuple[LogName, int]]:
    """Those that a broker may trim come first."""
    by_shard: list[LogName] = (
        ["savepoint", "decisions", "shard"] if extent.savepoint else ["decisions", "shard"]
    )
    return [
        ("policies", 0),
        *((log, shard) for shard in range(extent.shards) for log in by_shard),
        ("tally", 0),
    ]


def log_file(log: LogName, shard: int = 0) -> str:
    return f"logs/{log}.parquet" if log in ("tally", "policies") else f"logs/{log}-{shard}.parquet"


def table_file(table: str) -> str:
    return f"{table}.parquet"


def write_log(path: Path, entries: Iterable[Entry]) -> None:
    with (
        pq.ParquetWriter(
            path, LOG_SCHEMA, compression=_LOG_CODECS, use_dictionary=False, write_statistics=False
        ) as writer,
        Behind(writer.write_batch) as writing,
    ):
        for page in pages(entries):
            columns = zip(*map(msgspec.structs.astuple, page), strict=True)
            writing.put(pa.record_batch(list(columns), LOG_SCHEMA))


def seal(folder: Path, manifest: Manifest) -> None:
    """Write the manifest and the checksums, and see everything onto the disk."""
    (folder / MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
    lines = THREADS.map(lambda name: f"{_sha256(folder / name)}  {name}\n", manifest.files())
    (folder / CHECKSUMS).write_text("".join(lines))
    for name in [*manifest.files(), CHECKSUMS, *["logs"] * bool(manifest.logs()), "."]:
        _sync(folder / name)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Archive(Logs):
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.manifest, self.extent = folder, manifest, manifest.extent

    @classmethod
    def open(cls, folder: Path) -> "Archive":
        """Refuses an archive that is damaged or newer, naming the file, and one that has no logs."""
        manifest = _read_manifest(folder)
        if manifest.selection:
            _verify(folder, [MANIFEST])
            raise ArmstreamError(
                f"{folder} is a filtered export ({manifest.selection}), so it has no logs to replay; "
                "export again without --experiment, --from and --to"
            )
        _verify(folder, manifest.files())
        return cls(folder, manifest)

    def read(self, log: LogName, shard: int = 0) -> Iterator[Entry]:
        for entries in read_ahead(_read_log(self.folder / log_file(log, shard))):
            yield from entries

    def experiment_rows(self) -> dict[str, bytes]:
        return {
            entry.label: entry.data for entries in _read_log(self.folder / EXPERIMENTS) for entry in entries
        }

    def decisions_kept_from(self, shard: int) -> Place:
        return self.manifest.decisions_kept_from[shard]


def read_experiments(folder: Path) -> tuple[Manifest, PolicyTable]:
    """Their rows, as published if the export made none. It checks only the two files that it reads."""
    manifest, table = _read_manifest(folder), PolicyTable()
    name = EXPERIMENTS if manifest.has_experiments else log_file("policies")
    _verify(folder, [MANIFEST, name])
    for entries in _read_log(folder / name):
        for entry in entries:
            table.offer(entry.label, entry.data)
    return manifest, table


def _verify(folder: Path, names: list[str]) -> None:
    with reading(folder / CHECKSUMS):
        lines = (folder / CHECKSUMS).read_text("ascii").split("\n")
    listed = {name: checksum for checksum, _, name in (line.partition("  ") for line in lines)}
    checksums = THREADS.map(_sha256, [folder / name for name in names])
    for name in names:
        with reading(folder / name):
            if next(checksums) != listed.get(name):
                raise FormatError(f"{folder / name} is damaged: it does not match {CHECKSUMS}")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise FormatError(f"the archive is damaged: {path} is missing") from None
    except PermissionError as error:
        raise ArmstreamError(f"cannot read {path}: {error.strerror}") from None
    except (OSError, pa.ArrowException, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise FormatError(f"{path} is damaged: {error}") from None


def _read_log(path: Path) -> Iterator[list[Entry]]:
    with reading(path), pq.ParquetFile(path, pre_buffer=False) as file:
        if file.schema_arrow != LOG_SCHEMA:
            raise FormatError(f"{path} is damaged: it has other columns than a log")
        for group in range(file.num_row_groups):
            columns = file.read_row_group(group, use_threads=False).columns
            yield list(map(Entry, *(column.to_pylist() for column in columns)))


def _read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not os.path.isfile(path):  # noqa: PTH113 - this one never raises
        raise ArmstreamError(
            f"{folder} is not an armstream archive: it has no {MANIFEST}; a data folder takes --data-dir"
        )
    with reading(path):
        data = path.read_bytes()
        stamp = msgspec.json.decode(data, type=_Stamp)
        if stamp.format != FORMAT_NAME:
            raise FormatError(f"{path} is not the manifest of an armstream archive")
        if stamp.version > ARCHIVE_VERSION:
            raise NewerFormatError.of(stamp.version, ARCHIVE_VERSION, str(path))
        return msgspec.json.decode(data, type=Manifest)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
