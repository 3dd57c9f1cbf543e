"""An experiment's results, as the API, the command line and the notebook give them."""

from typing import Literal

import msgspec

from stream_app.model.reasons import State

VerdictKind = Literal[
    "waiting", "racing", "ahead", "ship", "good_enough", "trade_off", "changed", "check_data"
]
WarningCode = Literal[
    "no_outcomes",
    "outcomes_stopped",
    "uncounted_outcomes",
    "capped",
    "wide_range",
    "similar_metric",
    "sample_ratio",
    "two_arms",
    "late_exposures",
    "past_guardrail",
    "missing_attribute",
    "dead_letters",
]


class ArmStatus(msgspec.Struct):
    arm: str
    units: int
    closed: int
    propensity: float
    active: bool
    # By metric, over closed units. Drift biases differences of plain means: compare arms by `effects`.
    # A ratio has a mean alone.
    totals: dict[str, float]
    means: dict[str, float | None]
    variances: dict[str, float | None]
    so_far: dict[str, float]  # by metric, over all units, open windows included. It is not yet evidence
    disabled: bool
    disabled_because: str | None
    joined_ms: int | None = None  # if it was appended


class AppendedMetric(msgspec.Struct):
    """It counts only the units that were drawn since it joined."""

    metric: str
    joined_ms: int
    units: dict[str, int]  # by arm


class Run(msgspec.Struct):
    """One that a restart set aside."""

    run: int
    started_ms: int
    set_aside_ms: int


class Recent(msgspec.Struct):
    """An effect over the latest period alone."""

    estimate: float | None
    lower: float | None
    upper: float | None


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
    recent: Recent | None = None  # a status always has it, and the analysis of a file never


class Regret(msgspec.Struct):
    """All null once an effect is seen to have changed, since no one arm was then the best throughout."""

    estimate: float | None
    lower: float | None
    upper: float | None
    even_split: float | None  # what an even split of the same units would have lost


class SampleRatio(msgspec.Struct):
    p_value: float
    mismatch: bool


class Lead(msgspec.Struct):
    """The verdict's arm minus `versus` on the first metric, by the test that named it."""

    versus: str
    estimate: float  # allows for the arm having been picked for its lead
    lift: float | None
    at_least: float  # the limit nearer to a loss; an upper one where lower is better


class Harm(msgspec.Struct):
    """What the verdict's arm does to a watched metric, as a share of the control's mean. Above 0 is harm."""

    metric: str
    proven: bool
    estimate: float | None
    at_most: float | None  # null while any harm is possible
    is_recent: bool = False  # whether these are of the latest period alone, where it is proven


class Dissent(msgspec.Struct):
    """A segment in which `arm` is proven to be better than the verdict's arm, or than the leader."""

    segment: dict[str, str]
    arm: str


class Verdict(msgspec.Struct):
    """`text` is the headline, the details and the next step, in that order."""

    kind: VerdictKind
    arm: str | None
    text: str
    headline: str  # has no full stop
    details: list[str]
    next_step: str
    lead: Lead | None = None
    harms: list[Harm] = []
    dissent: list[Dissent] = []


class DataWarning(msgspec.Struct):
    code: WarningCode
    text: str
    metric: str | None
    holds_back: bool  # whether it could explain the result, so that there is no winner while it lasts


class SegmentStatus(msgspec.Struct):
    """The intervals of all segments hold together, and so do their verdicts."""

    segment: dict[str, str]  # by attribute
    arms: list[ArmStatus]
    effects: list[Effect]  # with nothing known of `recent`
    verdict: Verdict
    best_arm: str  # the one to give it, on what is known so far. Only its verdict says whether that is proven
    shipped: str | None


class SegmentGain(msgspec.Struct):
    """Each segment's `best_arm` minus the best single arm, on the first metric, over all units."""

    versus: str
    estimate: float  # is flattered by the picking of the arms. The interval allows for that
    lower: float
    upper: float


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
    units_in_two_arms: int  # of an external experiment. Each counts for the first that was read
    first_results_ms: int | None  # when the first unit closes, or closed. Null until one has entered
    verdict: Verdict
    warnings: list[DataWarning]
    # A restart stores a status, so every later field needs a default.
    description: str = ""
    traffic: float = 1.0
    shipping: str | None = None  # the arm that is shipped once the open windows have closed
    appended_metrics: list[AppendedMetric] = []
    run: int = 1
    started_ms: int = 0
    set_aside_ms: int | None = None  # of an earlier run
    earlier_runs: list[Run] = []
    segments: list[SegmentStatus] = []
    segment_gain: SegmentGain | None = None  # null while one arm looks the best for all

    def units_counted(self, arm: ArmStatus, metric: str) -> int:
        return next(
            (each.units[arm.arm] for each in self.appended_metrics if each.metric == metric), arm.units
        )
