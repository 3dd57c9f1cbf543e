"""`armstream plan`."""

from typing import TYPE_CHECKING, Annotated

import typer

from stream_app.cli.options import AsJson
from stream_app.cli.output import print_json
from stream_app.model.config import DEFAULT_TOLERANCE

if TYPE_CHECKING:
    from stream_app.simulation import Plan, Power


def plan(
    units_per_day: Annotated[float, typer.Option("--units-per-day", "--traffic", help="New units a day.")],
    base_rate: Annotated[float, typer.Option(help="The control's conversion rate, such as 0.03.")],
    precision: Annotated[
        float | None,
        typer.Option(
            help="Choose exploration_decay for this half-width of every interval: 0.005 is half a point."
        ),
    ] = None,
    power: Annotated[
        float | None,
        typer.Option(help="Find when this share of runs has named the winner: 0.8 without --precision."),
    ] = None,
    arms: Annotated[int, typer.Option(help="Arms, the control included.")] = 2,
    window: Annotated[str, typer.Option(help="The attribution window, such as 1h or 7d.")] = "1h",
    cycle: Annotated[
        str | None,
        typer.Option(help="As in an experiment: 7d, or none for a window under 10m, unless given."),
    ] = None,
    days: Annotated[float | None, typer.Option(help="When the answer is due: 28 with --precision.")] = None,
    lift: Annotated[
        float, typer.Option(help="How much better one arm is, or the least worth finding: 0.1 is 10%.")
    ] = 0.1,
    tolerance: Annotated[
        float, typer.Option(help="An arm is good enough within this share of the control's mean.")
    ] = DEFAULT_TOLERANCE,
    confidence: Annotated[float, typer.Option(help="For all pairs at all times.")] = 0.95,
    seed: Annotated[int, typer.Option(help="The same seed gives the same plan.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Say how long a winner takes, or choose exploration_decay for a wanted precision."""
    from stream_app import simulation

    result = simulation.plan(
        units_per_day=units_per_day,
        base_rate=base_rate,
        precision=precision,
        power=power,
        arms=arms,
        cycle=cycle,
        tolerance=tolerance,
        window=window,
        days=days,
        lift=lift,
        confidence=confidence,
        seed=seed,
    )
    if as_json:
        print_json(result)
        return
    parts = [_power(result.power, lift)] if result.power else []
    if precision is not None and not result.feasible:
        parts.insert(0, _refusal(result, precision))
    elif precision is not None or days is not None:
        parts.append(_advice(result, lift, with_winner=True))
    elif result.feasible:
        parts.append(_advice(result, lift, with_winner=False))
    else:
        parts += [_good_enough(result)] if result.good_enough_rate else []
    print("\n\n".join(parts))


def _power(power: "Power", lift: float) -> str:
    found = f"after {_days(power.days)} ({power.units:,} units)" if power.days else "not within ten years"
    half = f"; half of runs after {_days(power.median_days)}" if power.median_days else ""
    return (
        f"To find a lift of {lift * 100:g}% in {power.share * 100:g}% of runs:\n"
        f"  armstream          {found}{half}\n"
        f"  fixed-sample A/B   after {_days(power.fixed_sample_days)} ({power.fixed_sample_units:,} units), "
        "if read only once"
    )


def _advice(result: "Plan", lift: float, *, with_winner: bool) -> str:
    winner = (
        f"after about {_days(result.days_to_winner)}" if result.days_to_winner else "not expected in time"
    )
    lines = {
        "widest interval": f"+/- {result.half_width:.3g}",
        "winner": with_winner and f"{winner}; named in {result.winner_rate:.0%} of runs",
        "good enough": result.good_enough_rate >= 0.01 and _good_enough_share(result),
        "conversions saved": f"{round(result.conversions_saved):,} over an even split",
        "least traffic": f"{result.least_share:.1%} for a beaten arm",
    }
    return (
        f"exploration_decay = {result.exploration_decay:g}\n\n"
        f"Over {_days(result.days)} ({result.units:,} units), "
        f"if one arm is {lift * 100:g}% better than the rest:\n"
    ) + "\n".join(f"  {name:19}{text}" for name, text in lines.items() if text)


def _good_enough(result: "Plan") -> str:
    return f"An arm is good enough {_good_enough_share(result)}."


def _good_enough_share(result: "Plan") -> str:
    when = f"; half of runs after {_days(result.days_to_good_enough)}" if result.days_to_good_enough else ""
    return f"before any winner in {result.good_enough_rate:.0%} of runs{when}"


def _refusal(result: "Plan", precision: float) -> str:
    remedy = (
        f"It would take about {_days(result.days_needed)}, or {result.units_per_day_needed:,} units a day."
        if result.days_needed
        else "Not even a trillion units would be enough."
    )
    return (
        f"The traffic is too small for +/- {precision:g} in {_days(result.days)}.\n"
        f"With {result.closed_units:,} closed units, even an even split reaches only "
        f"+/- {result.half_width:.3g}.\n{remedy}"
    )


def _days(days: float) -> str:
    number = f"{days:,.0f}" if days >= 100 else f"{days:.3g}"
    return "1 day" if number == "1" else f"{number} days"
