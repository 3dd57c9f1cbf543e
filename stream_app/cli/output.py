"""Printing results."""

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.console import Console


def print_json(value: Any) -> None:
    import msgspec

    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def print_rows(rows: list[dict[str, Any]], as_json: bool, if_none: str) -> None:
    from stream_app.views.terminal import table

    if as_json:
        print_json(rows)
    elif rows:
        shown = table(list(rows[0]), [])
        for row in rows:
            shown.add_row(*("-" if value is None else str(value) for value in row.values()))
        console().print(shown)
    elif if_none:
        print(if_none)


def console() -> "Console":
    """Markup is off, so that users' names stay text."""
    from rich.console import Console

    return Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 160)
