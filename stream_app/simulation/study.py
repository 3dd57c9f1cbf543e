"""Many runs of one design, summed up."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from itertools import count
from typing import Any

import numpy as np

from stream_app.errors import ArmstreamError
from stream_app.model.config import DEFAULT_TOLERANCE, check_range
from stream_app.simulation.calendar import MAX_UNITS, Calendar, CalendarWorld, check_means
from stream_app.simulation.driver import LiveDriver
from stream_app.simulation.rewards import Bernoulli, Rewards
from stream_app.simulation.scoring import Scores, score
from stream_app.simulation.segments import Segments
from stream_app.simulation.verdicts import time_by
from stream_app.simulation.world import World
from stream_app.stats.arrays import Floats
from stream_app.stats.capacity import MAX_COHORTS
from stream_app.stats.policies.base import MAX_ARMS

DEFAULT_EPOCHS = 200
MAX_WORK = 10**11  # runs x epochs x arms^2 x any segments; a core does some 10^6 a second

# Runs go in batches whose arrays stay in the processor's cache, and whose open units fit in memory.
_BATCH_PAIRS = 8_000
_BATCH_OPEN_CELLS = 1_000_000
_SUMS = ("units", "regret_sums", "error_sums", "propensity_sums")


@dataclass(frozen=True)
class Curves:
    """Means over runs, at up to 200 points of the experiment."""

    units: Floats
    regret: Floats
    max_pair_error: Floats
    propensities: Floats  # [point, arm]


@dataclass(frozen=True)
class SegmentStudy:
    """One segment's part of a study, whose fields of the same names it follows."""

    share: float
    means: tuple[float, ...]
    regret: float
    half_width: float
    units_to_winner: float | None  # of all segments together
    days_to_winner: float | None
    winner_rate: float
    wrong_winner_rate: float


@dataclass(frozen=True)
class Study:
    policy: str
    personalise: bool
    exploration_decay: float
    means: tuple[float, ...]  # of all segments together
    units: int
    runs: int
    regret: float  # mean reward lost against giving every unit the best arm of the moment and of its segment
    even_split_regret: float
    max_pair_error: float  # the worst pair's mean absolute error at the end
    half_width: float  # of the widest interval at the end, in the median run
    miscoverage: float  # the share of runs in which any interval missed at any epoch
    units_to_winner: float | None  # in the median run; None if that run names no winner
    winner_rate: float
    wrong_winner_rate: float  # runs that ever named an arm that was not the best over the days that named it
    outdated_winner_rate: float  # runs that end with a winner that is not the best by then
    withdrawn_rate: float
    good_enough_rate: float  # runs that found an arm good enough before any winner
    wrong_good_enough_rate: float  # runs that called an arm so that was not within the tolerance
    alarm_rate: float | None  # runs that proved harm to the watched metric; None without one
    # None without a calendar. Each but the first is of the median run, and None if that has no such day.
    days: float | None
    days_to_winner: float | None
    days_to_withdrawal: float | None
    days_to_good_enough: float | None
    days_to_alarm: float | None
    segments: tuple[SegmentStudy, ...]  # as they were given, and then the rest of the traffic
    segment_miscoverage: float | None  # runs in which any segment's interval ever missed; None without any
    curves: Curves = field(repr=False, compare=False)

    @property
    def label(self) -> str:
        return "personalised" if self.personalise else self.policy

    def figures(self) -> dict[str, object]:
        """Everything but the curves."""
        return {name: value for name, value in asdict(self).items() if name != "curves"}


