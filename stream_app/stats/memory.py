"""Saves and restores the parts of a learner."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from stream_app.errors import FormatError

State = dict[str, NDArray[Any]]


class Remembered:
    """`REMEMBERED` names the attributes that change: arrays of any length, numbers, other such parts,
    and dicts of those parts."""

    REMEMBERED: ClassVar[tuple[str, ...]] = ()

    def save(self, prefix: str) -> State:
        state: State = {}
        for _, value, key in self._remembered(prefix):
            state |= value.save(key) if isinstance(value, Remembered) else {key: np.array(value)}
        return state

    def load(self, prefix: str, state: Mapping[str, NDArray[Any]]) -> None:
        for name, value, key in self._remembered(prefix):
            if isinstance(value, Remembered):
                value.load(key, state)
            elif key not in state:
                raise FormatError(f"the saved statistics have no {key!r}")
            else:
                is_array = isinstance(value, np.ndarray | np.generic)
                setattr(self, name, state[key].copy() if is_array else state[key].item())

    def _remembered(self, prefix: str) -> Iterator[tuple[str, Any, str]]:
        for name in self.REMEMBERED:
            value, key = getattr(self, name), f"{prefix}.{name}"
            if isinstance(value, dict):
                yield from ((name, part, f"{key}.{own}") for own, part in value.items())
            else:
                yield name, value, key
