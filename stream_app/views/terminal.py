"""Results, laid out for a terminal. All but users' names can be shown in ASCII."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from stream_app.model import wording
from stream_app.model.config import ExperimentConfig, Metric
from stream_app.model.published import Receipt
from stream_app.model.segments import label_of
from stream_app.model.status import SegmentStatus, Status
from stream_app.views import design, segments
from stream_app.views.commands import sender
from stream_app.views.effects import EffectRow, Judged, effects_table
from stream_app.views.regret import regret_sentence
from stream_app.views.so_far import first_results, so_far
from stream_app.views.verdict_style import TONES, Tone, details_beside_warnings, tone_of

BAR_CELLS = 24
METRICS_A_TABLE = 3
LATEST_COMMANDS = 5
MOST_SEGMENTS = 20
MAX_PAYLOAD_CHARS = 200
MIN_WIDTH_FOR_RECENT_INTERVALS = 110
HEADLINE_STYLES: dict[Tone, str] = {
    "open": "bold",
    "hopeful": "bold cyan",
    "good": "bold green",
    "caution": "bold yellow",
    "bad": "bold red",
}

Truth = Mapping[tuple[str, str, str], float]  # by metric, arm and versus


def status_view(
    config: ExperimentConfig, status: Status, truth: Truth | None = None, receipts: Sequence[Receipt] = ()
) -> RenderableType:
    return _spaced(
        Group(_heading(status), _design(config)),
        _arms(status),
        _so_far(config, status),
        *_results(config, status, truth),
        *_segments(config, status),
        *_past(status, receipts),
        verdict_view(status),
    )


def segment_view(config: ExperimentConfig, status: Status, own: SegmentStatus) -> RenderableType:
    units, closed = segments.units_of(own), sum(arm.closed for arm in own.arms)
    facts = f"  {wording.count(units, 'unit')}, {closed:,} closed"
    has_effects = any(effect.estimate is not None for effect in own.effects)
    return _spaced(
        Text.assemble(_text(f"{status.experiment}, {label_of(own.segment)}", "bold"), facts),
        _traffic(own),
        *([EffectsView(effects_table(config, own), status.confidence)] if has_effects else []),
        Group(
            _text(f"{own.verdict.headline}.", HEADLINE_STYLES[TONES[own.verdict.kind]]),
            *map(_text, own.verdict.details),
        ),
    )


def brief_view(config: ExperimentConfig, status: Status, truth: Truth) -> RenderableType:
    """Short enough to be redrawn on one screen."""
    results = list(_results(config, status, truth)) or [_so_far(config, status)]
    return _spaced(_heading(status), _arms(status), results[0], verdict_view(status))


def verdict_view(status: Status) -> RenderableType:
    verdict = status.verdict
    return Group(
        _text(f"{verdict.headline}.", HEADLINE_STYLES[tone_of(status)]),
        *map(_text, details_beside_warnings(status)),
        *(_text(f"Warning: {each.text}", "red" if each.holds_back else "yellow") for each in status.warnings),
        Text.assemble(("Next step. ", "bold"), _text(verdict.next_step)),
    )


@dataclass(frozen=True)
class EffectsView:
    """A row is bold if it is proven."""

    metrics: Sequence[tuple[Metric, Sequence[EffectRow]]]
    confidence: float
    truth: Truth | None = None

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        has_recent = any(row.recent for _, rows in self.metrics for row in rows)
        is_wide = options.max_width >= MIN_WIDTH_FOR_RECENT_INTERVALS
        spare_columns = 2 if is_wide else 0 if self.truth else 1
        recent_headings = ["recent", "its interval"][:spare_columns] if has_recent else []
        headings = ["effect", wording.interval_name(self.confidence), "lift", *recent_headings]
        view = table(["metric", "pair"], [*headings, "truth"] if self.truth else headings)
        for metric, rows in self.metrics:
            label = f"{metric.name} (% pts)" if metric.kind == "conversion" else metric.name
            for row in rows:
                arm, versus = row.effect.arm, row.effect.versus
                recent = [row.recent.estimate, row.recent.interval] if row.recent else [wording.UNKNOWN] * 2
                figures = [row.all_time.estimate, row.all_time.interval, row.lift]
                figures += recent[: len(recent_headings)]
                if self.truth:
                    true_effect = self.truth[metric.name, arm, versus] * wording.effect_factor(metric)
                    figures.append(wording.number(true_effect, signed=True))
                style = None if row.finding in ("not proven", "disabled") else "bold"
                view.add_row(Text(label), Text(f"{arm} - {versus}"), *plain(*figures), style=style)
        yield view


def table(labels: Sequence[str], figures: Sequence[str]) -> Table:
    """Columns of labels, which give way in a narrow terminal, and then columns of figures."""
    return Table(
        *(Column(Text(heading), overflow="fold") for heading in labels),
        *(Column(Text(heading), justify="right", no_wrap=True) for heading in figures),
        box=None,
    )


def plain(*figures: str) -> list[str]:
    """With hyphens for the page's dashes."""
    return [each.replace(wording.MINUS, "-").replace(wording.UNKNOWN, "-") for each in figures]


