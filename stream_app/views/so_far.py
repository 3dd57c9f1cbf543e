"""What open windows show: the outcomes so far, and when there will be results."""

from dataclasses import dataclass

from stream_app.model import wording
from stream_app.model.config import Metric
from stream_app.model.reasons import FINAL_STATES
from stream_app.model.status import ArmStatus, Status


@dataclass(frozen=True)
class SoFar:
    total: str
    per_unit: str  # that entered, closed or not


def so_far(status: Status, arm: ArmStatus, metric: Metric) -> SoFar:
    total, units = arm.so_far[metric.name], status.units_counted(arm, metric.name)
    per_unit = total / units if units else None
    return SoFar(wording.total(total, metric), wording.mean(per_unit, metric))


def first_results(status: Status, now_ms: int | None = None) -> str | None:
    """None unless they are still to come."""
    due_ms = status.first_results_ms
    if due_ms is None or status.closed or status.set_aside_ms or status.state in FINAL_STATES:
        return None
    wait = f", in {wording.rough_duration(due_ms - now_ms)}" if now_ms is not None and now_ms < due_ms else ""
    return f"First results are due at {wording.date_and_time(due_ms)}{wait}."
