"""Arrow and hashlib work without the interpreter's lock, so another core can do their part."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Generic, TypeVar

# Shared, since a generator with a pool of its own could deadlock on joining it when it is collected.
THREADS = ThreadPoolExecutor(3)

T = TypeVar("T")


def read_ahead(items: Iterator[T]) -> Iterator[T]:
    coming = THREADS.submit(next, items, None)
    while (item := coming.result()) is not None:
        coming = THREADS.submit(next, items, None)
        yield item


class Behind(Generic[T]):
    """Hands items to `take` in order, while the caller makes the next. A later call raises its failure."""

    def __init__(self, take: Callable[[T], object]) -> None:
        self._take = take
        self._last: Future[object] | None = None

    def put(self, item: T) -> None:
        self.finish()
        self._last = THREADS.submit(self._take, item)

    def finish(self) -> None:
        if self._last:
            self._last.result()

    def __enter__(self) -> "Behind[T]":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure is None:
            self.finish()
        elif self._last:
            wait([self._last])
