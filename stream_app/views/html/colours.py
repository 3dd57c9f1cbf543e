"""Each arm's colour. It depends on the arms' names alone, so it is the same on every reload."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import cycle

# In the order in which they are handed out, so the control is grey. All show on a light and a dark page.
_PALETTE = {
    "grey": "#7d889b",
    "blue": "#2b7bd9",
    "orange": "#ec8a14",
    "purple": "#9a62d0",
    "teal": "#14a3a8",
    "pink": "#e377ae",
    "olive": "#8a9a2b",
    "brown": "#96603a",
    "yellow": "#e3c21b",
    "indigo": "#5451c4",
    "cyan": "#27c0e0",
    "lavender": "#b7a3e6",
}
_ONLY_BY_NAME = {
    "green": "#2f9e4f",  # these two would read as good and bad
    "red": "#d9453d",
    "black": "#3a3d44",
    "white": "#e4e2dc",
    "silver": "#b4b9c2",
    "navy": "#274b91",
    "lime": "#86cc2e",
    "mint": "#6fd6a8",
    "magenta": "#d23bc0",
    "maroon": "#8f2f3f",
    "coral": "#f47c62",
    "beige": "#d3bf96",
}
_ALIKE = {
    "gray": "grey",
    "violet": "purple",
    "gold": "yellow",
    "amber": "orange",
    "crimson": "red",
    "scarlet": "red",
    "turquoise": "teal",
    "aqua": "cyan",
    "emerald": "green",
    "fuchsia": "magenta",
    "salmon": "coral",
}
_BY_NAME = _PALETTE | _ONLY_BY_NAME
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# Arms that share a colour get these shades of it in turn: the share of white mixed in, or below 0 of black.
_SHADES = (0.0, 0.45, -0.35, 0.25, -0.18)
OTHERS = "#c2c8d2"  # of several arms that are drawn as one


def arm_colours(arms: Sequence[str]) -> list[str]:
    """An arm that is named as a colour has that one, and the others share out the rest."""
    named = [_colour_in(arm) for arm in arms]
    free = cycle([name for name in _PALETTE if name not in named] or _PALETTE)
    colours, uses = [], Counter[str]()
    for name in (own or next(free) for own in named):
        colours.append(_shaded(_BY_NAME[name], _SHADES[uses[name] % len(_SHADES)]))
        uses[name] += 1
    return colours


def _colour_in(arm: str) -> str | None:
    for word in _WORD.findall(arm):
        bare = word.lower().removeprefix("light").removeprefix("dark")
        if (name := _ALIKE.get(bare, bare)) in _BY_NAME:
            return name
    return None


def _shaded(colour: str, shade: float) -> str:
    towards = 255 if shade > 0 else 0
    return (
        "#" + bytes(round(part + (towards - part) * abs(shade)) for part in bytes.fromhex(colour[1:])).hex()
    )
