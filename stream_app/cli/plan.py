"""`armstream plan`."""

from typing import TYPE_CHECKING, Annotated

import typer

from stream_app.cli.options import AsJson
from stream_app.cli.output import print_json

if TYPE_CHECKING:
    from stream_app.simulation import Plan


def plan(
    units_per_day: Annotated[float, typer.Option("--units-per-day", "--traffic", help="New units a day.")],
    base_rate: Annotated[float, typer.Option(help="The control's conversion rate, such as 0.03.")],
    precision: Annotated[
        float, typer.Option(help="The wanted half-width of every interval: 0.005 is half a point.")
    ],
    arms: Annotated[int, typer.Option(help="Arms, the control included.")] = 2,
    window: Annotated[str, typer.Option(help="The attribution window, such as 1h or 7d.")] = "1h",
    days: Annotated[float, typer.Option(help="When the precision is due.")] = 28,
    lift: Annotated[float, typer.Option(help="How much better you expect one arm to be: 0.1 is 10%.")] = 0.1,
    confidence: Annotated[float, typer.Option(help="For all pairs at all times.")] = 0.95,
    seed: Annotated[int, typer.Option(help="The same seed gives the same plan.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Choose exploration_decay: the least regret that reaches a wanted precision in time."""
    from stream_app import simulation

    result = simulation.plan(
        units_per_day=units_per_day,
        base_rate=base_rate,
        precision=precision,
        arms=arms,
        window=window,
        days=days,
        lift=lift,
        confidence=confidence,
        seed=seed,
    )
    if as_json:
        print_json(result)
    elif result.feasible:
        print(_advice(result, days, lift))
    else:
        print(_refusal(result, days, precision))


def _advice(result: "Plan", days: float, lift: float) -> str:
    winner = (
        f"after about {result.days_to_winner:.3g} days" if result.days_to_winner else "not expected in time"
    )
    return (
        f"exploration_decay = {result.exploration_decay:g}\n\n"
        f"Over {days:g} days ({result.units:,} units), if one arm is {lift * 100:g}% better than the rest:\n"
        f"  widest interval    +/- {result.half_width:.3g}\n"
        f"  winner             {winner}; named in {result.winner_rate:.0%} of runs\n"
        f"  conversions saved  {round(result.conversions_saved):,} over an even split"
    )


def _refusal(result: "Plan", days: float, precision: float) -> str:
    remedy = (
        f"It would take about {result.days_needed:,.1f} days, or {result.units_per_day_needed:,} units a day."
        if result.days_needed
        else "Not even a trillion units would be enough."
    )
    return (
        f"The traffic is too small for +/- {precision:g} in {days:g} days.\n"
        f"With {result.units:,} units, even an even split reaches only +/- {result.half_width:.3g}.\n{remedy}"
    )
