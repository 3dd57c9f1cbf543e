"""Cells as numbers. A spelling that could mean two numbers is refused."""

from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stream_app.analysis.reading.file_columns import Column, FileColumns
from stream_app.errors import ArmstreamError
from stream_app.stats.arrays import Floats

DecimalMark = Literal["point", "comma"]

_NULLS = ["null", "\\n", "(null)", "[null]", "<null>", "none", "nil", "undefined"]
_MISSING = pa.array(["", ".", "na", "n/a", "#n/a", "<na>", "nan", "nat", *_NULLS])
# In pairs of no and yes.
_WORDS = pa.array(["false", "true", "f", "t", "no", "yes", "n", "y", "off", "on", "b'0'", "b'1'"])
# How databases write a time, as ISO 8601 has it. A zone's name says nothing beside its offset.
_TIME_FORMS = {r" ?([+-]\d\d:?\d\d|Z)( [A-Z]+|\[.*\])?$": r"\1", r" (UTC|GMT)$": "Z", "/": "-"}
_PLAIN = r"^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$"
_SPACES = " '\u00a0\u202f\u2019"
_MARKS = {"point": (".", ","), "comma": (",", ".")}  # before the fraction, and between thousands
_DECIMAL_FIX = "say how numbers are written: --decimal point for 1,234.5 or --decimal comma for 1.234,5"


def as_text(file: FileColumns, name: str) -> Column:
    try:
        return file.columns[name].cast(pa.string())
    except pa.ArrowException:
        kind = file.columns[name].type
        raise ArmstreamError(f"column {name!r} holds {kind}; it must hold text or numbers") from None


def first_true(mask: Column) -> int:
    """-1 if there is none."""
    return int(pc.index(mask, True).as_py())


def read_numbers(file: FileColumns, name: str, decimal: DecimalMark | None) -> Floats:
    """NaN stands for a missing value."""
    column = file.columns[name]
    kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
    if not any(is_kind(column.type) for is_kind in kinds):
        column = _parse(file, name, decimal)
    return np.asarray(column.cast(pa.float64(), safe=False).to_numpy(), dtype=np.float64)


def read_order(file: FileColumns, name: str, decimal: DecimalMark | None) -> Floats:
    """Numbers or ISO 8601 times, as numbers that sort as they do."""
    if pa.types.is_timestamp(file.columns[name].type):
        return np.asarray(file.columns[name].cast(pa.int64()).to_numpy(), dtype=np.float64)
    try:
        return read_numbers(file, name, decimal)
    except ArmstreamError as error:
        text = pc.utf8_trim_whitespace(as_text(file, name))
        text = pc.if_else(pc.is_in(pc.ascii_lower(text), _MISSING), None, text)
        if pc.any(pc.match_substring_regex(text, r":[\d.]+ |\]$|/")).as_py():
            for written, standard in _TIME_FORMS.items():
                text = pc.replace_substring_regex(text, written, standard)
        for zone in (None, "UTC"):
            try:
                times = text.cast(pa.timestamp("ns", zone)).cast(pa.int64())
            except pa.ArrowInvalid:
                continue
            return np.asarray(times.to_numpy(), dtype=np.float64)
        raise ArmstreamError(
            f"{error}, or write every time like 2026-01-31 or 2026-01-31T12:00:00, all with a zone or none"
        ) from None


def _parse(file: FileColumns, name: str, decimal: DecimalMark | None) -> Column:
    text = as_text(file, name)
    if decimal is None and file.points_may_group:
        _refuse_ambiguous_points(file, name, text)
    if decimal != "comma":
        try:
            return text.cast(pa.float64())
        except pa.ArrowInvalid:
            pass
    # Each distinct spelling is worked out once.
    distinct = pc.unique(text)
    cells = pc.utf8_lower(pc.utf8_trim_whitespace(distinct))
    cells = pc.replace_substring(pc.if_else(pc.is_in(cells, _MISSING), None, cells), "\u2212", "-")
    cells = pc.coalesce(pc.bit_wise_and(pc.index_in(cells, _WORDS), 1).cast(pa.string()), cells)
    plain = cells if decimal is None else _without_marks(cells, decimal)
    bad = first_true(pc.invert(pc.match_substring_regex(plain, _PLAIN)))
    if bad >= 0:
        readable = any(
            pc.match_substring_regex(_without_marks(cells[bad : bad + 1], mark), _PLAIN)[0].as_py()
            for mark in _MARKS
        )
        problem = _DECIMAL_FIX if readable else "write a plain number, with no unit or other text"
        raise file.refusal(name, first_true(pc.equal(text, distinct[bad])), problem)
    return plain.cast(pa.float64()).take(pc.index_in(text, distinct))


def _without_marks(cells: Column, decimal: str) -> Column:
    """Thousands marks go only where they group digits in threes; any other leaves the cell unreadable."""
    fraction, thousands = _MARKS[decimal]
    marks = f"[{thousands}{_SPACES}]"
    grouped = pc.match_substring_regex(cells, rf"^[+-]?[1-9]\d{{0,2}}({marks}\d{{3}})+([{fraction}]\d*)?$")
    cells = pc.if_else(grouped, pc.replace_substring_regex(cells, marks, ""), cells)
    return pc.replace_substring(pc.replace_substring(cells, thousands, "?"), fraction, ".")


def _refuse_ambiguous_points(file: FileColumns, name: str, text: Column) -> None:
    with_point = pc.match_substring(text, ".")
    if pc.all(pc.match_substring_regex(text.filter(with_point), r"^\s*[+-]?[1-9]\d{0,2}\.\d{3}\s*$")).as_py():
        raise file.refusal(name, first_true(with_point), _DECIMAL_FIX)
