"""What experiments declare of their exposures' attributes, as columns. Nothing else of them is kept."""

import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import repeat
from math import nan
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream_app.engine.route.admission import Experiments
from stream_app.model.audience import is_excluded
from stream_app.model.config import ExperimentConfig
from stream_app.model.events import Exposure
from stream_app.model.segments import place_of, places_of

Attributes = list[dict[str, Any]]

_NONE: dict[str, Any] = {}


@dataclass(slots=True)
class Declared:
    """By row, as a block has them."""

    is_excluded: NDArray[np.bool_] | None
    segments: NDArray[np.uint8]
    covariates: NDArray[np.float32]


def declared_of(events: list[Exposure], names: list[str], named: Experiments) -> Declared | None:
    """`names` are the events' experiments. None if none of those reads an attribute."""
    configs = [row.config for row in named.values()]
    configs = [each for each in configs if each.exclude or each.segments or each.covariates]
    if not configs:
        return None
    covariates = np.full((len(events), max(len(each.covariates) for each in configs)), nan, "<f4")
    excluded = np.zeros(len(events), bool) if any(each.exclude for each in configs) else None
    found = Declared(excluded, np.zeros(len(events), np.uint8), covariates)
    for config, rows, own in _by_experiment(events, names, configs):
        attributes = [event.attributes or _NONE for event in own]
        if config.exclude and excluded is not None:
            excluded[rows] = [is_excluded(each, config.exclude) for each in attributes]
        if config.segments:
            found.segments[rows] = config.segment_count - 1 - _segments(attributes, config)
        for column, name in enumerate(config.covariates.values()):
            covariates[rows, column] = _numbers(list(_values(attributes, name, nan)))
    return found


def _by_experiment(
    events: list[Exposure], names: list[str], configs: list[ExperimentConfig]
) -> Iterator[tuple[ExperimentConfig, slice | list[int], list[Exposure]]]:
    if len(configs) == 1 and names.count(names[0]) == len(names):
        yield configs[0], slice(None), events
        return
    rows = defaultdict[str, list[int]](list)
    for row, name in enumerate(names):
        rows[name].append(row)
    for config in configs:
        yield config, rows[config.name], [events[row] for row in rows[config.name]]


def _values(attributes: Attributes, name: str, missing: Any = None) -> Iterator[Any]:
    return map(dict.get, attributes, repeat(name), repeat(missing))


def _segments(attributes: Attributes, config: ExperimentConfig) -> NDArray[np.int64]:
    ids = np.zeros(len(attributes), np.int64)
    for name, values in config.segments.items():
        ids = ids * (len(values) + 1) + np.frombuffer(_places(attributes, name, places_of(values)), np.uint8)
    return ids


class _KnownPlaces(dict[Any, int]):
    """Works out each distinct value's place once."""

    def __init__(self, places: Mapping[str, int]) -> None:
        self._places = places

    def __missing__(self, value: Any) -> int:
        return self.setdefault(value, place_of(value, self._places))


def _places(attributes: Attributes, name: str, places: Mapping[str, int]) -> bytes:
    with suppress(TypeError):  # a list or an object
        known = _KnownPlaces(places)
        found = bytes(map(known.__getitem__, _values(attributes, name)))
        types = set(map(type, _values(attributes, name))) if 0 in known or 1 in known else set()
        if bool not in types or types.isdisjoint({int, float}):  # a dict takes true and 1 for one key
            return found
    return bytes(place_of(value, places) for value in _values(attributes, name))


def _numbers(given: list[Any]) -> NDArray[np.float32]:
    """NaN for what is no number that fits."""
    try:
        numbers = np.frombuffer(struct.pack(f"{len(given)}d", *given))
    except struct.error:
        numbers = np.array([value if type(value) is float else _number(value) for value in given])
    return np.where(np.abs(numbers) <= np.finfo(np.float32).max, numbers, nan).astype("<f4")


def _number(value: Any) -> float:
    if value is None:
        return nan
    try:
        return float(
            {"true": 1, "false": 0}.get(value.strip().lower(), value) if isinstance(value, str) else value
        )
    except (TypeError, ValueError, OverflowError):
        return nan
