"""An experiment's segments: every combination of the declared values of some attributes, and of "other".

Attributes are in the order of their names, and a segment's id counts through the last one fastest.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import product
from math import prod
from typing import Any

from stream_app.errors import ArmstreamError
from stream_app.model.audience import Attribute, attribute_text

MAX_SEGMENTS = 256
MAX_VALUE_CHARS = 200
OTHER = "other"
# Tells a client that a shipped arm may be for some attributes only.
SEGMENTS_HEADER = "X-Armstream-Segments"

Segments = Mapping[str, Sequence[str]]  # by attribute, its declared values
Segment = dict[str, str]


def declared(table: Mapping[str, Sequence[Attribute]]) -> dict[str, tuple[str, ...]]:
    """Checks the `segments` of an experiments file."""
    segments = {name: tuple(map(_spelt, values)) for name, values in sorted(table.items())}
    if (count := count_of(segments)) > MAX_SEGMENTS:
        sizes = " times ".join(f"{len(values) + 1:,} of {name}" for name, values in segments.items())
        raise ArmstreamError(
            f'segments makes {count:,} segments ({sizes}, with "{OTHER}"); the limit is {MAX_SEGMENTS}'
        )
    for name, values in segments.items():
        compared = list(map(attribute_text, values))
        if re.search("[=,\0-\x1f]", name) or len(name) > MAX_VALUE_CHARS:
            raise ArmstreamError(
                f"segments names {name[:MAX_VALUE_CHARS]!r}; an attribute's name has at most "
                f"{MAX_VALUE_CHARS} characters, and no '=', ',' or control character"
            )
        if not values:
            raise ArmstreamError(f'segments.{name} is empty; list its values, such as ["ios", "android"]')
        if OTHER in compared:
            raise ArmstreamError(f'segments.{name} lists "{OTHER}", which is always there; leave it out')
        if twice := next((value for value in compared if compared.count(value) > 1), None):
            raise ArmstreamError(f"segments.{name} lists {twice!r} twice; letter case does not matter")
    return segments


def count_of(segments: Segments) -> int:
    """1 without any."""
    return prod(len(values) + 1 for values in segments.values())


def each_of(segments: Segments) -> list[Segment]:
    """By id."""
    every = product(*([*values, OTHER] for values in segments.values()))
    return [dict(zip(segments, values, strict=True)) for values in every]


def label_of(segment: Segment) -> str:
    return ",".join(f"{name}={value}" for name, value in segment.items())


def places_of(values: Sequence[str]) -> dict[str, int]:
    return {attribute_text(value): place for place, value in enumerate(values)}


def place_of(value: Any, places: Mapping[str, int]) -> int:
    """Among an attribute's values, of which "other" is the last."""
    return places.get(attribute_text(value), len(places)) if isinstance(value, Attribute) else len(places)


def id_of(attributes: Mapping[str, Any] | None, segments: Segments) -> int:
    id_ = 0
    for name, values in segments.items():
        id_ = id_ * (len(values) + 1) + place_of((attributes or {}).get(name), places_of(values))
    return id_


def arms_by_segment(segments: Segments, arm: str, choices: Mapping[str, str]) -> list[str]:
    """`choices` has some segments' arms, by labels that may leave attributes out. The rest get `arm`."""
    every, chosen = each_of(segments), dict[int, tuple[str, str]]()
    for label, own in choices.items():
        wanted = _parse(label, segments)
        for id_ in (id_ for id_, segment in enumerate(every) if wanted.items() <= segment.items()):
            if chosen.setdefault(id_, (label, own))[1] != own:
                raise ArmstreamError(
                    f"{chosen[id_][0]!r} and {label!r} give {label_of(every[id_])} different arms"
                )
    return [chosen[id_][1] if id_ in chosen else arm for id_ in range(len(every))]


def _parse(label: str, segments: Segments) -> Segment:
    if not segments:
        raise ArmstreamError("it has no segments")
    wanted = {}
    for part in re.split(rf",\s*(?=(?:{'|'.join(map(re.escape, segments))})\s*=)", label):
        name, _, value = map(str.strip, part.partition("="))
        values = [*segments.get(name, ()), OTHER]
        place = places_of(values).get(attribute_text(value))
        if name not in segments or name in wanted or place is None:
            example = label_of(each_of(segments)[0])
            raise ArmstreamError(f"{label[:MAX_VALUE_CHARS]!r} is none of its segments, such as {example!r}")
        wanted[name] = values[place]
    return wanted


def _spelt(value: Attribute) -> str:
    text = value.strip() if isinstance(value, str) else attribute_text(value)
    if not 0 < len(text) <= MAX_VALUE_CHARS or re.search("[\0-\x1f]", text):
        raise ArmstreamError(
            f"segments lists {text[:MAX_VALUE_CHARS]!r}; a value has 1 to {MAX_VALUE_CHARS} characters, "
            "and no control character"
        )
    return text
