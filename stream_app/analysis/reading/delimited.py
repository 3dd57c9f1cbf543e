"""CSV and its kin. Arrow reads a regular UTF-8 file; the csv module reads any other, and finds lines."""

import csv
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

from stream_app.analysis.reading.file_columns import (
    UTF_8,
    Column,
    FileColumns,
    IsWanted,
    open_text,
    position,
    positions,
    with_others,
    within_limit,
)
from stream_app.errors import ArmstreamError

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 50
_MAX_FIELD_CHARS = 1 << 24
_BATCH_ROWS = 500
_ENCODING_FIX = "save the file as UTF-8, or name its encoding, as in --encoding cp1252 or --encoding utf-16"


@dataclass(frozen=True)
class _Layout:
    path: Path
    encoding: str
    delimiter: str
    header: list[str]
    header_line: int

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """The rows below the header, each with the line that it starts on."""
        csv.field_size_limit(max(csv.field_size_limit(), _MAX_FIELD_CHARS))
        with open_text(self.path, self.encoding, "replace") as text:
            reader = csv.reader(islice(text, self.header_line, None), delimiter=self.delimiter)
            start = 1
            try:
                for fields in reader:
                    if len(fields) == len(self.header) or "".join(fields).strip() not in ("", "```"):
                        yield self.header_line + start, fields
                    start = reader.line_num + 1
            except csv.Error as error:
                raise ArmstreamError(f"line {self.header_line + start}: {error}; is a quote open?") from None

    def place(self, row: int) -> str:
        return f"line {next(islice(self.rows(), row, None))[0]}"


def read_delimited(path: Path, names: Sequence[str], encoding: str, others: IsWanted) -> FileColumns:
    layout = _find_header(path, names, encoding)
    names = with_others(names, layout.header, others)
    wanted = [position(name, layout.header) for name in names]
    columns = None
    if encoding == UTF_8:
        with suppress(pa.ArrowInvalid):
            columns = _read_regular(layout, wanted)
    columns = columns or _read_row_by_row(layout, wanted)
    return FileColumns(dict(zip(names, columns, strict=True)), layout.place, layout.delimiter != ",")


def _find_header(path: Path, names: Sequence[str], encoding: str) -> _Layout:
    """The first line, under any delimiter, that has the most of the names. Titles may stand above it."""
    with open_text(path, encoding, "replace") as text:
        lines = list(islice(text, _HEADER_SEARCH_LINES))
    if not "".join(lines).strip():
        raise ArmstreamError("the file is empty")
    if "\0" in lines[0]:
        raise ArmstreamError(f"line 1 is not text in this encoding; {_ENCODING_FIX}")
    layouts = [
        _Layout(path, encoding, delimiter, next(csv.reader([line], delimiter=delimiter), []), number)
        for number, line in enumerate(lines, 1)
        for delimiter in _DELIMITERS
        if len(line) < csv.field_size_limit()
    ]
    if not layouts:
        raise ArmstreamError(f"no header is shorter than {csv.field_size_limit():,} characters")
    return max(
        layouts, key=lambda each: (sum(bool(positions(n, each.header)) for n in names), len(each.header) > 1)
    )


def _read_regular(layout: _Layout, wanted: list[int]) -> list[Column]:
    """Arrow is given no Python callback or codec: its threads can then abort the process as it exits."""
    labels = [str(index) for index in range(len(layout.header))]
    types = {labels[-1]: pa.binary()} | {labels[index]: pa.string() for index in wanted}
    reader = pyarrow.csv.open_csv(
        layout.path,
        pyarrow.csv.ReadOptions(skip_rows=layout.header_line, column_names=labels),
        pyarrow.csv.ParseOptions(delimiter=layout.delimiter, newlines_in_values=True),
        pyarrow.csv.ConvertOptions(column_types=types, include_columns=list(types)),
    )
    chunks: list[list[Column]] = [[] for _ in wanted]
    rows, last_cell = 0, b""
    for batch in filter(len, reader):
        for chunk, index in zip(chunks, wanted, strict=True):
            chunk.append(batch[labels[index]])
        rows, last_cell = within_limit(rows + len(batch)), batch[labels[-1]][-1].cast(pa.binary()).as_py()
    _refuse_open_quote(layout, rows, last_cell.decode(errors="replace"))
    return [pa.chunked_array(chunk, pa.string()) for chunk in chunks]


def _read_row_by_row(layout: _Layout, wanted: list[int]) -> list[Column]:
    chunks: list[list[Column]] = [[] for _ in wanted]
    rows, last_cell, remaining = 0, "", layout.rows()
    while batch := [_checked(layout, wanted, *row) for row in islice(remaining, _BATCH_ROWS)]:
        for chunk, index in zip(chunks, wanted, strict=True):
            chunk.append(pa.array([fields[index] for fields in batch], pa.string()))
        rows, last_cell = within_limit(rows + len(batch)), batch[-1][-1]
    _refuse_open_quote(layout, rows, last_cell)
    return [pa.chunked_array(chunk, pa.string()) for chunk in chunks]


def _checked(layout: _Layout, wanted: list[int], line: int, fields: list[str]) -> list[str]:
    if len(fields) != len(layout.header):
        raise ArmstreamError(
            f"line {line}: {layout.delimiter.join(fields)[:100]!r} has {len(fields)} fields and the "
            f"header has {len(layout.header)}; complete or remove the line, and put quotes around "
            f"any value that holds {layout.delimiter!r}"
        )
    for index in wanted:
        if "\ufffd" in fields[index]:
            raise ArmstreamError(f"line {line}: {fields[index][:100]!r} is damaged text; {_ENCODING_FIX}")
    return fields


def _refuse_open_quote(layout: _Layout, rows: int, last_cell: str) -> None:
    """Both readers let a quote that is never closed swallow the rest of the file."""
    if any(line.count(layout.delimiter) == len(layout.header) - 1 for line in last_cell.splitlines()[1:]):
        raise ArmstreamError(f"{layout.place(rows - 1)}: a quote is not closed; close or remove it")
