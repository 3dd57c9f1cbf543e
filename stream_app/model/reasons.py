"""The closed sets of words that users see in states, decisions and refusals."""

from typing import Literal

# While it is shipping, only the units whose windows are open keep their arms.
State = Literal["running", "paused", "stopped", "shipped", "shipping"]
FINAL_STATES = ("stopped", "shipped")
# Why a unit got its arm.
Reason = Literal["new", "sticky", "paused", "stopped", "shipped", "disabled", "override", "excluded"]
# Why an event was refused.
Fault = Literal["malformed", "oversized", "invalid", "unknown_experiment"]
