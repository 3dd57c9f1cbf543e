"""One unit in one experiment, as `explain` tells it."""

from typing import Literal

import msgspec

from stream_app.model.events import Decision

OutcomeFate = Literal[
    "counted",
    "late",
    "repeated_id",
    "before_exposure",
    "after_window",
    "too_early",
    "waiting",
    "unmatched",
    "other_metric",
    "dropped",
    "redelivered",
    "other_experiment",
    "metric_added_later",
]
CauseKind = Literal[
    "attribute",
    "traffic",
    "layer",
    "disabled_override",
    "shipping",
    "open_while_shipping",
    "deleted",
    "shipped_to_segment",
    "other_segment",
]


class Cause(msgspec.Struct):
    """What a decision's reason leaves unsaid."""

    decision: str
    kind: CauseKind
    point: int | None = None  # the unit's, in the traffic or the layer
    taking_part: tuple[int, int] | None = None  # the points from the first to before the second
    names: list[str] = []  # the attributes that `exclude` lists, the layer, the override's arm, or a segment


class Share(msgspec.Struct):
    """An arm's tickets run from `first_ticket` to `last_ticket`. A disabled arm has none."""

    arm: str
    propensity: float
    first_ticket: int
    last_ticket: int


class Draw(msgspec.Struct):
    decision: str | None  # null if it is gone from the logs
    epoch: int
    ticket: int | None  # null, with no shares, if another system chose the arm
    arm: str
    propensity: float
    shares: list[Share]
    other_arms: list[str] = []  # that such a system also showed it
    segment: dict[str, str] | None = None  # by attribute; empty if it is gone from the logs
    is_personalised: bool = False  # then the shares are its segment's
    covariates: dict[str, float] = {}  # by metric


class Lengthening(msgspec.Struct):
    """Time that armstream itself took, and gave back. Each puts off a window's limits for some outcomes."""

    decided_from: int | None  # those that arrived from this on get `delay_ms` more for both limits
    delay_ms: int
    retried_ms: int  # those that a worker timed may arrive this much later, the delay included
    undated_ms: int  # and if they had no `ts`, their window is this much longer, the delay included
    last_closes_at: int  # after which no outcome is on time


class Window(msgspec.Struct):
    """Outcomes of its `metrics` count if `start_ts <= ts < end_ts` and they arrive before `closes_at`.

    So do those less than `skew_ms` before `start_ts`, unless they are known to have arrived first.
    Of one that had closed before the logs start, the times are to the second or null.
    """

    state: Literal["open", "closed", "dropped"]
    start_ts: int | None
    end_ts: int | None
    closes_at: int | None
    skew_ms: int
    metrics: list[str]
    lengthened: Lengthening | None = None


class ToldOutcome(msgspec.Struct):
    """While the window is open, `fate` is what it would be if nothing more came."""

    place: str | None  # shard, record and row; null if it is gone from the logs, as its id is then
    metric: str
    value: float
    id: str | None
    ts: int
    arrival: int
    fate: OutcomeFate


class Reward(msgspec.Struct):
    metric: str
    value: float
    capped: bool


class Story(msgspec.Struct):
    experiment: str
    unit: str
    shard: int
    run: int = 1
    runs: list[int] = []  # all that the name has had
    is_set_aside: bool = False  # by a restart or a deletion
    is_external: bool = False
    watermark: int = 0
    logs_start: int | None = None  # the time of their savepoint, if earlier events are gone
    decisions: list[Decision] = []
    causes: list[Cause] = []
    redelivered_exposures: int = 0
    draw: Draw | None = None
    window: Window | None = None  # of the first metric
    other_windows: list[Window] = []
    outcomes: list[ToldOutcome] = []
    rewards: list[Reward] = []
    later_metrics: list[str] = []  # appended after its draw, so they do not count it

    @property
    def windows(self) -> list[Window]:
        return [self.window, *self.other_windows] if self.window else []

    def window_of(self, metric: str) -> Window | None:
        return next((window for window in self.windows if metric in window.metrics), None)
