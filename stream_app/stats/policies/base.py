"""What every policy is given and must provide."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream_app.errors import ArmstreamError
from stream_app.stats.arrays import Bools, Floats
from stream_app.stats.contest import Contest
from stream_app.stats.evidence import Evidence

MAX_ARMS = 100


@dataclass(frozen=True)
class Settings:
    arms: int
    exploration_decay: float
    confidence: float
    planned_units: int | None
    runs: tuple[int, ...]
    weights: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        if not 2 <= self.arms <= MAX_ARMS:
            raise ArmstreamError(f"the number of arms is {self.arms}; it must be from 2 to {MAX_ARMS}")
        if not 0 <= self.exploration_decay <= 1:
            raise ArmstreamError(f"exploration_decay is {self.exploration_decay}; it must be from 0 to 1")
        if not 0 < self.confidence < 1:
            raise ArmstreamError(f"confidence is {self.confidence}; it must be above 0 and below 1")
        if self.planned_units is not None and self.planned_units < 1:
            raise ArmstreamError(f"planned_units is {self.planned_units}; it must be at least 1")

    def floor(self, units: Floats) -> Floats:
        """The least propensity of any arm: 1 / (K t^alpha)."""
        floor: Floats = np.maximum(units, 1) ** -self.exploration_decay / self.arms
        return floor


class Policy(ABC):
    """A deterministic rule from evidence to propensities."""

    steers = False  # whether open and recent units set its contest, and it keeps floors throughout a cycle

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        # Whatever a policy must remember, changed in place, so that it is saved and restored.
        self.memory: dict[str, NDArray[Any]] = {}

    @abstractmethod
    def shares(self, evidence: Evidence, contest: Contest) -> Floats:
        """How the rule itself would split traffic."""

    def allocate(self, evidence: Evidence, contest: Contest) -> tuple[Floats, Bools]:
        """Propensities and the active set. The floor keeps every pair's interval shrinking."""
        floor = self.settings.floor(evidence.units)
        return floor + (1 - self.settings.arms * floor) * self.shares(evidence, contest), contest.active

    def paper_result(self, evidence: Evidence) -> tuple[Floats, Floats] | None:
        """The estimate and error bound of the policy's own paper, if it has them."""
        return None
