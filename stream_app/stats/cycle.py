"""The rhythm of an experiment, such as the week: where each cycle begins, and how the last one went."""

import numpy as np

from stream_app.model.config import SLOTS_A_CYCLE, UNIT_MS, slot_ms_of
from stream_app.stats.arrays import Floats, ratio
from stream_app.stats.memory import Remembered

_PARTS = 28
# Traffic is a launch if all before it came at under this share of its rate, and is under this share of it.
_LEAD_IN_RATE, _LEAD_IN_UNITS = 0.2, 0.8
_SLOT_WITHOUT_A_CYCLE_MS = UNIT_MS["h"]
# With no later unit to end it, a cycle is whole if its units reach into its last seventh.
_NEARLY_WHOLE = 6 / 7


class Cycle(Remembered):
    """Cycles are counted from the slot of the first unit that `first_epoch` or a later one drew."""

    REMEMBERED = (
        "length_ms",
        "first_epoch",
        "origin_ms",
        "drawing",
        "closing",
        "part",
        "parts",
        "entered",
        "slots",
        "slot_units",
    )

    def __init__(self, length_ms: int, first_epoch: int, arms: int, runs: tuple[int, ...]) -> None:
        self.length_ms, self.first_epoch = length_ms, first_epoch
        self.origin_ms = -1
        self.drawing = self.closing = 0  # the cycles of the units that are now drawn, and now folded
        self.part = 0
        # All units, and those of each slot: of the first cycle, and later of the last seventh of one.
        self.entered, self.slots, self.slot_units = 0.0, np.zeros(0, np.int64), np.zeros(0)
        # By part of the last cycle and by arm: what all units would have scored in it, and the variance.
        self.parts = np.zeros((_PARTS if length_ms else 0, 2, *runs, arms))

    def __bool__(self) -> bool:
        return bool(self.length_ms)

    def slot_start(self, at_ms: int) -> int:
        return at_ms - at_ms % (slot_ms_of(self.length_ms) or _SLOT_WITHOUT_A_CYCLE_MS)

    def begin(self, at_ms: int) -> None:
        if self.origin_ms < 0:
            self.origin_ms = self.slot_start(at_ms)

    def enter(self, units: float, drawn_ms: int) -> bool:
        """Returns whether they show a launch after a trickle, such as testers'. Cycles then begin there."""
        self.begin(drawn_ms)
        slot_ms, slot = slot_ms_of(self.length_ms), self.slot_start(drawn_ms)
        self.entered += units
        self.slots, where = np.unique(np.append(self.slots, slot), return_inverse=True)
        self.slot_units = np.bincount(where, np.append(self.slot_units, units)).astype(np.float64)
        is_recent = self.slots > self.slots[-1] - self._span_ms // (7 if self.drawing else 1)
        self.slots, self.slot_units = self.slots[is_recent], self.slot_units[is_recent]
        since = self.slot_units[::-1].cumsum()[::-1]
        before, elapsed = self.entered - since, self.slots - self.origin_ms
        length_ms = self.slots[-1] + slot_ms - self.origin_ms
        # The likeliest launch is where the units so far fall furthest short of a steady rate's.
        at = int((self.entered * elapsed / max(length_ms, 1) - before).argmax())
        most = min(_LEAD_IN_RATE * elapsed[at] / (length_ms - elapsed[at]), _LEAD_IN_UNITS)
        if not 0.5 < before[at] < since[at] * most:
            return False
        self.origin_ms, self.drawing, self.closing, self.part = int(self.slots[at]), 0, 0, 0
        self.parts[:] = 0
        return True

    def number(self, at_ms: int) -> int:
        return self._part_at(at_ms) // _PARTS

    def end_ms(self, number: int) -> int:
        return self.origin_ms + (number + 1) * self._span_ms

    def is_nearly_whole(self) -> bool:
        return self.part + 1 > (self.closing + _NEARLY_WHOLE) * _PARTS

    def add(self, totals: Floats, variances: Floats, drawn_ms: int) -> None:
        part = self._part_at(drawn_ms)
        self.parts[np.arange(self.part + 1, min(part, self.part + _PARTS) + 1) % _PARTS] = 0
        self.part = max(self.part, part)
        self.parts[part % _PARTS] += np.stack([totals, variances])

    def last_scores(self, leading: tuple[int, ...]) -> Floats:
        """[i, j]: i minus j over the last whole cycle, with every unit counting alike, in standard errors.

        Segments are added up unless `leading` has their axis.
        """
        totals, variances = self.parts.sum(axis=(0, *range(2 + len(leading), self.parts.ndim - 1)))
        spread = np.sqrt(variances[..., None] + variances[..., None, :])
        return ratio(totals[..., None] - totals[..., None, :], spread)

    @property
    def _span_ms(self) -> int:
        return slot_ms_of(self.length_ms) * SLOTS_A_CYCLE

    def _part_at(self, at_ms: int) -> int:
        return 0 if self.origin_ms < 0 else max(at_ms - self.origin_ms, 0) * _PARTS // self._span_ms
