"""`armstream simulate`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from stream_app.cli.options import AsJson
from stream_app.cli.output import console, print_json
from stream_app.errors import ArmstreamError
from stream_app.model.config import DEFAULT_TOLERANCE
from stream_app.model.segments import OTHER

if TYPE_CHECKING:
    from stream_app.simulation import SegmentStudy, Study

FRONTIER_DECAYS = (0.0, 0.1, 0.2, 0.3, 0.4, 0.6, 1.0)
RewardKind = Literal["bernoulli", "gaussian", "revenue"]


def _in_calendar(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Calendar time")


def _of_attributes(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Segments and a covariate")


def simulate(
    means: Annotated[str, typer.Option(help="Each arm's true mean, such as 0.03,0.04.")],
    units: Annotated[
        int | None, typer.Option(help="Units in one run. Alone, it gives a run with no calendar.")
    ] = None,
    policy: Annotated[
        list[str] | None,
        typer.Option(help="exp3eg unless given. Repeat it, or use commas, to compare several."),
    ] = None,
    exploration_decay: Annotated[float, typer.Option(help="0 is an even split, 1 the least regret.")] = 0.25,
    confidence: Annotated[float, typer.Option(help="For all pairs at all times.")] = 0.95,
    tolerance: Annotated[
        float, typer.Option(help="An arm is good enough within this share of the control's mean.")
    ] = DEFAULT_TOLERANCE,
    runs: Annotated[int, typer.Option(help="Independent runs.")] = 1000,
    epochs: Annotated[
        int | None,
        typer.Option(help="Equal steps, at most one a unit. Without a calendar, 200 unless given."),
    ] = None,
    drift: Annotated[
        float, typer.Option(help="All means move together, from -DRIFT to +DRIFT times their average.")
    ] = 0.0,
    delay: Annotated[
        int, typer.Option(help="Epochs from a unit's draw to its closing, without a calendar.")
    ] = 0,
    rewards: Annotated[RewardKind, typer.Option(help="The rewards' distribution.")] = "bernoulli",
    deviation: Annotated[float, typer.Option(help="Of gaussian rewards.")] = 1.0,
    median_order: Annotated[float, typer.Option(help="Of revenue rewards.")] = 30.0,
    cap: Annotated[float, typer.Option(help="Of revenue rewards: the top of the metric's range.")] = 500.0,
    better: Annotated[Literal["higher", "lower"], typer.Option(help="Which means are better.")] = "higher",
    watched: Annotated[
        str | None, typer.Option(help="Each arm's rate of something bad, such as refunds: 0.01,0.012.")
    ] = None,
    segment: Annotated[
        list[str] | None,
        _of_attributes("SHARE:MEANS, such as 0.3:0.05,0.04. Repeat it for more; the rest have --means."),
    ] = None,
    personalise: Annotated[
        bool, _of_attributes("First run exp3eg with propensities for each segment.", "--personalise")
    ] = False,
    covariate: Annotated[
        float, _of_attributes("Its R squared: the share of the rewards' variance that it explains.")
    ] = 0.0,
    units_per_day: Annotated[
        float | None, _in_calendar("New units a day. Give two of this, --days and --units.")
    ] = None,
    days: Annotated[float | None, _in_calendar("The length of a run.")] = None,
    window: Annotated[str | None, _in_calendar("The attribution window: 1h unless given.")] = None,
    cycle: Annotated[
        str | None, _in_calendar("As in an experiment: 7d, or none for a window under 10m, unless given.")
    ] = None,
    mean_delays: Annotated[
        str | None, _in_calendar("Mean delay of outcomes, for all arms or for each: 12h,48h.")
    ] = None,
    change: Annotated[
        list[str] | None,
        _in_calendar("DAY:MEANS, the means from that day on: 8:0.05,0.04. Repeat it for more."),
    ] = None,
    weekend: Annotated[str | None, _in_calendar("Each arm's mean on Saturdays and Sundays.")] = None,
    start_day: Annotated[str | None, _in_calendar("The first day of a run: monday unless given.")] = None,
    seed: Annotated[int, typer.Option(help="The same seed gives the same study.")] = 0,
    frontier: Annotated[
        bool, typer.Option("--frontier", help="Also run the first policy across exploration_decay.")
    ] = False,
    plot: Annotated[
        Path | None, typer.Option(help="Draw regret, error, allocation and the frontier: .png, .svg or .pdf.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run a design many times on arms whose means are known."""
    from rich.console import Console
    from rich.progress import Progress

    from stream_app import simulation
    from stream_app.simulation.rewards import Rewards
    from stream_app.stats.learner import Learner, Scale

    arm_means, changes = _numbers("means", means), _changes(change or [])
    segments = [_with_means("segment", text, "share", "0.3") for text in segment or []]
    names = list(dict.fromkeys(name.strip().lower() for name in ",".join(policy or ["exp3eg"]).split(",")))
    # Refuse what is wrong before the first long study, not after it.
    for name in names:
        Learner(len(arm_means), [Scale()], name)
    if plot and not (plot.suffix.lower() in (".png", ".svg", ".pdf") and plot.parent.is_dir()):
        raise ArmstreamError(f"plot is {plot}; it must be a .png, .svg or .pdf file in a folder that exists")
    distributions: dict[RewardKind, Rewards] = {
        "bernoulli": simulation.Bernoulli(),
        "gaussian": simulation.Gaussian(deviation),
        "revenue": simulation.Revenue(median_order, cap),
    }
    compared = [("exp3eg", True)] * personalise + [(name, False) for name in names]
    designs = [(each, exploration_decay) for each in compared]
    if frontier or plot:
        designs += [(compared[0], decay) for decay in FRONTIER_DECAYS]

    results: list[Study] = []
    terminal = Console(stderr=True)
    with Progress(console=terminal, transient=True, disable=not terminal.is_terminal) as bar:
        task = bar.add_task("Simulating", total=len(designs))
        for (name, is_personalised), decay in designs:
            study = simulation.simulate(
                arm_means,
                units,
                policy=name,
                exploration_decay=decay,
                confidence=confidence,
                runs=runs,
                epochs=epochs,
                drift=drift,
                delay=delay,
                rewards=distributions[rewards],
                tolerance=tolerance,
                better=better,
                watched=None if watched is None else _numbers("watched", watched),
                segments=segments,
                personalise=is_personalised,
                covariate=covariate,
                units_per_day=units_per_day,
                days=days,
                window=window,
                cycle=cycle,
                mean_delays=mean_delays,
                changes=changes or None,
                weekend=None if weekend is None else _numbers("weekend", weekend),
                start_day=start_day,
                seed=seed,
                progress=lambda done: bar.update(task, completed=len(results) + done),
            )
            results.append(study)
    studies, sweep = results[: len(compared)], results[len(compared) :]

    if as_json:
        lists = {"studies": [s.figures() for s in studies], "frontier": [s.figures() for s in sweep]}
        print_json(studies[0].figures() | lists)
    else:
        _print_table(results if frontier else studies)
        for study in studies if segments else ():
            _print_segments(study)
    if plot:
        from stream_app.simulation import plots

        plots.save(plots.draw(studies, sweep), plot)


