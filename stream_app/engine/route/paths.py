"""Reads the values at a few paths of many JSON records, and skips the rest of each unparsed."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import msgspec

from stream_app.engine.route.lines import Lines, Values, decode_each
from stream_app.model.events import Problem
from stream_app.model.sources import keys_of

Keys = tuple[str, ...]
# Records of other kinds may have anything where a path expects an object.
_NO_OBJECT = list[msgspec.Raw] | str | float | bool | None
# JavaScript cuts an emoji in half when it shortens a string, and the parser refuses the half even in a field
# that it skips. The group is an escape to keep.
_ESCAPE = re.compile(rb"(\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w)|\\ud[89a-f]\w\w", re.IGNORECASE)


class PathReader:
    def __init__(self, paths: Iterable[str], missing: object = None) -> None:
        """`missing` stands for the value of a path that a record does not have."""
        self._missing = missing
        self._keys = {path: tuple(keys_of(path)) for path in paths}
        self._attributes: dict[Keys, str] = {}
        self._decoder = msgspec.json.Decoder(self._struct(self._keys.values(), 0))

    def read(self, values: Values) -> tuple[dict[str, list[Any]], list[Problem]]:
        """By path, its value in each JSON object; and what is wrong with the other records."""
        records, problems = decode_each(self._decoder, values, max_bytes=None)
        if problems:
            texts = values.take(slice(None)) if isinstance(values, Lines) else list(values)
            suspects = [problem.index for problem in problems if _ESCAPE.search(texts[problem.index])]
            for index in suspects:
                texts[index] = _ESCAPE.sub(lambda found: found[1] or rb"\ufffd", texts[index])
            if suspects:
                records, problems = decode_each(self._decoder, texts, max_bytes=None)
        return {path: self._column(records, keys) for path, keys in self._keys.items()}, problems

    def _struct(self, paths: Iterable[Keys], depth: int) -> Any:
        by_start: dict[Keys, list[Keys]] = defaultdict(list)
        for keys in paths:
            by_start[keys[: depth + 1]].append(keys)
        fields, names = [], {}
        for number, (start, below) in enumerate(by_start.items()):
            attribute = self._attributes[start] = f"field_{number}"
            is_parsed_whole = any(keys == start or keys[depth + 1].isdecimal() for keys in below)
            type_ = Any if is_parsed_whole else self._struct(below, depth + 1) | _NO_OBJECT
            fields.append((attribute, type_, self._missing))
            names[attribute] = start[-1]
        return msgspec.defstruct("Record", fields, rename=names, gc=False)

    def _column(self, column: list[Any], keys: Keys) -> list[Any]:
        missing = self._missing
        for depth, key in enumerate(keys, 1):
            if attribute := self._attributes.get(keys[:depth]):
                column = [getattr(value, attribute, missing) for value in column]
            else:
                column = [_item(value, key, missing) for value in column]
        return column


def _item(container: Any, key: str, missing: object) -> Any:
    if isinstance(container, list) and key.isdecimal() and int(key) < len(container):
        return container[int(key)]
    return container.get(key, missing) if isinstance(container, dict) else missing
