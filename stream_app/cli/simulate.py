"""`armstream simulate`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from stream_app.cli.options import AsJson
from stream_app.cli.output import console, print_json
from stream_app.errors import ArmstreamError

if TYPE_CHECKING:
    from stream_app.simulation import Study

FRONTIER_DECAYS = (0.0, 0.1, 0.2, 0.3, 0.4, 0.6, 1.0)
RewardKind = Literal["bernoulli", "gaussian", "revenue"]


def simulate(
    means: Annotated[str, typer.Option(help="Each arm's true mean, such as 0.03,0.04.")],
    units: Annotated[int, typer.Option(help="Units in one run.")],
    policy: Annotated[
        list[str] | None,
        typer.Option(help="exp3eg unless given. Repeat it, or use commas, to compare several."),
    ] = None,
    exploration_decay: Annotated[float, typer.Option(help="0 is an even split, 1 the least regret.")] = 0.25,
    confidence: Annotated[float, typer.Option(help="For all pairs at all times.")] = 0.95,
    runs: Annotated[int, typer.Option(help="Independent runs.")] = 1000,
    epochs: Annotated[
        int | None, typer.Option(help="Updates of the policy: 200 unless given, and at most one a unit.")
    ] = None,
    drift: Annotated[
        float, typer.Option(help="All means move together, from -DRIFT to +DRIFT times their average.")
    ] = 0.0,
    delay: Annotated[int, typer.Option(help="Epochs from a unit's draw to its closing.")] = 0,
    rewards: Annotated[RewardKind, typer.Option(help="The rewards' distribution.")] = "bernoulli",
    deviation: Annotated[float, typer.Option(help="Of gaussian rewards.")] = 1.0,
    median_order: Annotated[float, typer.Option(help="Of revenue rewards.")] = 30.0,
    cap: Annotated[float, typer.Option(help="Of revenue rewards: the top of the metric's range.")] = 500.0,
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

    arm_means = _numbers(means)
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
    designs = [(name, exploration_decay) for name in names]
    if frontier or plot:
        designs += [(names[0], decay) for decay in FRONTIER_DECAYS]

    results: list[Study] = []
    terminal = Console(stderr=True)
    with Progress(console=terminal, transient=True, disable=not terminal.is_terminal) as bar:
        task = bar.add_task("Simulating", total=len(designs))
        for name, decay in designs:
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
                seed=seed,
                progress=lambda done: bar.update(task, completed=len(results) + done),
            )
            results.append(study)
    studies, sweep = results[: len(names)], results[len(names) :]

    if as_json:
        lists = {"studies": [s.figures() for s in studies], "frontier": [s.figures() for s in sweep]}
        print_json(studies[0].figures() | lists)
    else:
        _print_table(results if frontier else studies)
    if plot:
        from stream_app.simulation import plots

        plots.save(plots.draw(studies, sweep), plot)


def _numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise ArmstreamError(f"means is {text!r}; write numbers with commas, such as 0.03,0.04") from None


def _print_table(studies: Sequence["Study"]) -> None:
    from stream_app.views.terminal import table

    view = table(["policy"], ["decay", "regret", "error", "+/-", "missed", "winner at", "named", "wrong"])
    for study in studies:
        view.add_row(
            study.policy,
            f"{study.exploration_decay:g}",
            f"{study.regret:,.1f}",
            f"{study.max_pair_error:.3g}",
            f"{study.half_width:.3g}",
            f"{study.miscoverage:.1%}",
            f"{study.units_to_winner:,.0f}" if study.units_to_winner else "none",
            f"{study.winner_rate:.0%}",
            f"{study.wrong_winner_rate:.1%}",
        )
    first = studies[0]
    size = f"{first.runs:,} runs of {first.units:,} units"
    console().print(view, f"\n{size}. An even split's regret is {first.even_split_regret:,.1f}.")
