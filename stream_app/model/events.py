"""Exposures, outcomes and decisions, and why one may be refused."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from stream_app.errors import ArmstreamError
from stream_app.model.config import MAX_NAME_CHARS, MAX_VALUE
from stream_app.model.reasons import Fault, Reason

MAX_EVENT_BYTES = 256 * 1024
MAX_ID_CHARS = 512
# From 1973 to the year 5138. Today's date in seconds is below this range, and in microseconds above it.
MIN_TS_MS = 10**11
MAX_TS_MS = 10**14
# A unit that could hardly have got another arm says nothing of the difference between them.
MIN_PROPENSITY = 1e-6
UNIX_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_CHARS)]
UnitId = Annotated[str, Meta(min_length=1, max_length=MAX_ID_CHARS)] | int
Moment = Annotated[float, Meta(ge=MIN_TS_MS, lt=MAX_TS_MS)] | Annotated[datetime, Meta(tz=True)]
ArmName = Name | int
Propensity = Annotated[float, Meta(ge=MIN_PROPENSITY, le=1 - MIN_PROPENSITY)]
Value = Annotated[float, Meta(ge=-MAX_VALUE, le=MAX_VALUE)]


class Exposure(msgspec.Struct, omit_defaults=True, gc=False):
    """A unit reached an experiment. Only that of an external one has an `arm`, and maybe a `propensity`."""

    experiment: Name
    unit: UnitId
    ts: Moment | None = None
    arm: ArmName | None = None
    propensity: Propensity | None = None
    attributes: dict[str, Any] | None = None


class Outcome(msgspec.Struct, omit_defaults=True, gc=False):
    """Something that a unit did. An `id` repeated for the same unit and metric counts once."""

    unit: UnitId
    metric: Name
    value: Value = 1.0
    id: Annotated[str, Meta(max_length=MAX_ID_CHARS)] | int | None = None
    ts: Moment | None = None
    experiment: Name | None = None  # with one, it counts for no other


class Decision(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """The answer to one exposure. A repeat has the same `id` and the same bytes.

    An `id` that starts with "unlogged-" is of an answer from a worker's memory, and is in no log.
    """

    id: str
    experiment: str
    unit: str
    arm: str
    propensity: float | None
    epoch: int
    reason: Reason
    ts: int
    payload: Any = None


def _from_numpy(value: object) -> object:
    """Ids and values are often numpy's scalars."""
    if not hasattr(value, "item"):
        raise ArmstreamError(f"an event holds strings, numbers and times, not a {type(value).__name__}")
    return value.item()


encode = msgspec.json.Encoder(enc_hook=_from_numpy).encode


class Problem(msgspec.Struct, frozen=True):
    """Why the event at `index` was refused."""

    index: int
    reason: Fault
    field: str | None
    cause: str

    def describe(self) -> str:
        return f"{self.field}: {self.cause}" if self.field else self.cause


class BadEventError(ArmstreamError):
    def __init__(self, problem: Problem) -> None:
        super().__init__(f"event {problem.index}: {problem.describe()}")
        self.problem = problem


def refuse_any(problems: Sequence[Problem]) -> None:
    if problems:
        raise BadEventError(problems[0])
