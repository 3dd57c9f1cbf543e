"""How each kind of verdict is presented. The verdict itself is the engine's."""

from typing import Literal

from stream_app.model.status import VerdictKind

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
