"""What the clients add to the model's events."""

# The fields below are wider than those that they override.
# mypy: disable-error-code="assignment"

import uuid
from typing import Literal

from stream_app.model import events
from stream_app.model.encoding import Number, Time, Unit, plain_id
from stream_app.model.placeholders import is_placeholder
from stream_app.model.reasons import Reason


class Outcome(events.Outcome):
    """Gets a random `id` if it has none, so sending the same object again counts once."""

    unit: Unit
    value: Number = 1.0
    id: Unit | None = None
    ts: Time = None

    def __post_init__(self) -> None:
        # `ts` is left to the worker: a clock here that ran behind would put outcomes before their exposures.
        if self.id is None or is_placeholder(str(plain_id(self.id))):
            self.id = uuid.uuid4().hex


class Decision(events.Decision, frozen=True, kw_only=True):
    """With the reason `cached` or `fallback` no worker answered, and the fields below it are None."""

    reason: Reason | Literal["cached", "fallback"]
    id: str | None = None
    propensity: float | None = None
    epoch: int | None = None
    ts: int | None = None
