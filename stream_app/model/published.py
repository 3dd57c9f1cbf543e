"""The rows of the policy table that other programs may read. They are JSON."""

from typing import Literal

import msgspec

from stream_app.model.reasons import State

POLICY_PREFIX = "policy/"
RECEIPT_PREFIX = "command/"


class LivePolicy(msgspec.Struct):
    """An experiment's current epoch. Of two rows with one key, the higher `position` is the newer."""

    position: int
    experiment: str
    state: State
    epoch: int
    propensities: dict[str, float]
    active: list[str]
    # By segment and arm, where segments have their own. `propensities` is then their mix.
    segments: list[list[float]] | msgspec.UnsetType = msgspec.UNSET
    version: Literal[1] = 1


class Receipt(msgspec.Struct):
    """What became of the command at `position` of the tally log. One with a `refusal` changed nothing."""

    position: int
    at_ms: int
    by: str
    command: str
    refusal: str | None
    who: str = ""
    experiments: list[str] = []  # those that it names
    changes: dict[str, list[str]] = {}  # by experiment, of a definition
    version: Literal[1] = 1

    @property
    def accepted(self) -> bool:
        return self.refusal is None
