"""Carries saved statistics over to a design with more arms or metrics."""

import re

import numpy as np
from numpy.typing import NDArray

from stream_app.stats.capacity import followed_pairs
from stream_app.stats.external import LEAST
from stream_app.stats.memory import State


def widened(saved: State, blank: State, wider: State) -> State:
    """`blank` and `wider` are the states with no data, of the old design and of the new.

    An axis that differs between those two is one of arms or of metrics. It grows by the values that
    those start with.
    """
    state = wider | saved
    for name in saved.keys() & wider.keys():
        more = (
            np.subtract(wider[name].shape, blank[name].shape) if wider[name].ndim == saved[name].ndim else []
        )
        if any(more):
            start = wider[name].flat[-1] if wider[name].size else 0
            state[name] = np.pad(saved[name], [(0, n) for n in more], constant_values=start)
    return state


def widened_learner(saved: State, blank: State, wider: State, had: int, has: int) -> State:
    by_pair = [name for name in saved if re.fullmatch(r"window\d+\.recent\.(total|past)", name)]
    state = widened({name: saved[name] for name in saved if name not in by_pair}, blank, wider)
    for name in by_pair:
        state[name] = _with_new_pairs(saved[name], had, has)
    for name in (name for name in saved if ".waiting." in name):
        state[name] = np.pad(saved[name], [(0, 0)] * (saved[name].ndim - 1) + [(0, has - had)])
        if name.endswith(".inverse"):
            state[name][..., LEAST, had:] = 1
    return state


def _with_new_pairs(sums: NDArray[np.float64], had: int, has: int) -> NDArray[np.float64]:
    """[..., followed pair, 4, 2, 2]"""
    before, after = followed_pairs(had), followed_pairs(has)
    grown = np.zeros((*sums.shape[:-4], len(after), *sums.shape[-3:]))
    for place, pair in enumerate(after):
        if pair in before:
            grown[..., place, :, :, :] = sums[..., before.index(pair), :, :, :]
    return grown
