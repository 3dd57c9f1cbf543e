"""Chooses the reader for a file."""

import codecs
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet

from stream_app.analysis.reading.delimited import read_delimited
from stream_app.analysis.reading.file_columns import (
    UTF_8,
    FileColumns,
    IsWanted,
    position,
    with_others,
    within_limit,
)
from stream_app.analysis.reading.json_lines import read_json_lines
from stream_app.errors import ArmstreamError

_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_EXPORTED_REWARDS = ["experiment", "unit", "arm", "metric", "value", "capped"]


def read_columns(path: Path, names: Sequence[str], encoding: str, others: IsWanted) -> FileColumns:
    try:
        "".encode(encoding)  # refuses codecs that are not for text, such as hex
        encoding = UTF_8 if codecs.lookup(encoding).name == "utf-8" else encoding
    except LookupError:
        raise ArmstreamError(f"--encoding is {encoding!r}, which is not a known encoding") from None
    if not path.is_file():
        raise ArmstreamError(
            f"{str(path)!r} " + ("is not a regular file" if path.exists() else "does not exist")
        )
    try:
        with pa.input_stream(path) as stream:
            start = stream.read(4)
        if start == b"PAR1":
            return _read_parquet(path, names, others)
        if start == b"PK\x03\x04":
            raise ArmstreamError("the file is a workbook or a zip archive; save the table as CSV")
        if start.startswith(b"{") or _JSON_SUFFIXES & {suffix.lower() for suffix in path.suffixes[-2:]}:
            return read_json_lines(path, names, encoding, others)
        return read_delimited(path, names, encoding, others)
    except UnicodeError as error:
        raise ArmstreamError(
            f"cannot read {str(path)!r}: {error}; name its encoding with --encoding"
        ) from None
    except (OSError, pa.ArrowException) as error:
        raise ArmstreamError(f"cannot read {str(path)!r}: {error}") from None


def _read_parquet(path: Path, names: Sequence[str], others: IsWanted) -> FileColumns:
    with pyarrow.parquet.ParquetFile(path) as file:
        within_limit(file.metadata.num_rows)
        header = file.schema_arrow.names
        if header[: len(_EXPORTED_REWARDS)] == _EXPORTED_REWARDS:  # later versions add columns
            raise ArmstreamError(
                "an archive's rewards have no propensities, and no row for a unit that scored 0; "
                "join them to its units.parquet, and give --propensity propensity"
            )
        actual = {name: header[position(name, header)] for name in with_others(names, header, others)}
        table = file.read(list(set(actual.values())))
    return FileColumns({name: table[each] for name, each in actual.items()}, lambda row: f"row {row + 1}")
