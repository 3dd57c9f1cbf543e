"""Units whose windows are open, by the epoch that drew them, and closed ones that must wait for those.

A unit's open outcomes can move later epochs' propensities. So it must be folded before any unit of a later
epoch, or that unit's propensities would depend on what the evidence has yet to see.
"""

from collections.abc import Iterator, Mapping
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream_app.stats.arrays import Floats
from stream_app.stats.external import added
from stream_app.stats.extras import Extras, merged
from stream_app.stats.memory import Remembered, State


class Closed(NamedTuple):
    """Some closed units of one epoch, in natural units."""

    propensities: Floats
    floors: Floats
    counts: Floats
    sums: Floats
    squares: Floats
    inverse: Floats | None = None  # if another system drew them
    extras: Extras = {}  # noqa: RUF012 (never changed)

    def arrays(self) -> dict[str, Floats]:
        named = {name: own for name, own in self._asdict().items() if isinstance(own, np.ndarray)}
        return named | self.extras

    @classmethod
    def of(cls, arrays: dict[str, Floats]) -> "Closed":
        extras = {name: own for name, own in arrays.items() if name not in cls._fields}
        return cls(**{name: arrays[name] for name in arrays.keys() - extras.keys()}, extras=extras)


class Place(NamedTuple):
    """Closed units are folded in this order."""

    epoch: int
    drawn_ms: int
    piece: int  # rises as the data doubles, so that a backlog is not judged against an empty prediction


class Cohorts(Remembered):
    """Of the metrics that share one length of window. The first axis of each array is the cohort."""

    REMEMBERED = ("epochs", "drawn_ms", "propensities", "floors", "units", "sums", "squares", "closed")

    def __init__(
        self, arms: int, metrics: int, runs: tuple[int, ...], segments: tuple[int, ...], most_waiting: int
    ) -> None:
        """`segments` is the shape of their axis, which is () without any."""
        self.leading, self._runs, self._segment_axes = (
            runs + segments,
            prod(runs),
            tuple(-2 for _ in segments),
        )
        self.shape = (*self.leading, arms)
        self.epochs, self.drawn_ms = np.zeros(0, np.int64), np.zeros(0)  # the mean
        self.propensities, self.floors, self.units, self.squares = np.zeros((4, 0, *self.shape))
        self.sums = np.zeros(
            (0, *self.leading, metrics, arms)
        )  # what the units would score if they closed now
        self.closed = 0.0
        self._waiting: dict[Place, Closed] = {}
        self._most_waiting = most_waiting

    def __len__(self) -> int:
        """The epochs that take memory."""
        return len({*self.epochs.tolist(), *(place.epoch for place in self._waiting)})

    def units_in(self, counts: Floats) -> float:
        """Those of one run."""
        return float(counts.sum()) / self._runs

    def pooled(self, by_arm: Floats) -> Floats:
        """Over any segments."""
        total: Floats = by_arm.sum(axis=self._segment_axes)
        return total

    def common(self, by_arm: Floats) -> Floats:
        """What all segments have at least."""
        least: Floats = by_arm.min(axis=self._segment_axes)
        return least

    def enter(self, epoch: int, propensities: Floats, floors: Floats, counts: Floats, drawn_ms: int) -> None:
        if (index := self._find(epoch)) is None:
            index = int(self.epochs.searchsorted(epoch))
            for name in self.REMEMBERED[:-1]:
                setattr(self, name, np.insert(getattr(self, name), index, 0, axis=0))
            self.epochs[index], self.propensities[index], self.floors[index] = epoch, propensities, floors
        elif self._segment_axes:  # a tally has the least of all propensities for a segment with no unit in it
            self.propensities[index] = np.maximum(self.propensities[index], propensities)
        self.units[index] += counts
        share = counts.sum() / max(self.units[index].sum(), counts.sum(), 1)
        self.drawn_ms[index] += (drawn_ms - self.drawn_ms[index]) * share

    def sight(self, epoch: int, sums: Floats, squares: Floats) -> None:
        """`squares` is of the window's first metric alone."""
        if (index := self._find(epoch)) is not None:
            self.sums[index] += sums
            self.squares[index] += squares

    def close(self, cohort: int, epoch: int, drawn_ms: int, tally: Closed, was_sighted: bool) -> None:
        """The tally takes the floors that its cohort was drawn under."""
        if (index := self._find(cohort)) is not None:
            tally = tally._replace(floors=self.floors[index].copy())
            self.units[index] -= tally.counts
            self.sums[index] -= tally.sums * was_sighted
            self.squares[index] -= tally.squares[..., 0, :] * was_sighted
            if not (self.units[index] > 0).any():
                for name in self.REMEMBERED[:-1]:
                    setattr(self, name, np.delete(getattr(self, name), index, axis=0))
        self._hold(Place(epoch, drawn_ms, int(self.closed).bit_length()), tally)
        self.closed += self.units_in(tally.counts)

    def release(self, *, everything: bool = False) -> Iterator[tuple[Place, Closed]]:
        """Those that no open unit comes before."""
        for place in sorted(self._waiting):
            if not everything and len(self.epochs) and place.epoch > self.epochs[0]:
                break
            yield place, self._waiting.pop(place)
        if len(self._waiting) > self._most_waiting:
            # A shard has stalled. An epoch's units then count as drawn when the first of them was.
            waiting, self._waiting, firsts = sorted(self._waiting.items()), {}, dict[int, Place]()
            for place, tally in waiting:
                self._hold(firsts.setdefault(place.epoch, place), tally)

    def save(self, prefix: str) -> State:
        each = [tally.arrays() for tally in self._waiting.values()]
        examples = {name: array for own in each for name, array in own.items()}
        waiting = {
            f"{prefix}.waiting.{name}": np.array([own.get(name, 0 * like) for own in each])
            for name, like in examples.items()
        }
        return super().save(prefix) | waiting | {f"{prefix}.waiting": np.array([*self._waiting], np.int64)}

    def load(self, prefix: str, state: Mapping[str, NDArray[Any]]) -> None:
        super().load(prefix, state)
        start = f"{prefix}.waiting."
        columns = {key.removeprefix(start): state[key] for key in state if key.startswith(start)}
        self._waiting = {
            Place(*place): Closed.of({name: column[index] for name, column in columns.items()})
            for index, place in enumerate(state[f"{prefix}.waiting"].tolist())
        }

    def _hold(self, place: Place, tally: Closed) -> None:
        if held := self._waiting.get(place):
            tally = held._replace(
                propensities=np.maximum(held.propensities, tally.propensities),
                counts=held.counts + tally.counts,
                extras=merged(held.extras, tally.extras),
                sums=held.sums + tally.sums,
                squares=held.squares + tally.squares,
                inverse=None
                if held.inverse is None or tally.inverse is None
                else added(held.inverse, tally.inverse),
            )
        self._waiting[place] = tally

    def _find(self, epoch: int) -> int | None:
        index = int(self.epochs.searchsorted(epoch))
        return index if index < len(self.epochs) and self.epochs[index] == epoch else None
