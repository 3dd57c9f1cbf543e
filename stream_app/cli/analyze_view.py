"""What `armstream analyze` shows."""

from rich.console import Group, RenderableType
from rich.text import Text

from stream_app.analysis import Analysis, RatioCheck
from stream_app.model import wording
from stream_app.model.config import Metric
from stream_app.views.effects import effect_rows, shown_pairs
from stream_app.views.terminal import HEADLINE_STYLES, EffectsView, plain, table


def analysis_view(analysis: Analysis) -> RenderableType:
    names, weighting = [arm.arm for arm in analysis.arms], analysis.weighting
    # A file does not say whether its rewards are conversions, so figures stay in the reward's own units.
    reward = Metric(analysis.effects[0].metric, "sum", analysis.reward_range)
    heading = Text.assemble((reward.name, "bold"), f"  {analysis.units:,} units, control: {names[0]}")
    headings = ["units", "mean", wording.interval_name(analysis.confidence)]
    arms = table(["arm"], [*headings, "effective units"] if weighting else headings)
    means = wording.estimates([(arm.mean, arm.lower, arm.upper) for arm in analysis.arms])
    for arm, mean in zip(analysis.arms, means, strict=True):
        effective = [f"{arm.effective_sample_size:,.0f}"] if weighting else []
        arms.add_row(Text(arm.arm), f"{arm.units:,}", *plain(*mean), *effective)
    rows = effect_rows(reward, shown_pairs(names, analysis.effects))
    effects = EffectsView([(reward, rows)], analysis.confidence)
    notes = [] if analysis.sample_ratio is None else [_ratio_view(analysis.sample_ratio)]
    if weighting:
        notes.append(
            f"Effective sample size {weighting.effective_sample_size:,.0f}; least propensity "
            f"{weighting.least_propensity:.3g}; "
            f"a uniform policy's value {weighting.uniform_policy_value:.3g}."
        )
    return Group(heading, "", arms, "", effects, "", *notes, *map(Text, analysis.notes))


def _ratio_view(check: RatioCheck) -> RenderableType:
    figure = f"{check.test} test, p = {check.p_value:.2g}"
    if not check.mismatch:
        return f"No sample-ratio mismatch found ({figure})."
    causes = "rows are missing or repeated, or the split or propensities are wrong"
    return Group(
        Text.assemble(
            ("Do not trust these results. ", HEADLINE_STYLES["bad"]),
            "The arms did not get the shares of units that they were drawn with.",
        ),
        f"Sample-ratio mismatch ({figure}): {causes}.",
    )
