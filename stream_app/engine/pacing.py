"""How often time is written into the logs. Both runtimes follow these rules."""

BUSY_WATERMARK_MS = 250
IDLE_WATERMARK_MS = 30_000
MIN_TICK_S = 0.2
MAX_TICK_S = 1.0
# Ticks are spaced so that learn takes about one part in this many of a core.
TICK_COST_RATIO = 20


def watermark_is_due(now_ms: int, last_ms: int, has_news: bool, next_close_ms: int) -> bool:
    """Often while events flow or a window is due, and otherwise seldom, so idle logs hardly grow."""
    busy = has_news or next_close_ms <= now_ms
    return not 0 <= now_ms - last_ms < (BUSY_WATERMARK_MS if busy else IDLE_WATERMARK_MS)


def tick_interval_s(last_cost_s: float) -> float:
    return min(MAX_TICK_S, max(MIN_TICK_S, last_cost_s * TICK_COST_RATIO))
