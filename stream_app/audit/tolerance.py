"""Compares learn's output. Counts must be equal, but `exp` and `log` differ between processors."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import numpy as np

from stream_app.audit.findings import quoted
from stream_app.engine.hashing import TICKETS
from stream_app.engine.learn.runs import number_of
from stream_app.engine.log.codec import encode
from stream_app.engine.log.rows import MAX_EARLIER_BYTES, EarlierRun, HistoryPoint, PackedArray
from stream_app.model.config import MAX_ARMS

RELATIVE_TOLERANCE = 1e-7
ABSOLUTE_TOLERANCE = 1e-9
HISTORY_TOLERANCE = 1e-5  # it is stored in single precision
# Each arm may round the other way, and one arm makes up for all of them.
TICKET_TOLERANCE = MAX_ARMS
# Of an earlier run's status. Another release may word these otherwise.
WORDED_FIELDS = ("text", "warnings")
_TICKETS = re.compile(r"tickets|segment_tickets\[\d+]")
_PROPENSITY = re.compile(r"propensities\[.*|segments\[\d+]\[\d+]", re.DOTALL)


def first_mismatch(
    published: msgspec.Struct, recomputed: msgspec.Struct, fields: Iterable[str]
) -> str | None:
    for field in fields:
        for path, found, wanted in _mismatches(field, getattr(published, field), getattr(recomputed, field)):
            return f"has {path} {quoted(found)}, and the log gives {quoted(wanted)}"
    return None


def _mismatches(path: str, found: Any, wanted: Any) -> Iterator[tuple[str, Any, Any]]:
    if found == wanted:
        return
    if _is_absent(found) or _is_absent(wanted):
        yield path, None if _is_absent(found) else found, None if _is_absent(wanted) else wanted
    elif isinstance(wanted, PackedArray) and _layout(found) == _layout(wanted):
        yield from _far_apart(path, found.array(), wanted.array(), RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE)
    elif isinstance(wanted, HistoryPoint) and _layout(found) == _layout(wanted):
        yield from _far_apart(path, found.columns(), wanted.columns(), HISTORY_TOLERANCE, ABSOLUTE_TOLERANCE)
    elif path == "earlier_runs":
        yield from _in_earlier_runs(path, found, wanted)
    elif _TICKETS.fullmatch(path) and len(found) == len(wanted):
        arrays = np.array(found, float), np.array(wanted, float)
        if any(_far_apart(path, *arrays, RELATIVE_TOLERANCE, TICKET_TOLERANCE)):
            yield path, found, wanted
    elif _PROPENSITY.fullmatch(path):
        yield from _far_apart(
            path, np.array(found), np.array(wanted), RELATIVE_TOLERANCE, TICKET_TOLERANCE / TICKETS
        )
    elif isinstance(wanted, dict) and found.keys() == wanted.keys():
        for key in wanted:
            yield from _mismatches(f"{path}[{key!r}]", found[key], wanted[key])
    elif isinstance(wanted, list) and len(found) == len(wanted):
        for index, pair in enumerate(zip(found, wanted, strict=True)):
            yield from _mismatches(f"{path}[{index}]", *pair)
    else:
        yield path, found, wanted


def _in_earlier_runs(
    path: str, found: list[EarlierRun], wanted: list[EarlierRun]
) -> Iterator[tuple[str, Any, Any]]:
    longer, kept = max(found, wanted, key=len), min(len(found), len(wanted))
    # The oldest go by their size, which depends on the wording.
    if len(found) != len(wanted) and (not kept or len(encode(longer[-kept - 1 :])) < MAX_EARLIER_BYTES // 2):
        yield f"{path} of length", len(found), len(wanted)
        return
    for own, made in zip(reversed(found), reversed(wanted), strict=False):
        where = f"run {number_of(made.config)}'s"
        for field in ("config", "created_ms", "ended_ms"):
            yield from _mismatches(f"{where} {field}", getattr(own, field), getattr(made, field))
        try:
            own.status()
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            yield f"{where} status", str(error), "one that can be read"
        else:
            statuses = (msgspec.json.decode(each.packed_status) for each in (own, made))
            yield from _in_status(f"{where} status", *statuses)


def _in_status(path: str, found: Any, wanted: Any) -> Iterator[tuple[str, Any, Any]]:
    """As JSON. Its figures are derived from statistics that have a tolerance of their own."""
    if isinstance(found, dict) and isinstance(wanted, dict):
        # A later release may have more fields.
        for key in (
            key for key in found if not (key in WORDED_FIELDS and isinstance(found[key], str | list))
        ):
            yield from _in_status(f"{path}.{key}", found[key], wanted.get(key))
    elif isinstance(found, list) and isinstance(wanted, list) and len(found) == len(wanted):
        for index, pair in enumerate(zip(found, wanted, strict=True)):
            yield from _in_status(f"{path}[{index}]", *pair)
    elif isinstance(found, float) and isinstance(wanted, float) and ".totals." not in path:
        yield from _far_apart(
            path, np.array(found), np.array(wanted), HISTORY_TOLERANCE, TICKET_TOLERANCE / TICKETS
        )
    elif found != wanted:
        yield path, found, wanted


def _is_absent(value: Any) -> bool:
    return value is None or value is msgspec.UNSET


def _layout(item: PackedArray | HistoryPoint) -> tuple[object, ...]:
    """All of it but its floats."""
    *exact, data = msgspec.structs.astuple(item)
    return *exact, len(data)


def _far_apart(
    path: str, found: Any, wanted: Any, relative: float, absolute: float
) -> Iterator[tuple[str, Any, Any]]:
    exact = wanted.dtype.kind != "f"
    close = found == wanted if exact else np.isclose(found, wanted, relative, absolute, equal_nan=True)
    for index in np.argwhere(~close)[:1].tolist():
        yield f"{path}{index or ''}", found[tuple(index)].item(), wanted[tuple(index)].item()
