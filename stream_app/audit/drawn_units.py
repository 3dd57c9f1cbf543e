"""Every unit that a shard ever drew, so that an outcome finds those drawn long before or after it."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from stream_app.audit import tables
from stream_app.engine.assign.inspection import InspectedShard
from stream_app.engine.assign.trace import UNIT, Trace
from stream_app.engine.log.records import NEVER_MS, Rows

# By serial. An outcome that no close met was too early if it arrived before `late_from`, and otherwise late.
_DRAWN = np.dtype(
    [
        ("key", "<u8"),
        ("ts", "<i8"),
        ("late_from", "<i8"),
        ("epoch", "<u4"),
        ("experiment", "<u2"),
        ("arm", "<u2"),
    ]
)


class DrawnUnits:
    def __init__(self, shard: InspectedShard) -> None:
        kept, windows = shard.kept_units(), shard.open_units()
        saved = np.zeros(len(kept), _DRAWN)
        for name in ("key", "ts", "epoch", "experiment", "arm"):
            saved[name] = kept[name]
        saved[windows["serial"]] = _drawn(windows)
        self._packed = bytearray(saved.tobytes())
        self._enrolled: list[bytes] = []
        self._enrolled_rows = 0
        self._dropped: list[Rows] = []
        # An earlier exposure may move an external unit's windows, until they close.
        self._shard, self._ended = shard, list[Rows]()
        # By key: where it was erased, as positions in the log and as the numbers of units until then.
        self._erased_at: dict[int, list[int]] = defaultdict(list)
        self._erased_as: dict[int, int] = {}  # by stand-in, which events that were still on their way got
        self._units_before: dict[int, list[int]] = defaultdict(list)

    def add(self, trace: Trace) -> None:
        if len(trace.enrolled):
            self._enrolled.append(trace.enrolled.tobytes())
            self._enrolled_rows += len(trace.enrolled)
            if self._enrolled_rows >= tables.BATCH_ROWS:
                self._pack()
        self._dropped += (np.stack([each["serial"], each["window_ms"]]) for each in trace.dropped)
        for windows in (*trace.dropped, *(closed.units for closed in trace.closed)):
            self.note_ends(windows)

    def note_ends(self, windows: Rows) -> None:
        """Of windows that can move no more."""
        if len(windows := windows.compress(self._shard.are_external(windows["experiment"]))):
            self._ended.append(np.stack([windows["serial"], windows["ts"], _drawn(windows)["late_from"]]))

    def erase(self, position: int, stand_ins: Mapping[int, int]) -> None:
        self._pack()
        for key, stand_in in stand_ins.items():
            self._erased_as[stand_in] = key ^ len(self._erased_at[key])
            self._erased_at[key].append(position)
            self._units_before[key].append(len(self._packed) // _DRAWN.itemsize)

    def finish(self) -> None:
        """After this it takes no more, and can be asked."""
        self._pack()
        self.rows = np.frombuffer(self._packed, _DRAWN)
        for serials, times, late_from in self._ended:
            self.rows["ts"][serials], self.rows["late_from"][serials] = times, late_from
        self._erased, self._stand_ins = (
            np.array(list(each), np.uint64) for each in (self._erased_at, self._erased_as)
        )
        keys = self._of_their_time(self.rows["key"], np.arange(len(self.rows)), self._units_before)
        self.by_key = keys.argsort()
        self._keys = keys[self.by_key]
        # By serial: its windows of this length or more were open when its experiment ended.
        self.dropped_from_ms = np.full(len(self.rows), NEVER_MS)
        for serials, windows_ms in self._dropped:
            np.minimum.at(self.dropped_from_ms, serials, windows_ms)

    def find(self, keys: Rows, positions: Rows) -> tuple[Rows, Rows]:
        """For outcomes with these keys and positions: where their units start in `by_key`, and how many."""
        keys = self._of_their_time(keys, positions, self._erased_at)
        order, firsts, stops = keys.argsort(), np.empty(len(keys), np.int64), np.empty(len(keys), np.int64)
        ordered = keys[order]  # searches in order stay in the cache
        firsts[order], stops[order] = (
            self._keys.searchsorted(ordered),
            self._keys.searchsorted(ordered, "right"),
        )
        return firsts, stops - firsts

    def _of_their_time(self, keys: Rows, moments: Rows, erasures: dict[int, list[int]]) -> Rows:
        """A key is another unit's after each erasure."""
        keys = keys.copy()
        for row in np.flatnonzero(np.isin(keys, self._erased)).tolist():
            keys[row] ^= np.uint64(bisect_right(erasures[int(keys[row])], moments[row]))
        for row in np.flatnonzero(np.isin(keys, self._stand_ins)).tolist():
            keys[row] = self._erased_as[int(keys[row])]
        return keys

    def _pack(self) -> None:
        windows = tables.joined(self._enrolled, UNIT)
        self._packed += _drawn(windows if windows["leads"].all() else windows[windows["leads"]]).tobytes()
        self._enrolled, self._enrolled_rows = [], 0


def _drawn(windows: Rows) -> Rows:
    drawn = np.empty(len(windows), _DRAWN)
    for name in ("key", "ts", "epoch", "experiment", "arm"):
        drawn[name] = windows[name]
    drawn["late_from"] = windows["on_time_until"] - windows["window_ms"]
    return drawn
