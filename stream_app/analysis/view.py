"""An analysis, laid out for a terminal."""

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from stream_app.analysis.result import Analysis
from stream_app.stats.offline.ratio_checks import RatioCheck

# With more arms than this, only the pairs against the control are shown. --json has them all.
_MAX_ARMS_FOR_ALL_PAIRS = 6


def analysis_view(analysis: Analysis) -> RenderableType:
    control, interval = analysis.arms[0].arm, f"{analysis.confidence * 100:g}% interval"
    weighting = analysis.weighting
    arms = _table("arm", "units", "mean", interval, *(["effective units"] if weighting else []))
    for arm in analysis.arms:
        cells = [f"{arm.units:,}", _number(arm.mean), f"{_number(arm.lower)} to {_number(arm.upper)}"]
        arms.add_row(Text(arm.arm), *cells, *([f"{arm.effective_sample_size:,.0f}"] if weighting else []))
    effects = _table("pair", "effect", interval, "lift")
    for effect in analysis.effects:
        if len(analysis.arms) <= _MAX_ARMS_FOR_ALL_PAIRS or effect.versus == control:
            effects.add_row(
                Text(f"{effect.arm} - {effect.versus}"),
                _number(effect.estimate, "+"),
                f"{_number(effect.lower, '+')} to {_number(effect.upper, '+')}",
                "-" if effect.lift is None else f"{effect.lift:+.1%}",
                style="bold" if (effect.lower or 0) > 0 or (effect.upper or 0) < 0 else None,
            )
    heading = Text.assemble(
        (analysis.effects[0].metric, "bold"), f"  {analysis.units:,} units, control: {control}"
    )
    notes = [] if analysis.sample_ratio is None else [_verdict(analysis.sample_ratio)]
    if weighting:
        notes.append(
            Text(
                f"Effective sample size {weighting.effective_sample_size:,.0f}; least propensity "
                f"{weighting.least_propensity:.3g}; "
                f"a uniform policy's value {weighting.uniform_policy_value:.3g}."
            )
        )
    return Group(heading, "", arms, "", effects, "", *notes, *map(Text, analysis.notes))


def _table(first: str, *numeric: str) -> Table:
    return Table(Column(first, overflow="fold"), *(Column(h, justify="right") for h in numeric), box=None)


def _number(number: float | None, sign: str = "") -> str:
    if number is None:
        return "-"
    return f"{number:{sign},.0f}" if abs(number) >= 1000 else f"{number:{sign}.4g}"


def _verdict(check: RatioCheck) -> Text:
    figure = f"{check.test} test, p = {check.p_value:.2g}"
    if not check.mismatch:
        return Text(f"No sample-ratio mismatch found ({figure}).")
    return Text(
        f"Sample-ratio mismatch ({figure}): do not trust these results. Rows are missing or repeated, "
        "or the split or propensities are wrong.",
        "bold red",
    )
