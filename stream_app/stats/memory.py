"""Saves and restores the parts of a learner."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from stream_app.errors import FormatError

State = dict[str, NDArray[Any]]


class Remembered:
    """`REMEMBERED` names the attributes that change: arrays of any length, numbers, and other such parts."""

    REMEMBERED: ClassVar[tuple[str, ...]] = ()

    def save(self, prefix: str) -> State:
        state: State = {}
        for name in self.REMEMBERED:
            value, key = getattr(self, name), f"{prefix}.{name}"
            state |= value.save(key) if isinstance(value, Remembered) else {key: np.array(value)}
        return state

    def load(self, prefix: str, state: Mapping[str, NDArray[Any]]) -> None:
        for name in self.REMEMBERED:
            value, key = getattr(self, name), f"{prefix}.{name}"
            if isinstance(value, Remembered):
                value.load(key, state)
            elif key not in state:
                raise FormatError(f"the saved statistics have no {key!r}")
            else:
                is_array = isinstance(value, np.ndarray | np.generic)
                setattr(self, name, state[key].copy() if is_array else state[key].item())
