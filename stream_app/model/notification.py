"""What the notifications topic and the webhook get."""

from typing import Literal

import msgspec

from stream_app.model.reasons import State
from stream_app.model.status import Dissent, VerdictKind

NotificationType = Literal["verdict_changed", "guardrail_fired", "segment_disagrees"]


class CurrentVerdict(msgspec.Struct):
    kind: VerdictKind
    arm: str | None
    headline: str
    text: str
    next_step: str


class PreviousVerdict(msgspec.Struct):
    kind: VerdictKind
    arm: str | None
    run: int


class FiredGuardrail(msgspec.Struct):
    arm: str
    disabled: bool  # false in an external experiment, whose arms only the other system can take out
    reason: str


class Notification(msgspec.Struct):
    """A change of verdict, a guardrail that fired, or segments that disagree. A repeat has the same `id`."""

    version: Literal[1]
    id: str
    type: NotificationType
    ts: int  # when it was noticed
    experiment: str
    run: int
    state: State
    verdict: CurrentVerdict
    previous: PreviousVerdict | None
    guardrail: FiredGuardrail | None
    text: str  # for a chat, escaped as Slack wants it
    dissent: list[Dissent] = []  # the segments that have come to disagree
