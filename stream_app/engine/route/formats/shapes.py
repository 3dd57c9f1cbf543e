"""What a decoded value looks like, whatever its format, and how to pick the JSON at some paths out of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

from stream_app.model.sources import keys_of

Wanted = dict[str, "Wanted"] | None  # by key, what is wanted below it. None is all
Convert = Callable[[Any], Any]  # it is never given None


def wanted_of(paths: Iterable[str]) -> Wanted:
    return _tree([keys_of(path) for path in paths])


def _tree(paths: list[list[str]]) -> Wanted:
    if [] in paths:
        return None
    return {key: _tree([keys[1:] for keys in paths if keys[0] == key]) for key in {k[0]: 0 for k in paths}}


class Shape(ABC):
    @abstractmethod
    def whole(self, value: Any) -> Any: ...

    def step(self, key: str) -> "tuple[Convert, Shape] | None":
        """What gets a key's value, or None if a record lacks it; and that value's shape."""
        return None

    def picker(self, wanted: Wanted) -> Convert:
        """Its JSON is an object even for an array, since a path reads `items.0` from either."""
        if wanted is None:
            return self.whole
        steps = [
            (key, step[0], step[1].picker(below)) for key, below in wanted.items() if (step := self.step(key))
        ]

        def pick(value: Any) -> dict[str, Any]:
            picked = {}
            for key, get, convert in steps:
                if (found := get(value)) is not None:
                    picked[key] = convert(found)
            return picked

        return pick

    def whole_or_none(self, value: Any) -> Any:
        return None if value is None else self.whole(value)


class Leaf(Shape):
    def __init__(self, convert: Convert) -> None:
        self._convert = convert

    def whole(self, value: Any) -> Any:
        return self._convert(value)

    def picker(self, wanted: Wanted) -> Convert:
        return self._convert if wanted is None else super().picker(wanted)


class Array(Shape):
    def __init__(self, item: Shape) -> None:
        self._item = item

    def whole(self, value: Any) -> Any:
        return [self._item.whole_or_none(item) for item in value]

    def step(self, key: str) -> tuple[Convert, Shape] | None:
        if not key.isdecimal():
            return None
        index = int(key)
        return (lambda items: items[index] if index < len(items) else None), self._item


class Map(Shape):
    def __init__(self, item: Shape) -> None:
        self._item = item

    def whole(self, value: Any) -> Any:
        return {key: self._item.whole_or_none(item) for key, item in value.items()}

    def step(self, key: str) -> tuple[Convert, Shape] | None:
        return (lambda items: items.get(key)), self._item


class Field(NamedTuple):
    name: str
    other_names: Sequence[str]
    get: Convert
    shape: Shape


class Record(Shape):
    def __init__(self, fields: Callable[[], Iterable[Field]]) -> None:
        """The fields are asked for later, since a record may hold its own kind."""
        self._make_fields = fields

    @cached_property
    def _fields(self) -> list[Field]:
        return list(self._make_fields())

    def whole(self, value: Any) -> Any:
        return {field.name: field.shape.whole_or_none(field.get(value)) for field in self._fields}

    def step(self, key: str) -> tuple[Convert, Shape] | None:
        named = [field for field in self._fields if field.name == key]
        named += [field for field in self._fields if key in field.other_names]
        return (named[0].get, named[0].shape) if named else None


class Choice(Shape):
    """One of several shapes, or one inside a wrapper. A path does not name the branch."""

    def __init__(self, choose: Callable[[Any], tuple[Shape, Any]]) -> None:
        self._choose = choose

    def whole(self, value: Any) -> Any:
        shape, inner = self._choose(value)
        return shape.whole_or_none(inner)

    def picker(self, wanted: Wanted) -> Convert:
        picker_of = cache(partial(_picker, wanted))

        def pick(value: Any) -> Any:
            shape, inner = self._choose(value)
            return None if inner is None else picker_of(shape)(inner)

        return pick


def _picker(wanted: Wanted, shape: Shape) -> Convert:
    return shape.picker(wanted)
