"""Notices outcomes whose metric is in no experiment, and is nearly one's: `Purchases` for `purchase`."""

import re
from collections import defaultdict
from functools import lru_cache

import numpy as np

from stream_app.engine.assign.decisions import STOPPED
from stream_app.engine.assign.state import ShardState
from stream_app.engine.assign.tables import PLACE_BITS
from stream_app.engine.compiled import compiled
from stream_app.engine.log.records import ONLY_FOR, PackedTexts, Rows

MAX_NAMES_AN_EXPERIMENT = 8
MAX_NAMES_A_BLOCK = 32  # only its commonest unknown names are looked at
MAX_REMEMBERED = 4_096
MIN_LETTERS_FOR_A_TYPO = 5
_SEPARATORS = re.compile(r"[\W_]+")
_ENDING = re.compile(r"(ies|es|s|e|y)$")


class SimilarNames:
    """Holds only what follows from the experiments, so it is made anew when one changes."""

    def __init__(self, state: ShardState) -> None:
        self._counts, experiments = state.header.similar_names, state.experiments.rows
        self._known = np.unique(
            np.append([experiments["metric"], experiments["own_metric"]], np.uint64(2**64 - 1))
        )
        self._slots: dict[str, list[int]] = defaultdict(list)  # by metric
        for slot in np.flatnonzero((experiments["sights"] != 0) & (experiments["reason"] < STOPPED)).tolist():
            for metric in state.header.configs[slot].metrics:
                self._slots[metric.name].append(slot)
        self._metrics, self._configs = frozenset(self._slots), state.header.configs
        self._near: dict[int, tuple[str, list[int]]] = {}  # by key: the name, and the experiments

    def notice(self, held: Rows, names: PackedTexts) -> None:
        """`held` are the new rows of the block that has these names."""
        unknown = _unknown_rows(held, self._known)
        if not len(unknown) or not self._slots:
            return
        keys = held["metric"]
        distinct, counts = np.unique(keys[unknown], return_counts=True)
        commonest = (-counts).argsort(kind="stable")[:MAX_NAMES_A_BLOCK]
        if len(self._near) > MAX_REMEMBERED:
            self._near.clear()
        for key, count in zip(distinct[commonest].tolist(), counts[commonest].tolist(), strict=True):
            if key not in self._near:
                row = held["place"][(keys == np.uint64(key)).argmax()] % (1 << PLACE_BITS)
                self._near[key] = self._look_up(names, int(row))
            name, slots = self._near[key]
            for slot in slots:
                own = self._counts.setdefault(slot, {})
                if name in own or len(own) < MAX_NAMES_AN_EXPERIMENT:
                    own[name] = own.get(name, 0) + count

    def _look_up(self, names: PackedTexts, row: int) -> tuple[str, list[int]]:
        start = int(names.lengths[:row].sum())
        name = names.joined[start : start + int(names.lengths[row])].decode(errors="replace")
        (name, _, only_for), index = name.partition(ONLY_FOR), _index(self._metrics)
        metrics = {metric for form in _forms(name) for metric in index.get(form, ())}
        slots = sorted({slot for metric in metrics for slot in self._slots[metric]})
        return name, [slot for slot in slots if only_for in ("", self._configs[slot].name)]


@compiled
def _unknown_rows(held: Rows, known: Rows) -> Rows:
    rows, count = np.empty(len(held), np.int64), 0
    for number in range(len(held)):
        if known[np.searchsorted(known, held[number]["metric"])] != held[number]["metric"]:
            rows[count], count = number, count + 1
    return rows[:count]


def take_counts(state: ShardState) -> dict[int, dict[str, int]]:
    """Those since the last report, by experiment. The names stay, so that no more than the limit are told."""
    taken = {}
    for slot, counts in state.header.similar_names.items():
        if any(counts.values()):
            taken[slot] = {name: count for name, count in counts.items() if count}
            counts.update(dict.fromkeys(counts, 0))
    return taken


@lru_cache(maxsize=2)  # a worker's shards share it
def _index(metrics: frozenset[str]) -> dict[str, list[str]]:
    index = defaultdict(list)
    for metric in metrics:
        for form in _forms(metric):
            index[form].append(metric)
    return index


def _forms(name: str) -> set[str]:
    """Two names are near if they share one. A digit is never a typo: `step1` is not `step2`."""
    letters = _SEPARATORS.sub("", name.casefold()) or name
    forms = {letters, _ENDING.sub("", letters) + " stem"}
    if len(letters) >= MIN_LETTERS_FOR_A_TYPO:
        forms.update(
            letters[:at] + letters[at + 1 :] for at, each in enumerate(letters) if not each.isdigit()
        )
    return forms
