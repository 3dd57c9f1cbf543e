"""What experiments declare of their exposures' attributes, as columns. Nothing else of them is kept."""

from dataclasses import dataclass
from functools import lru_cache, partial
from math import nan
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream_app.engine.route.coded import Coded
from stream_app.engine.route.json_values import decimals, value_of, values_of
from stream_app.engine.route.members import MemberFinder
from stream_app.engine.route.spans import Spans
from stream_app.model.audience import is_excluded
from stream_app.model.config import ExperimentConfig
from stream_app.model.segments import place_of, places_of

_LARGEST = float(np.finfo(np.float32).max)
_places_of = lru_cache(maxsize=4096)(places_of)

Configs = Coded[ExperimentConfig | None]  # None for an experiment that is not known


@dataclass(slots=True)
class Declared:
    """By row, as a block has them."""

    is_excluded: NDArray[np.bool_] | None = None
    segments: NDArray[np.uint8] | None = None
    covariates: NDArray[np.float32] | None = None


def declared_of(attributes: Spans | None, configs: Configs) -> Declared | None:
    """None if no event's experiment reads an attribute."""
    reading = [each for each in configs.values if each and (each.exclude or each.segments or each.covariates)]
    if not reading:
        return None
    excluding = {name for each in reading for name in each.exclude}
    segmenting = {name for each in reading for name in each.segments}
    predicting = {name for each in reading for name in each.covariates.values()}
    count, found = len(configs.codes), Declared()
    finder = _finder(frozenset(excluding | segmenting | predicting))
    given = finder.find(Spans.absent(count) if attributes is None else attributes)
    for name in excluding:
        excluded = configs.paired(Coded.of(given[name])).array(partial(_excludes, name), bool)
        found.is_excluded = excluded if found.is_excluded is None else found.is_excluded | excluded
    for name in segmenting:
        steps = configs.paired(Coded.of(given[name])).array(partial(_segment_step, name), np.uint8)
        found.segments = steps if found.segments is None else found.segments + steps
    if predicting:
        found.covariates = _covariates({name: _numbers(given[name]) for name in predicting}, configs)
    return found


@lru_cache(maxsize=256)
def _finder(names: frozenset[str]) -> MemberFinder:
    return MemberFinder(names)


def _excludes(name: str, given: tuple[ExperimentConfig | None, bytes]) -> bool:
    config, text = given
    return bool(config and name in config.exclude and is_excluded({name: value_of(text)}, config.exclude))


def _segment_step(name: str, given: tuple[ExperimentConfig | None, bytes]) -> int:
    """A block counts segments back from the last, in which every attribute is "other"."""
    config, text = given
    if config is None or name not in config.segments:
        return 0
    step = 0
    for each, values in config.segments.items():
        step = _places_before_other(values, text) if each == name else step * (len(values) + 1)
    return step


def _places_before_other(values: tuple[str, ...], text: bytes) -> int:
    return len(values) - place_of(value_of(text), _places_of(values))


def _covariates(numbers: dict[str, NDArray[Any]], configs: Configs) -> NDArray[np.float32]:
    wanted = configs.map(lambda config: tuple(config.covariates.values()) if config else ())
    distinct = set(wanted.values)
    covariates = np.full((len(wanted.codes), max(map(len, distinct))), nan, "<f4")
    for names in distinct:
        rows = wanted.array(names.__eq__, bool) if len(distinct) > 1 else slice(None)
        for column, name in enumerate(names):
            covariates[rows, column] = numbers[name][rows]
    return covariates


def _numbers(column: Spans) -> NDArray[np.float64]:
    """NaN for what is no number that fits."""
    numbers, rows = decimals(column, -_LARGEST, _LARGEST)
    if rows:
        rest = np.array(
            [each if type(each) is float else _number(each) for each in values_of(column.take(rows))]
        )
        numbers[rows] = np.where(np.abs(rest) <= _LARGEST, rest, nan)
    return numbers


def _number(value: Any) -> float:
    try:
        return float(
            {"true": 1, "false": 0}.get(value.strip().lower(), value) if isinstance(value, str) else value
        )
    except (TypeError, ValueError, OverflowError):
        return nan
