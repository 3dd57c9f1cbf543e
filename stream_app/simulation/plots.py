"""Pictures of studies."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from stream_app.errors import ArmstreamError
from stream_app.simulation.study import Study

_MOST_LEGEND_ARMS = 10


def draw(studies: Sequence[Study], frontier: Sequence[Study]) -> Figure:
    """Regret, error and the frontier over exploration_decay, and below them each policy's allocation."""
    rows = -(-len(studies) // 4)
    figure = Figure(figsize=(13, 4 + 2.8 * rows), layout="constrained")
    grid = figure.add_gridspec(2, 1, height_ratios=[4, 2.8 * rows])
    top, bottom = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    regret, error, trade_off = top.subplots(1, 3)
    for study in studies:
        regret.plot(study.curves.units, study.curves.regret, label=study.label)
        error.plot(study.curves.units, study.curves.max_pair_error)
        trade_off.plot(study.regret, study.max_pair_error, "o", zorder=3)
    _label(regret, "Regret", "mean reward lost")
    _label(error, "Error", "worst pair's mean absolute error")
    if all(study.max_pair_error > 0 for study in studies):
        log_axes(error, "y")
    regret.legend(frameon=False)
    _draw_frontier(trade_off, frontier)
    for index, study in enumerate(studies):
        axes = bottom.add_subplot(rows, min(len(studies), 4), index + 1)
        _draw_allocation(axes, study)
    if len(studies[0].means) <= _MOST_LEGEND_ARMS:
        bottom.legend(
            *axes.get_legend_handles_labels(),
            title="arm's mean",
            loc="outside right center",
            reverse=True,
            frameon=False,
        )
    return figure


def save(figure: Figure, path: Path) -> None:
    try:
        figure.savefig(path, dpi=90)
    except (OSError, ValueError, RuntimeError) as error:
        raise ArmstreamError(f"cannot write the plot to {path}: {error}") from None


def log_axes(axes: Axes, which: str) -> None:
    """Logarithmic, with plain numbers at 1, 2 and 5. Call it once the data is drawn."""
    for name in which:
        axes.set(**{f"{name}scale": "log"})
        axis = axes.xaxis if name == "x" else axes.yaxis
        low, high = axis.get_view_interval()
        if high < 300 * low:
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axis.set_major_formatter("{x:,.10g}")
            axis.set_minor_formatter(NullFormatter())


def _label(axes: Axes, title: str, quantity: str) -> None:
    axes.set(title=title, xlabel="units", ylabel=quantity)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _draw_frontier(axes: Axes, frontier: Sequence[Study]) -> None:
    regrets, errors = [s.regret for s in frontier], [s.max_pair_error for s in frontier]
    axes.plot(regrets, errors, ".-", color="grey", label=f"{frontier[0].label}, by exploration_decay")
    for study, regret, error in zip(frontier, regrets, errors, strict=True):
        axes.annotate(
            f"{study.exploration_decay:g}", (regret, error), (5, 4), textcoords="offset points", fontsize=8
        )
    axes.set(title="Regret against error, at the end", xlabel="regret", ylabel="error")
    axes.margins(0.1)
    if min(regrets + errors) > 0:
        log_axes(axes, "xy")
    axes.legend(frameon=False)


def _draw_allocation(axes: Axes, study: Study) -> None:
    arms = len(study.means)
    axes.stackplot(
        study.curves.units,
        study.curves.propensities.T,
        labels=[f"{mean:g}" for mean in study.means],
        colors=[colormaps["viridis"](0.9 * arm / (arms - 1)) for arm in range(arms)],
    )
    _label(axes, f"Allocation: {study.label}", "mean propensity")
    axes.margins(0)
