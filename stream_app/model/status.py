"""An experiment's results, as the API, the command line and the notebook give them."""

import msgspec

from stream_app.model.reasons import State


class ArmStatus(msgspec.Struct):
    arm: str
    units: int
    closed: int
    propensity: float
    active: bool
    # By metric, over closed units. Drift biases differences of plain means: compare arms by `effects`.
    totals: dict[str, float]
    means: dict[str, float | None]
    variances: dict[str, float | None]


class Effect(msgspec.Struct, omit_defaults=True):
    """`arm` minus `versus`. `lift` is that over the mean of `versus`. Null is not known, or unbounded."""

    metric: str
    arm: str
    versus: str
    estimate: float | None
    lower: float | None
    upper: float | None
    lift: float | None
    lift_lower: float | None
    lift_upper: float | None
    paper_estimate: float | None = None
    paper_bound: float | None = None


class Regret(msgspec.Struct):
    estimate: float | None
    lower: float | None
    upper: float | None
    even_split: float | None  # what an even split of the same units would have lost


class SampleRatio(msgspec.Struct):
    p_value: float
    mismatch: bool


class Status(msgspec.Struct):
    experiment: str
    state: State
    policy: str
    confidence: float
    epoch: int
    units: int
    closed: int
    winner: str | None
    winner_epoch: int | None
    winner_beaten: bool
    shipped: str | None
    arms: list[ArmStatus]
    effects: list[Effect]
    regret: Regret
    sample_ratio: SampleRatio
    late_outcomes: int
    outcomes_outside_window: int
    capped_units: dict[str, int]
