"""The events as an application holds them. The engine's own types would bring numpy and scipy along."""

import uuid
from datetime import datetime
from decimal import Decimal
from typing import Any, Literal

import msgspec

Unit = str | int | uuid.UUID
Time = int | datetime | None  # epoch milliseconds, or a datetime with a zone


class Exposure(msgspec.Struct, omit_defaults=True):
    experiment: str
    unit: Unit
    ts: Time = None


class Outcome(msgspec.Struct, omit_defaults=True):
    """Gets a random `id` if it has none, so sending the same object again counts once."""

    unit: Unit
    metric: str
    value: float | Decimal = 1.0
    id: Unit | None = None
    # Left to the worker by default: a clock here that ran behind would put outcomes before their exposures.
    ts: Time = None

    def __post_init__(self) -> None:
        self.value = float(self.value)  # JSON's true is no number
        if self.id is None or self.id == "":
            self.id = uuid.uuid4().hex


class Decision(msgspec.Struct, frozen=True):
    """With the reason `fallback` no worker answered: `arm` is the caller's, and the rest is None."""

    experiment: str
    unit: str
    arm: str
    reason: Literal["new", "sticky", "paused", "stopped", "shipped", "fallback"]
    id: str | None = None
    propensity: float | None = None
    epoch: int | None = None
    ts: int | None = None


def _from_numpy(value: Any) -> Any:
    if not hasattr(value, "item"):
        raise TypeError(f"an event holds strings, numbers and times, not a {type(value).__name__}")
    return value.item()


encode = msgspec.json.Encoder(enc_hook=_from_numpy).encode