def simulate(
    means: Sequence[float],
    units: int | None = None,
    *,
    policy: str = "exp3eg",
    exploration_decay: float = 0.25,
    confidence: float = 0.95,
    tolerance: float = DEFAULT_TOLERANCE,
    runs: int = 1000,
    epochs: int | None = None,
    drift: float = 0.0,
    delay: int = 0,
    rewards: Rewards = Bernoulli(),  # noqa: B008 (frozen)
    better: str = "higher",
    watched: Sequence[float] | None = None,
    segments: Sequence[tuple[float, Sequence[float]]] = (),
    personalise: bool = False,
    covariate: float = 0.0,
    units_per_day: float | None = None,
    days: float | None = None,
    window: str | None = None,
    cycle: str | None = None,
    mean_delays: Sequence[str] | str | None = None,
    changes: Mapping[float, Sequence[float]] | None = None,
    weekend: Sequence[float] | None = None,
    start_day: str | None = None,
    seed: int = 0,
    progress: Callable[[float], None] = lambda done: None,
) -> Study:
    """Runs an experiment on arms with known `means`, `runs` times. The same seed gives the same study.

    Any two of `units`, `units_per_day` and `days` put it in calendar time, with an experiment's `window` and
    `cycle`. `changes` gives the means from a day on, and `weekend` those of Saturdays and Sundays.

    With `units` alone there is no cycle. Propensities change `epochs` times: 200 by default, or `units` for
    after every unit. A unit closes `delay` epochs after its draw.

    `segments` are pairs of a share of the traffic and its means; `means` are then those of the rest.
    `covariate` is the share of the rewards' variance that a flag on each unit explains.

    `drift` moves all means together, from -drift to +drift times their average. `watched` is each arm's rate
    of something bad, such as refunds. `progress` is told the share that is done.
    """
    arms = len(means)
    check_range("the number of means", arms, 2, MAX_ARMS)
    check_means("means", means, arms)
    check_range("runs", runs, 1, 10**6)
    check_range("drift", drift, -100, 100)
    check_range("seed", seed, 0, 2**64)
    if better not in ("higher", "lower"):
        raise ArmstreamError(f"better is {better!r}; it must be higher or lower")
    if watched is not None:
        for rate in watched:
            check_range("a watched rate", rate, 0, 1)
        check_means("watched", watched, arms)
    for _, own in segments:
        check_means("a segment", own, arms)
    if personalise and not segments:
        raise ArmstreamError("personalise needs segments: give a share of the traffic with its own means")
    if segments and (changes or weekend is not None):
        raise ArmstreamError("segments keep their means, so they cannot go with changes or weekend")
    calendar = _calendar_of(
        units,
        units_per_day,
        days,
        window=window,
        cycle=cycle,
        mean_delays=mean_delays.split(",") if isinstance(mean_delays, str) else mean_delays,
        changes=changes,
        weekend=weekend,
        start_day=start_day,
    )
    size = calendar.units if calendar else units or 0
    if epochs is not None:
        check_range("epochs", epochs, 1, min(size, 10**6))
    settings: dict[str, Any] = {
        "drift": drift,
        "rewards": rewards,
        "higher_is_better": better == "higher",
        "watched": None if watched is None else np.array(watched, dtype=np.float64),
    }
    if calendar is None:
        epochs = epochs or min(DEFAULT_EPOCHS, size)
        check_range("delay", delay, 0, epochs)
        world = World(np.array(means, dtype=np.float64), size, epochs, delay=delay, **settings)
    elif delay:
        raise ArmstreamError("delay counts epochs; in calendar time, give window and mean_delays")
    else:
        world = calendar.world(np.array(means, dtype=np.float64), epochs=epochs, **settings)
    world = replace(world, covariate=covariate)
    if segments:
        mix = Segments.of(segments, means)
        world = replace(world, means=mix.shares @ mix.means, segments=mix)
    if (work := runs * world.epochs * arms**2 * world.segment_count) > MAX_WORK:
        product = "runs x epochs x arms^2" + " x segments" * bool(segments)
        raise ArmstreamError(f"{product} is {work:.2g}; it must be at most {MAX_WORK:.0e}")

    rng, sizes, steps = np.random.default_rng(seed), batch_sizes(world, runs), count(1)
    batches = (
        score(
            world,
            LiveDriver(world, size, policy, exploration_decay, confidence, tolerance, personalise),
            rng,
            lambda: progress(next(steps) / (len(sizes) * world.epochs)),
        )
        for size in sizes
    )
    return study_of(world, policy, exploration_decay, batches, tolerance, personalise)


def _calendar_of(
    units: int | None, units_per_day: float | None, days: float | None, **options: Any
) -> Calendar | None:
    given = {name: value for name, value in options.items() if value is not None}
    if units is not None:
        check_range("units", units, 1, MAX_UNITS)
    for name, value in (("units_per_day", units_per_day), ("days", days)):
        if value is not None and not value > 0:
            raise ArmstreamError(f"{name} is {value}; it must be above 0")
    if units and not units_per_day and not days:
        if given:
            raise ArmstreamError(f"{next(iter(given))} needs calendar time: give units_per_day or days too")
        return None
    if units_per_day and days and not units:
        return Calendar(units_per_day, days, **given)
    if units and units_per_day and not days:
        return Calendar(units_per_day, units / units_per_day, **given)
    if units and days and not units_per_day:
        return Calendar(units / days, days, **given)
    raise ArmstreamError("give units alone, or two of units, units_per_day and days")


