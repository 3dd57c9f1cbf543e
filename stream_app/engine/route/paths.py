"""Reads the values at a few paths of many JSON records, and skips the rest of each."""

import re
from collections.abc import Iterable
from itertools import takewhile
from typing import Any

from stream_app.engine.route.coded import Coded
from stream_app.engine.route.json_values import Unreadable, value_of, values_of
from stream_app.engine.route.members import MemberFinder, Members
from stream_app.engine.route.spans import Spans
from stream_app.model.sources import keys_of

Keys = tuple[str, ...]
# JavaScript cuts an emoji in half when it shortens a string. The group is an escape to keep.
_ESCAPE = re.compile(rb"(\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w)|\\ud[89a-f]\w\w", re.IGNORECASE)


class PathReader:
    def __init__(self, paths: Iterable[str], missing: object = None) -> None:
        """`missing` stands for the value of a path that a record does not have."""
        self._missing = missing
        # By path: its keys up to the first that may be an array's index, and the rest.
        self._keys = {path: _parted(keys_of(path)) for path in paths}
        found = [keys for keys, _ in self._keys.values()]
        self.first_keys = [keys[0] for keys in found]
        parents = sorted({keys[:depth] for keys in found for depth in range(1, len(keys))})
        self._finders = {
            parent: MemberFinder(keys[len(parent)] for keys in found if keys[:-1][: len(parent)] == parent)
            for parent in parents
        }

    def values(self, records: Members) -> dict[str, list[Any]]:
        """By path. `records` has the `first_keys`."""
        columns = self._columns(records)
        return {path: self._read(path, values_of(column, self._missing)) for path, column in columns.items()}

    def coded(self, records: Members) -> dict[str, Coded[Any]]:
        """Likewise, for paths that have few values."""
        coded = {path: Coded.of(column) for path, column in self._columns(records).items()}
        return {
            path: Coded(
                self._read(path, [value_of(text, self._missing) for text in texts.values]), texts.codes
            )
            for path, texts in coded.items()
        }

    def _columns(self, records: Members) -> dict[str, Spans]:
        members: dict[Keys, Members] = {(): records}
        for parent, finder in self._finders.items():
            members[parent] = finder.find(members[parent[:-1]][parent[-1]])
        return {path: members[keys[:-1]][keys[-1]] for path, (keys, _) in self._keys.items()}

    def _read(self, path: str, values: list[Any]) -> list[Any]:
        if Unreadable in map(type, values):
            values = [_mended(value) if type(value) is Unreadable else value for value in values]
        for key in self._keys[path][1]:
            values = [_item(value, key, self._missing) for value in values]
        return values


def _parted(keys: list[str]) -> tuple[Keys, Keys]:
    named = keys[0], *takewhile(lambda key: not key.isdecimal(), keys[1:])
    return named, tuple(keys[len(named) :])


def _mended(value: Unreadable) -> Any:
    return value_of(_ESCAPE.sub(lambda found: found[1] or rb"\ufffd", value.text))


def _item(container: Any, key: str, missing: object) -> Any:
    if isinstance(container, list) and key.isdecimal() and int(key) < len(container):
        return container[int(key)]
    if isinstance(container, dict):
        return container.get(key, missing)
    return container if type(container) is Unreadable else missing
