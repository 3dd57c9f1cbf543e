"""What every format's reader returns: the wanted columns, and a way to say where a row came from."""

import io
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from stream_app.errors import ArmstreamError
from stream_app.model.config import suggestion

UTF_8 = "utf-8-sig"  # drops a byte-order mark
MAX_ROWS = 200_000_000
SHOWN_CHARS = 60
_SHOWN_NAMES = 30

Column = Any  # a pyarrow array; pyarrow has no type information
IsWanted = Callable[[str], bool]  # of a column's name


@dataclass(frozen=True)
class FileColumns:
    columns: dict[str, Column]
    place: Callable[[int], str]  # may read the file again, so it is for errors only
    points_may_group: bool = False  # whether 1.234 could be a thousand and more

    def refusal(self, name: str, row: int, problem: str) -> ArmstreamError:
        value = self.columns[name][row].as_py()
        shown = "empty" if value is None or value == "" else repr(value)[:SHOWN_CHARS]
        return ArmstreamError(f"{self.place(row)}: {name!r} is {shown}; {problem}")


def within_limit(rows: int) -> int:
    if rows > MAX_ROWS:
        raise ArmstreamError(f"the file has over {MAX_ROWS:,} rows; group them and give --count")
    return rows


def open_text(path: Path, encoding: str, errors: str = "strict") -> io.TextIOWrapper:
    return io.TextIOWrapper(pa.input_stream(path), encoding=encoding, errors=errors, newline="")


def tidy(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip())


def positions(name: str, header: Sequence[str]) -> list[int]:
    """Letter case counts only where it tells two columns apart."""
    wanted = tidy(name)
    exact = [i for i, each in enumerate(header) if tidy(each) == wanted]
    return exact or [i for i, each in enumerate(header) if tidy(each).casefold() == wanted.casefold()]


def position(name: str, header: Sequence[str]) -> int:
    found = positions(name, header)
    if len(found) > 1:
        raise ArmstreamError(f"{len(found)} columns are named {name!r}; rename all but one")
    if not found:
        raise no_such_column(name, header)
    return found[0]


def with_others(names: Sequence[str], header: Sequence[str], is_wanted: IsWanted) -> list[str]:
    """The names, and then those of the other columns that are wanted."""
    named = {place for name in names for place in positions(name, header)}
    others = [tidy(each) for place, each in enumerate(header) if place not in named and is_wanted(each)]
    return [*names, *(name for name in others if others.count(name) == 1)]


def no_such_column(name: str, header: Sequence[str]) -> ArmstreamError:
    return ArmstreamError(
        f"there is no column {name!r}, only {listed(header)}{suggestion(name, header[:1000])}"
    )


def listed(names: Sequence[str]) -> str:
    shown = ", ".join(repr(name[:SHOWN_CHARS]) for name in names[:_SHOWN_NAMES])
    return shown + (", ..." if len(names) > _SHOWN_NAMES else "")
