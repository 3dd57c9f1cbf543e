"""Results, laid out for a terminal. All but users' names can be shown in ASCII."""

from collections.abc import Mapping, Sequence

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from stream_app.model import wording
from stream_app.model.config import ExperimentConfig, Metric
from stream_app.model.status import Effect, Status
from stream_app.views.effects import effects_table
from stream_app.views.verdict import Verdict, verdict_of

BAR_CELLS = 24
_HEADLINE_STYLES = {"good": "bold green", "open": "bold", "bad": "bold red"}

Truth = Mapping[tuple[str, str, str], float]  # by metric, arm and versus


def status_view(config: ExperimentConfig, status: Status, truth: Truth | None = None) -> RenderableType:
    state = status.state if status.shipped is None else f"shipped {status.shipped}"
    heading = Text.assemble(
        (status.experiment, "bold"),
        f"  {state}, epoch {status.epoch}, {wording.count(status.units, 'unit')}, {status.closed:,} closed",
    )
    results: list[RenderableType] = []
    if status.closed:
        regret, number = status.regret, wording.number
        cost = (
            f"Regret {number(regret.estimate)} (from {number(regret.lower)} to {number(regret.upper)}); "
            f"an even split would have lost {number(regret.even_split)}."
        )
        effects = effects_view(config.arms, config.metrics, status.effects, status.confidence, truth)
        results = [effects, "", *plain(cost)]
    return Group(heading, "", _arms(status), "", *results, verdict_view(verdict_of(config, status)), "")


def verdict_view(verdict: Verdict) -> RenderableType:
    details = " ".join(verdict.details).replace(wording.MINUS, "-")
    return Group(
        Text.assemble((f"{verdict.headline}. ", _HEADLINE_STYLES[verdict.tone]), details),
        *(Text(warning, "bold yellow") for warning in verdict.warnings),
    )


def effects_view(
    arms: Sequence[str],
    metrics: Sequence[Metric],
    effects: Sequence[Effect],
    confidence: float,
    truth: Truth | None = None,
) -> Table:
    """A row is bold if its interval excludes zero."""
    headings = ["effect", wording.interval_name(confidence), "lift", *(["truth"] if truth else [])]
    view = table(["metric", "pair"], headings)
    for metric, rows in effects_table(arms, metrics, effects):
        label = f"{metric.name} (% points)" if metric.kind == "conversion" else metric.name
        for row in rows:
            arm, versus, figures = row.effect.arm, row.effect.versus, [row.estimate, row.interval, row.lift]
            if truth:
                true_effect = truth[metric.name, arm, versus] * wording.effect_factor(metric)
                figures.append(wording.number(true_effect, signed=True))
            style = None if row.finding == "unclear" else "bold"
            view.add_row(Text(label), Text(f"{arm} - {versus}"), *plain(*figures), style=style)
    return view


def table(labels: Sequence[str], figures: Sequence[str]) -> Table:
    """Columns of labels, which give way in a narrow terminal, and then columns of figures."""
    return Table(
        *(Column(heading, overflow="fold") for heading in labels),
        *(Column(heading, justify="right", no_wrap=True) for heading in figures),
        box=None,
    )


def plain(*figures: str) -> list[str]:
    """With hyphens for the page's dashes."""
    return [each.replace(wording.MINUS, "-").replace(wording.UNKNOWN, "-") for each in figures]


def _arms(status: Status) -> Table:
    view = table(["arm"], ["units", "closed", "propensity"])
    for arm in status.arms:
        view.add_row(
            Text(arm.arm),
            f"{arm.units:,}",
            f"{arm.closed:,}",
            wording.percent(arm.propensity),
            ProgressBar(1, arm.propensity, BAR_CELLS, complete_style="cyan", finished_style="cyan"),
            Text("" if arm.active else "eliminated", "dim"),
        )
    return view
