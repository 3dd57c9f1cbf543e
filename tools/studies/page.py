"""Where the results go, and how they are written."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs" / "results.md"
IMAGES = ROOT / "docs" / "images"


def table(headings, rows, labels=1):
    """Markdown. The first `labels` columns are text, the rest numbers."""
    rule = ["---" if column < labels else "--:" for column in range(len(headings))]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [headings, rule, *rows])


def day_text(day):
    return f"{day:.1f}" if day else "none"


def units_text(units):
    return f"{units:,.0f}" if units else "none"
