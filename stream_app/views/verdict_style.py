"""How a verdict is presented. The verdict itself is the engine's."""

from typing import Literal

from stream_app.model.reasons import FINAL_STATES
from stream_app.model.status import Status, VerdictKind

Tone = Literal["open", "hopeful", "good", "caution", "bad"]

TONES: dict[VerdictKind, Tone] = {
    "waiting": "open",
    "racing": "open",
    "ahead": "hopeful",
    "ship": "good",
    "good_enough": "good",
    "trade_off": "caution",
    "changed": "caution",
    "check_data": "bad",
}
# The kinds that wait for a person, the most urgent first.
NEED_A_DECISION: tuple[VerdictKind, ...] = ("check_data", "changed", "trade_off", "ship", "good_enough")


def tone_of(status: Status) -> Tone:
    """An experiment that ended with another arm than its verdict's is no success."""
    tone, kept = TONES[status.verdict.kind], status.shipped or status.shipping or status.arms[0].arm
    is_decided = status.state in (*FINAL_STATES, "shipping")
    return "open" if tone == "good" and is_decided and kept != status.verdict.arm else tone


def details_beside_warnings(status: Status) -> list[str]:
    """A verdict repeats the warnings that hold it back, and a view shows those once, as warnings."""
    warned = {warning.text for warning in status.warnings}
    return [detail for detail in status.verdict.details if detail not in warned]
