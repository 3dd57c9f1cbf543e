"""JSON Lines: one object a line, of which only the wanted keys are decoded."""

from collections.abc import Iterator, Sequence
from itertools import islice
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa

from stream_app.analysis.reading.file_columns import (
    Column,
    FileColumns,
    IsWanted,
    no_such_column,
    open_text,
    positions,
    with_others,
    within_limit,
)
from stream_app.errors import ArmstreamError

_BLOCK_CHARS = 1 << 20
_HEADER_LINES = 1_000


def read_json_lines(path: Path, names: Sequence[str], encoding: str, others: IsWanted) -> FileColumns:
    def lines() -> Iterator[tuple[int, str]]:
        with open_text(path, encoding) as text:
            yield from ((number, line) for number, line in enumerate(text, 1) if line.strip())

    if next(lines(), None) is None:
        raise ArmstreamError("the file is empty")
    any_keys = msgspec.json.Decoder(dict[str, msgspec.Raw])
    header = list({key: None for line in islice(lines(), _HEADER_LINES) for key in _decode(any_keys, *line)})
    names = with_others(names, header, others)
    # Another letter case is taken from the first objects; a key that they lack may still come later.
    keys = {name: next((header[i] for i in positions(name, header)), name) for name in names}
    fields = {key: f"field{index}" for index, key in enumerate(keys.values())}
    record = msgspec.defstruct(
        "Record",
        [(field, Any, None) for field in fields.values()],
        rename={field: key for key, field in fields.items()},
        gc=False,
    )
    decoder = msgspec.json.Decoder(record)
    chunks: dict[str, list[Column]] = {key: [] for key in fields}
    rows = 0
    with open_text(path, encoding) as text:
        while block := text.read(_BLOCK_CHARS):
            try:
                records = decoder.decode_lines(block + text.readline())
            except (msgspec.DecodeError, RecursionError) as error:
                for number, line in lines():
                    _decode(decoder, number, line)
                raise ArmstreamError(f"the file is not JSON Lines: {error}") from None
            rows = within_limit(rows + len(records))
            for key, field in fields.items():
                chunks[key].append(_array(list(map(attrgetter(field), records))))
    columns = {name: _joined(chunks[key]) for name, key in keys.items()}
    for name, column in columns.items():
        if keys[name] not in header and column.null_count == len(column):
            raise no_such_column(name, header)

    def place(row: int) -> str:
        found = next(islice(lines(), row, None), None)
        return f"line {found[0]}" if found else f"object {row + 1}"

    return FileColumns(columns, place)


def _decode(decoder: "msgspec.json.Decoder[Any]", number: int, line: str) -> Any:
    try:
        return decoder.decode(line)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ArmstreamError(
            f"line {number}: {line.strip()[:100]!r} is not one JSON object ({error}); write one whole object "
            "a line, with no array around them, no commas between them and null in place of NaN"
        ) from None


def _array(values: list[Any]) -> Column:
    try:
        array = pa.array(values)
        if not pa.types.is_nested(array.type):
            return array
    except (pa.ArrowException, OverflowError):
        pass
    # A mix of types is read as a CSV column is.
    return pa.array(
        [v if v is None or isinstance(v, str) else msgspec.json.encode(v).decode() for v in values]
    )


def _joined(chunks: list[Column]) -> Column:
    types = {chunk.type for chunk in chunks} - {pa.null()}
    numeric = types == {pa.int64(), pa.float64()}
    common = types.pop() if len(types) == 1 else pa.float64() if numeric else pa.string()
    return pa.chunked_array([chunk.cast(common, safe=False) for chunk in chunks], common)
