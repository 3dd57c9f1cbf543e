"""How far route has read one input, in offsets and in arrival time."""

from dataclasses import dataclass

# A broker stamps a record a little before it is in the log.
REPLICATION_MARGIN_MS = 200


@dataclass(slots=True)
class InputProgress:
    position: int
    mark_ms: int = 0  # no later record arrived before this
    _drained_ms: int = 0  # when a fetch last found nothing more to read
    _proof: tuple[int, int] | None = None  # reaching this offset proves this time

    @property
    def earliest_arrival_ms(self) -> int:
        """Of the next record, whatever its producer's stamp says."""
        return max(self.mark_ms, self._drained_ms)

    def fetched(self, position: int, high_watermark: int, asked_at_ms: int, broker_stamp_ms: int) -> None:
        self.position, self.mark_ms = position, max(self.mark_ms, broker_stamp_ms)
        if position >= high_watermark:
            self._drained_ms = asked_at_ms - REPLICATION_MARGIN_MS

    def advance(self, end_offset: int, asked_at_ms: int) -> None:
        """Whatever had arrived when a log's end was asked for lies before that end."""
        newest = end_offset, asked_at_ms - REPLICATION_MARGIN_MS
        for offset, proven_ms in (self._proof or newest, newest):
            if self.position >= offset:
                self.mark_ms, self._proof = max(self.mark_ms, proven_ms), None
        if self.position < end_offset:
            self._proof = self._proof or newest
