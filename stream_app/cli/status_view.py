"""A status, laid out for a terminal."""

from collections.abc import Mapping, Sequence

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from stream_app.engine.learn.status import status_of
from stream_app.engine.log.rows import ExperimentRow
from stream_app.model.status import Effect, Status
from stream_app.service.report.verdict import verdict_of
from stream_app.service.report.wording import count

BAR_CELLS = 24
# With more arms than this, only the pairs against the control are shown. --json has them all.
MAX_ARMS_FOR_ALL_PAIRS = 6

Truth = Mapping[tuple[str, str, str], float]  # by metric, arm and versus


def experiment_view(row: ExperimentRow) -> RenderableType:
    """With the report page's warnings, and its reason while there are no results."""
    status = status_of(row)
    verdict = verdict_of(row.config, status)
    reasons = [] if status.closed else [Text(detail) for detail in verdict.details]
    return status_view(status, remarks=[*reasons, *(Text(each, "bold yellow") for each in verdict.warnings)])


def status_view(status: Status, truth: Truth | None = None, remarks: Sequence[Text] = ()) -> RenderableType:
    state = status.state if status.shipped is None else f"shipped {status.shipped}"
    winner = "no winner yet" if status.winner is None else f"winner: {status.winner}"
    if status.winner_beaten:
        winner += " (since beaten)"
    heading = Text.assemble(
        (status.experiment, "bold"),
        f"  {state}, epoch {status.epoch}, {count(status.units, 'unit')}, {status.closed:,} closed, ",
        (winner, "bold green" if status.winner and not status.winner_beaten else ""),
    )
    regret = status.regret
    cost = Text(
        f"Regret {_amount(regret.estimate)} (from {_amount(regret.lower)} to {_amount(regret.upper)}); "
        f"an even split would have lost {_amount(regret.even_split)}."
    )
    results: list[RenderableType] = [_effects(status, truth), "", cost] if status.closed else []
    if status.sample_ratio.mismatch:
        results.append(Text("Sample-ratio mismatch: do not trust these results.", "bold red"))
    return Group(heading, "", _arms(status), "", *results, *remarks, "")


def _arms(status: Status) -> Table:
    table = Table("arm", *_numeric("units", "closed", "propensity"), "", box=None)
    for arm in status.arms:
        bar = Text("█" * round(arm.propensity * BAR_CELLS), "cyan")
        if not arm.active:
            bar.append(" eliminated", "dim")
        table.add_row(Text(arm.arm), f"{arm.units:,}", f"{arm.closed:,}", f"{arm.propensity:.1%}", bar)
    return table


def _effects(status: Status, truth: Truth | None) -> Table:
    headings = ["effect", f"{status.confidence * 100:g}% interval", "lift", *(["truth"] if truth else [])]
    table = Table("metric", "pair", *_numeric(*headings), box=None)
    for effect in status.effects:
        if len(status.arms) > MAX_ARMS_FOR_ALL_PAIRS and effect.versus != status.arms[0].arm:
            continue
        numbers = [
            _signed(effect.estimate),
            f"{_signed(effect.lower)} to {_signed(effect.upper)}",
            "-" if effect.lift is None else f"{effect.lift:+.1%}",
            *([_signed(truth[effect.metric, effect.arm, effect.versus])] if truth else []),
        ]
        pair = Text(f"{effect.arm} - {effect.versus}")
        table.add_row(Text(effect.metric), pair, *numbers, style="bold" if _excludes_zero(effect) else None)
    return table


def _numeric(*headings: str) -> list[Column]:
    return [Column(heading, justify="right", no_wrap=True) for heading in headings]


def _excludes_zero(effect: Effect) -> bool:
    return (effect.lower or 0) > 0 or (effect.upper or 0) < 0


def _signed(number: float | None) -> str:
    return "-" if number is None else f"{number:+.3g}"


def _amount(number: float | None) -> str:
    return "-" if number is None else f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"
