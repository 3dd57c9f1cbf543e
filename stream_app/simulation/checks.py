"""Refusal of a study's parameters."""

from stream_app.errors import ArmstreamError


def check_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise ArmstreamError(f"{name} is {value:,}; it must be from {low:,} to {high:,}")