def _numbers(name: str, text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise ArmstreamError(f"{name} is {text!r}; write numbers with commas, such as 0.03,0.04") from None


def _with_means(name: str, text: str, what: str, example: str) -> tuple[float, list[float]]:
    try:
        spelled, means = text.split(":")
        number = float(spelled)
    except ValueError:
        raise ArmstreamError(
            f"{name} is {text!r}; write a {what} and the means, such as {example}:0.05,0.04"
        ) from None
    return number, _numbers(f"the {name} at {what} {number:g}", means)


def _changes(texts: Sequence[str]) -> dict[float, Sequence[float]]:
    changes: dict[float, Sequence[float]] = {}
    for text in texts:
        day, means = _with_means("change", text, "day", "8")
        if day in changes:
            raise ArmstreamError(f"day {day:g} has two changes")
        changes[day] = means
    return changes


def _print_table(studies: Sequence["Study"]) -> None:
    from stream_app.views.terminal import table

    first, rows = studies[0], [_cells(study) for study in studies]
    view = table(["policy"], list(rows[0]))
    for study, cells in zip(studies, rows, strict=True):
        view.add_row(study.label, *cells.values())
    size = f"{first.runs:,} runs of {first.units:,} units" + (
        f" in {first.days:g} days" if first.days else ""
    )
    console().print(view, f"\n{size}. An even split's regret is {first.even_split_regret:,.1f}.")
    # Only what happened is told, which keeps the table narrow.
    for study in studies:
        if events := _events(study):
            decay = (
                f" at {study.exploration_decay:g}" if len({s.exploration_decay for s in studies}) > 1 else ""
            )
            console().print(f"{study.label}{decay}: {'; '.join(events)}.")


def _print_segments(study: "Study") -> None:
    from stream_app.views.terminal import table

    rows = [
        {"share": f"{own.share:.3g}", "regret": f"{own.regret:,.1f}", "+/-": f"{own.half_width:.3g}"}
        | _winner_cells(own)
        for own in study.segments
    ]
    view = table(["segment"], list(rows[0]))
    for name, cells in zip([*map(str, range(1, len(rows))), OTHER], rows, strict=True):
        view.add_row(name, *cells.values())
    missed = f"an interval of some segment missed in {study.segment_miscoverage:.1%} of runs"
    console().print(f"\nBy segment, {study.label}: {missed}.")
    console().print(view)


def _cells(study: "Study") -> dict[str, str]:
    return {
        "decay": f"{study.exploration_decay:g}",
        "regret": f"{study.regret:,.1f}",
        "error": f"{study.max_pair_error:.3g}",
        "+/-": f"{study.half_width:.3g}",
        "missed": f"{study.miscoverage:.1%}",
    } | _winner_cells(study)


def _winner_cells(study: "Study | SegmentStudy") -> dict[str, str]:
    winner_at = f"{study.units_to_winner:,.0f}" if study.units_to_winner else "none"
    return {
        "winner at": _day(study.days_to_winner) if study.days_to_winner else winner_at,
        "named": f"{study.winner_rate:.0%}",
        "wrong": f"{study.wrong_winner_rate:.1%}",
    }


def _events(study: "Study") -> list[str]:
    found = [
        ("a winner was withdrawn", study.withdrawn_rate, study.days_to_withdrawal),
        ("the winner at the end is not the best", study.outdated_winner_rate, None),
        ("an arm was good enough before any winner", study.good_enough_rate, study.days_to_good_enough),
        ("an arm was wrongly called good enough", study.wrong_good_enough_rate, None),
        ("harm to the watched metric was proven", study.alarm_rate, study.days_to_alarm),
    ]
    return [
        f"{what} in {rate:.1%} of runs" + (f" (half of all runs by {_day(day)})" if day else "")
        for what, rate, day in found
        if rate
    ]


def _day(day: float) -> str:
    return f"day {day:,.1f}" if day >= 1 else f"day {day:.2g}"
