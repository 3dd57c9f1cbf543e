"""The closed sets of words that users see in states, decisions and refusals."""

from typing import Literal

State = Literal["running", "paused", "stopped", "shipped"]
FINAL_STATES = ("stopped", "shipped")
# Why a unit got its arm.
Reason = Literal["new", "sticky", "paused", "stopped", "shipped", "disabled"]
# Why an event was refused.
Fault = Literal["malformed", "oversized", "invalid", "unknown_experiment"]