def _text(words: str, style: str = "") -> Text:
    """What people wrote, such as a description, must not steer the terminal."""
    return Text(re.sub("[\0-\t\v-\x1f\x7f-\x9f]", " ", plain(words)[0]), style)


def _spaced(*parts: RenderableType) -> Group:
    return Group(*(each for part in parts for each in (part, "")))


def _heading(status: Status) -> Text:
    shipped = segments.shipped_arms(status)
    state = " ".join([status.state, *(["by segment"] if len(shipped) > 1 else shipped)])
    if status.set_aside_ms or status.run > 1:
        state = f"run {status.run}, {'set aside' if status.set_aside_ms else state}"
    facts = f"  {state}, {wording.count(status.units, 'unit')}, {status.closed:,} closed"
    return Text.assemble((status.experiment, "bold"), facts)


def _design(config: ExperimentConfig) -> Text:
    lines = [
        config.description,
        ", ".join(design.experiment_settings(config)),
        ", ".join(design.audience_settings(config)),
        ", ".join(design.segment_settings(config)),
        *(f"{each.name}: {', '.join(design.metric_settings(config, each))}" for each in config.reported),
        *(
            f"payload of {arm}: {text[:MAX_PAYLOAD_CHARS]}{'...' * (len(text) > MAX_PAYLOAD_CHARS)}"
            for arm, text in config.payloads.items()
        ),
    ]
    return _text("\n".join(filter(None, lines)), "dim")


def _past(status: Status, receipts: Sequence[Receipt]) -> Iterator[RenderableType]:
    if receipts:
        view = table(["at", "by", "command"], [])
        for each in receipts[-LATEST_COMMANDS:]:
            # Without the ellipsis of a long value, which is not ASCII.
            changes = [
                line.replace("\N{HORIZONTAL ELLIPSIS}", "...")
                for line in each.changes.get(status.experiment, [])
            ]
            outcome = [f"refused: {each.refusal}"] if each.refusal else changes
            what = _text("\n".join([each.command, *outcome]), "red" if each.refusal else "")
            view.add_row(wording.date_and_time(each.at_ms), _text(sender(each)), what)
        cut = f", the latest {LATEST_COMMANDS} of {len(receipts):,} commands"
        yield Group(f"History{cut if len(receipts) > LATEST_COMMANDS else ''}:", view)
    if runs := status.earlier_runs:
        numbers = wording.names([str(each.run) for each in reversed(runs)])
        yield _text(f"Earlier runs: {numbers}. Read one with --run {runs[-1].run}.")


