"""The broker's clock, which stamps arrivals. A worker's own may be wrong by more than any grace."""

import time

MAX_ROUND_TRIP_S = 0.25


class BrokerClock:
    """Follows the timestamps of acknowledgements. It runs behind the broker by a round trip at most."""

    def __init__(self) -> None:
        self._offset_ms: float | None = None

    @property
    def is_set(self) -> bool:
        return self._offset_ms is not None

    def observe(self, stamp_ms: int, sent_at_s: float) -> None:
        now_s = time.monotonic()
        offset_ms = stamp_ms - now_s * 1000
        # A slow answer says only that the broker's clock is at least this far on.
        if self._offset_ms is None or offset_ms > self._offset_ms or now_s - sent_at_s < MAX_ROUND_TRIP_S:
            self._offset_ms = offset_ms

    def at_ms(self, monotonic_s: float) -> int:
        return int(monotonic_s * 1000 + (self._offset_ms or 0)) if self.is_set else 0

    def now_ms(self) -> int:
        return self.at_ms(time.monotonic())
