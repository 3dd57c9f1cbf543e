"""What an analysis reports."""

import msgspec

from stream_app.model.status import Effect
from stream_app.stats.offline.designs import Design
from stream_app.stats.offline.ratio_checks import RatioCheck


class ArmResult(msgspec.Struct):
    """`mean` is weighted where the log has propensities. An arm that was never shown has nulls."""

    arm: str
    units: int
    mean: float | None
    lower: float | None
    upper: float | None
    effective_sample_size: float


class Weighting(msgspec.Struct):
    effective_sample_size: float
    least_propensity: float
    uniform_policy_value: float  # plain inverse weighting: the mean reward had all arms been equally likely


class Analysis(msgspec.Struct):
    design: Design
    confidence: float
    units: int
    reward_range: tuple[float, float]
    capped_units: int
    arms: list[ArmResult]
    effects: list[Effect]
    sample_ratio: RatioCheck | None
    weighting: Weighting | None
    notes: list[str]  # what was assumed, and what was done to the input
