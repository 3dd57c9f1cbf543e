"""How often time is written into the logs. Both runtimes follow these rules."""

from stream_app.engine.log.records import NEVER_MS, Outage
from stream_app.engine.policy_table import PolicyTable
from stream_app.model.reasons import FINAL_STATES

BUSY_WATERMARK_MS = 250
# A report costs as much as several small steps, so a stream of so many between two watermarks gets fewer.
STREAM_STEPS, STREAM_WATERMARK_MS = 10, 1_000
IDLE_WATERMARK_MS = 30_000
# After a restart a slow producer's records are dated by their input's last mark, so that must be well within
# the default skew of the time.
SLOW_PRODUCER_WATERMARK_MS = 5_000
# A shard reports at once for each block, until they come faster than busy watermarks by this many.
REPORT_BURST = 4
# A due window waits for at most this part of the shortest window that is running.
CLOSING_PACE_RATIO = 8
# What a watermark or a command did is in the policy table about this much later.
TABLE_LAG_MS = 1_000
MIN_OUTAGE_MS = 3_000
MIN_TICK_S = 0.2
MAX_TICK_S = 1.0
# Ticks are spaced so that learn takes about one part in this many of a core.
TICK_COST_RATIO = 20


class Pacer:
    """One worker's. Watermarks are kept with the events, and are as large, so a shard gets few."""

    def __init__(self, shards: int) -> None:
        self.shards = shards
        self.has_slow_producer = False
        self._sent_ms = [0] * shards
        self._reports_spent_until_ms = [0] * shards
        self._unreported: set[int] = set()
        self._unreported_steps = 0
        self._closing_pace_ms, self._paced_at_ms = BUSY_WATERMARK_MS, 0
        self._attended_ms = 0

    def may_report(self, shard: int, now_ms: int) -> bool:
        """Whether a block may have its shard report at once. If not, call `note_unreported`."""
        owed_ms = self._reports_spent_until_ms[shard] - now_ms
        if shard in self._unreported or owed_ms >= REPORT_BURST * BUSY_WATERMARK_MS:
            return False
        self._spend_report(shard, now_ms, BUSY_WATERMARK_MS)
        return True

    def note_unreported(self, shards: list[int]) -> None:
        """Once their blocks are sure to be ahead of the next watermark."""
        self._unreported.update(shards)
        self._unreported_steps += bool(shards)

    def due(self, now_ms: int, table: PolicyTable, margin_ms: int = 0) -> list[int]:
        """The shards that need a watermark, if its marks would be `margin_ms` behind the time."""
        if 0 <= now_ms - max(self._sent_ms) < BUSY_WATERMARK_MS:
            return []
        busy_ms = self._busy_ms()
        idle_ms = SLOW_PRODUCER_WATERMARK_MS if self.has_slow_producer else IDLE_WATERMARK_MS
        pace_ms, closes_ms = min(self._closing_pace(now_ms, table), idle_ms), table.checkpoint.next_close_ms

        def interval_ms(shard: int) -> int:
            close_ms = closes_ms.get(shard, NEVER_MS) + margin_ms
            if shard in self._unreported:
                return busy_ms if close_ms > now_ms else min(busy_ms, pace_ms)
            if close_ms > now_ms:
                return idle_ms
            return pace_ms if close_ms > self._sent_ms[shard] else max(pace_ms, TABLE_LAG_MS)

        return [n for n, sent_ms in enumerate(self._sent_ms) if not 0 <= now_ms - sent_ms < interval_ms(n)]

    def note_watermarks(self, shards: list[int], now_ms: int) -> None:
        busy_ms = self._busy_ms()
        for shard in shards:
            self._unreported_steps = 0
            self._sent_ms[shard] = now_ms
            if shard in self._unreported:
                self._unreported.remove(shard)
                self._spend_report(shard, now_ms, busy_ms)

    def outage(self, now_ms: int) -> Outage | None:
        """The one that has to be in every shard's log before the next watermark."""
        return Outage(self._attended_ms, now_ms) if now_ms - self._attended_ms > MIN_OUTAGE_MS else None

    def note_attendance(self, now_ms: int) -> None:
        """The worker takes events, and any outage before now is logged."""
        self._attended_ms = now_ms

    def _busy_ms(self) -> int:
        return BUSY_WATERMARK_MS if self._unreported_steps < STREAM_STEPS else STREAM_WATERMARK_MS

    def _spend_report(self, shard: int, now_ms: int, cost_ms: int) -> None:
        owed_ms = max(0, self._reports_spent_until_ms[shard] - now_ms) + cost_ms
        self._reports_spent_until_ms[shard] = now_ms + min(owed_ms, (REPORT_BURST + 1) * BUSY_WATERMARK_MS)

    def _closing_pace(self, now_ms: int, table: PolicyTable) -> int:
        if not 0 <= now_ms - self._paced_at_ms < TABLE_LAG_MS:
            live = (row.config for row in table.experiments.values() if row.state not in FINAL_STATES)
            pace_ms = min((min(config.windows()) for config in live), default=0) // CLOSING_PACE_RATIO
            self._closing_pace_ms = max(pace_ms, BUSY_WATERMARK_MS)
            self._paced_at_ms = now_ms
        return self._closing_pace_ms


def tick_interval_s(last_cost_s: float, longest_s: float = MAX_TICK_S) -> float:
    return min(longest_s, max(MIN_TICK_S, last_cost_s * TICK_COST_RATIO))
