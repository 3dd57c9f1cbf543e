"""How far route has read one source, in offsets and in arrival time."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# A broker stamps a record a little before it is in the log.
REPLICATION_MARGIN_MS = 200


@dataclass(slots=True)
class InputProgress:
    position: int
    mark_ms: int = 0  # no later record arrived before this
    _drained_ms: int = 0  # when a fetch last found nothing more to read
    _proof: tuple[int, int] | None = None  # reaching this offset proves this time

    def arrivals(
        self, stamps_ms: NDArray[np.int64], stamped_by_broker: bool, now_ms: int
    ) -> NDArray[np.int64]:
        """A producer's stamp is believed only within the span in which the record can have arrived."""
        if not stamped_by_broker:
            earliest_ms = max(self.mark_ms, self._drained_ms)
            return stamps_ms.clip(earliest_ms, max(now_ms, earliest_ms))
        self.mark_ms = max(self.mark_ms, int(stamps_ms[-1]))
        return stamps_ms

    def fetched(self, position: int, high_watermark: int, asked_at_ms: int) -> None:
        self.position = position
        if position >= high_watermark:
            self._drained_ms = asked_at_ms - REPLICATION_MARGIN_MS

    def advance(self, position: int, end_offset: int, asked_at_ms: int) -> None:
        """Whatever had arrived when a log's end was asked for lies before that end."""
        self.position = position
        newest = end_offset, asked_at_ms - REPLICATION_MARGIN_MS
        for offset, proven_ms in (self._proof or newest, newest):
            if position >= offset:
                self.mark_ms, self._proof = max(self.mark_ms, proven_ms), None
        if position < end_offset:
            self._proof = self._proof or newest