def _traffic(status: Judged) -> Table:
    view = table(["arm"], ["units", "closed", "traffic"])
    for arm in status.arms:
        view.add_row(
            Text(arm.arm),
            f"{arm.units:,}",
            f"{arm.closed:,}",
            wording.percent(arm.propensity),
            ProgressBar(1, arm.propensity, BAR_CELLS, complete_style="cyan", finished_style="cyan"),
            Text("disabled", "red") if arm.disabled else Text("" if arm.active else "beaten", "dim"),
        )
    return view


def _arms(status: Status) -> RenderableType:
    explained = [arm for arm in status.arms if arm.disabled and arm.disabled_because]
    remarks = [
        *(f"{arm.arm} is disabled: {arm.disabled_because}" for arm in explained),
        *design.late_arms(status),
    ]
    return Group(_traffic(status), *(_text(f" {remark}") for remark in remarks))


def _segments(config: ExperimentConfig, status: Status) -> Iterator[RenderableType]:
    if not (lines := segments.segment_lines(config, status)):
        return
    metric, has_rivals = config.metrics[0], len(config.arms) > 2
    labels = ["segment", status.state if segments.shipped_arms(status) else "best arm"]
    view = table(labels, ["units", "effect", wording.interval_name(status.confidence)])
    if has_rivals:
        view.add_column("of", overflow="fold")
    harmed: dict[str, list[str]] = {}
    for line in lines[:MOST_SEGMENTS]:
        view.add_row(
            _text(line.label + " *" * line.disagrees),
            _text(line.shipped or f"{line.own.best_arm} ({line.standing})"),
            f"{line.units:,}",
            *plain(line.contest.all_time.estimate, line.contest.all_time.interval),
            *[_text(line.contest.effect.arm)] * has_rivals,
            style=None if line.contest.finding in ("not proven", "disabled") else "bold",
        )
    for line in lines:
        for harm in line.harms:
            harmed.setdefault(harm, []).append(line.label)
    remarks = [
        *(["* disagrees with the overall leader."] if status.verdict.dissent else []),
        *(f"For {wording.names(own)}, {harm}." for harm, own in list(harmed.items())[:MOST_SEGMENTS]),
        *(each for each in segments.remarks(config, status) if each not in status.verdict.details),
    ]
    if rest := lines[MOST_SEGMENTS:]:
        more = f"And {wording.count(len(rest), 'more segment')}"
        remarks.insert(0, f"{more}. --segment LABEL shows any in full, and --json has them all.")
    against = ("" if has_rivals else f"of {config.arms[1]} ") + f"against {config.arms[0]}"
    heading = f"By segment, the effect on {metric.name} {against} ({wording.effect_unit(metric)}):"
    yield Group(_text(heading), view, *map(_text, remarks))


def _so_far(config: ExperimentConfig, status: Status) -> RenderableType:
    parts: list[RenderableType] = ["So far, with open windows; not yet evidence. Total (per unit entered):"]
    for start in range(0, len(config.metrics), METRICS_A_TABLE):
        metrics = config.metrics[start : start + METRICS_A_TABLE]
        view = table(["arm"], [])
        for metric in metrics:  # these may wrap, since a name can be far longer than its figures
            view.add_column(Text(metric.name), justify="right", overflow="fold")
        for arm in status.arms:
            cells = (so_far(status, arm, metric) for metric in metrics)
            view.add_row(Text(arm.arm), *plain(*(f"{cell.total} ({cell.per_unit})" for cell in cells)))
        parts.append(view)
    remarks = *design.unlike_units(config), *design.late_metrics(status)
    return Group(*parts, *map(_text, remarks), *filter(None, [first_results(status)]))


def _results(config: ExperimentConfig, status: Status, truth: Truth | None) -> Iterator[RenderableType]:
    # A watched metric with a short window has effects before any unit is closed.
    if any(effect.estimate is not None for effect in status.effects):
        yield EffectsView(effects_table(config, status), status.confidence, truth)
    if status.closed:
        yield _text(regret_sentence(config, status))