def batch_sizes(world: World, runs: int) -> list[int]:
    arms = world.means.shape[-1]
    open_steps = max(step + 1 - world.closed_by(step) for step in range(world.epochs)) + 1
    open_cells = arms * (open_steps + arms * min(open_steps, MAX_COHORTS))
    most = max(min(_BATCH_PAIRS // arms**2, _BATCH_OPEN_CELLS // open_cells) // world.segment_count, 1)
    return [min(most, runs - start) for start in range(0, runs, most)]


def study_of(
    world: World,
    policy: str,
    exploration_decay: float,
    batches: Iterable[Scores],
    tolerance: float = DEFAULT_TOLERANCE,
    personalise: bool = False,
) -> Study:
    """Sums up the scores of a world whose runs all have the same means and units."""
    by_run: dict[str, Any] = {each.name: [] for each in fields(Scores) if each.name not in _SUMS}
    sums: dict[str, Any] = dict.fromkeys(_SUMS, 0)
    for scores in batches:
        for name, parts in by_run.items():
            parts.append(getattr(scores, name))
        sums = {name: total + getattr(scores, name) for name, total in sums.items()}
    by_run = {name: np.concatenate(parts) for name, parts in by_run.items()}
    joined = Scores(**by_run, **sums)
    runs, days = len(joined.regret), world.calendar.days if isinstance(world, CalendarWorld) else None
    units, regrets, errors, propensities = (total / runs for total in sums.values())
    curves = Curves(units, regrets, errors.max(axis=(-2, -1)), propensities)
    return Study(
        policy=policy,
        personalise=personalise,
        exploration_decay=exploration_decay,
        means=tuple(world.means.tolist()),
        units=int(world.units),
        runs=runs,
        regret=float(joined.regret.mean()),
        even_split_regret=float(joined.even_split_regret.mean()),
        max_pair_error=float(curves.max_pair_error[-1]),
        half_width=float(np.median(joined.half_width)),
        miscoverage=float(joined.missed.mean()),
        units_to_winner=time_by(joined.named_at),
        winner_rate=_rate(joined.named_at),
        wrong_winner_rate=float(joined.wrong_winner.mean()),
        outdated_winner_rate=float(joined.outdated_winner.mean()),
        withdrawn_rate=_rate(joined.withdrawn_day),
        good_enough_rate=_rate(joined.good_enough_day),
        wrong_good_enough_rate=float((joined.good_enough_gap > tolerance + 1e-9).mean()),
        alarm_rate=None if world.watched is None else _rate(joined.alarm_day),
        days=days,
        days_to_winner=days and time_by(joined.named_day),
        days_to_withdrawal=days and time_by(joined.withdrawn_day),
        days_to_good_enough=days and time_by(joined.good_enough_day),
        days_to_alarm=days and time_by(joined.alarm_day),
        segments=_segment_studies(world.segments, joined, days) if world.segments else (),
        segment_miscoverage=float(joined.segment_missed.any(axis=1).mean()) if world.segments else None,
        curves=curves,
    )


def _segment_studies(segments: Segments, scores: Scores, days: float | None) -> tuple[SegmentStudy, ...]:
    return tuple(
        SegmentStudy(
            share=share,
            means=tuple(segments.means[id_].tolist()),
            regret=float(scores.segment_regret[:, id_].mean()),
            half_width=float(np.median(scores.segment_half_width[:, id_])),
            units_to_winner=time_by(scores.segment_named_at[:, id_]),
            days_to_winner=days and time_by(scores.segment_named_day[:, id_]),
            winner_rate=_rate(scores.segment_named_at[:, id_]),
            wrong_winner_rate=float(scores.segment_wrong_winner[:, id_].mean()),
        )
        for id_, share in enumerate(segments.shares.tolist())
    )


def _rate(times: Floats) -> float:
    return float(np.isfinite(times).mean())
