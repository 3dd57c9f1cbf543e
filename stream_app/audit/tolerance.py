"""Compares learn's output. Counts must be equal, but `exp` and `log` differ between processors."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import numpy as np

from stream_app.audit.findings import quoted
from stream_app.engine.hashing import TICKETS
from stream_app.engine.log.rows import HistoryPoint, PackedArray
from stream_app.model.config import MAX_ARMS

RELATIVE_TOLERANCE = 1e-7
ABSOLUTE_TOLERANCE = 1e-9
HISTORY_TOLERANCE = 1e-5  # it is stored in single precision
# Each arm may round the other way, and one arm makes up for all of them.
TICKET_TOLERANCE = MAX_ARMS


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
    if isinstance(wanted, PackedArray) and _layout(found) == _layout(wanted):
        yield from _far_apart(path, found.array(), wanted.array(), RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE)
    elif isinstance(wanted, HistoryPoint) and _layout(found) == _layout(wanted):
        yield from _far_apart(path, found.columns(), wanted.columns(), HISTORY_TOLERANCE, ABSOLUTE_TOLERANCE)
    elif path == "tickets" and len(found) == len(wanted):
        arrays = np.array(found, float), np.array(wanted, float)
        if any(_far_apart(path, *arrays, RELATIVE_TOLERANCE, TICKET_TOLERANCE)):
            yield path, found, wanted
    elif path.startswith("propensities["):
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
