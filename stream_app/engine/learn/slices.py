"""Long work as a generator, which yields wherever its caller may let other work in."""

from collections.abc import Generator
from typing import TypeVar, cast

T = TypeVar("T")

Sliced = Generator[None, None, T]


def at_once(work: Sliced[T]) -> T:
    try:
        while True:
            next(work)
    except StopIteration as end:
        return cast(T, end.value)
