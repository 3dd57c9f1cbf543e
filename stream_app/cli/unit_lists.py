"""Lists of units' ids. An error names a place and never an id, since that is about to be forgotten."""

import csv
import io
import re
from collections.abc import Iterator
from typing import BinaryIO

from stream_app.errors import ArmstreamError
from stream_app.model.events import MAX_ID_CHARS

MAX_FILE_BYTES = 64 * 1024 * 1024
_SEPARATORS = re.compile("[;\t|]")
_ROUNDED = re.compile(r"\d[.,]\d+E\+\d+")


def checked(unit: str, where: str) -> bytes:
    if not 1 <= len(unit) <= MAX_ID_CHARS:
        raise ArmstreamError(f"{where} has {len(unit):,} characters; an id has 1 to {MAX_ID_CHARS}")
    try:
        return unit.encode()
    except UnicodeEncodeError:
        raise ArmstreamError(f"{where} is not UTF-8 text") from None


def units_in(file: BinaryIO) -> Iterator[bytes]:
    """One column of CSV. A line that may be more than an id is refused, as forgetting it would do nothing."""
    text = _text_of(file)
    lines = list(io.StringIO(text, newline=""))
    reader, line = csv.reader((each.lstrip(" ") for each in lines), strict=True), 0
    try:
        for first, *others in (cells or [""] for cells in reader):
            where, is_quoted = f"line {line + 1:,}", lines[line].lstrip(" ").startswith('"')
            line = reader.line_num
            unit, *more = [first] if is_quoted else _SEPARATORS.split(first.strip())
            if any(map(str.strip, [*more, *others])):
                raise ArmstreamError(
                    f"{where} has several columns; give one id a line, and quote one with , ; | or a tab"
                )
            if not is_quoted and _ROUNDED.fullmatch(unit):
                raise ArmstreamError(f"{where} is a number that a spreadsheet has rounded; save ids as text")
            if unit:
                yield checked(unit if is_quoted else unit.strip(), where)
    except csv.Error as error:
        raise ArmstreamError(f"line {line + 1:,} cannot be read: {error}; give one id a line") from None


def _text_of(file: BinaryIO) -> str:
    data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ArmstreamError(f"the list is larger than the limit of {MAX_FILE_BYTES:,} bytes")
    try:
        if b"\0" not in data:  # as UTF-16 has
            return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        pass
    raise ArmstreamError("the list is not UTF-8 text; save it as UTF-8")
