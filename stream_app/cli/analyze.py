"""armstream analyze"""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from stream_app.cli.options import AsJson
from stream_app.cli.output import console, print_json
from stream_app.errors import ArmstreamError


def _column(holds: str) -> Any:
    return typer.Option(metavar="COL", help=f"The column with {holds}.")


def analyze(
    file: Annotated[Path, typer.Argument(help="CSV, JSON Lines or Parquet.")],
    arm: Annotated[str, _column("the arm that was shown")],
    reward: Annotated[str, _column("the reward")],
    propensity: Annotated[str | None, _column("the chance that the shown arm had")] = None,
    unit: Annotated[str | None, _column("the id of the unit, whose rows are then one observation")] = None,
    independent_rows: Annotated[
        bool, typer.Option("--independent-rows", help="Each row had a draw of its own, though ids repeat.")
    ] = False,
    control: Annotated[str | None, typer.Option(metavar="ARM", help="The arm to compare against.")] = None,
    split: Annotated[
        str | None,
        typer.Option(metavar="even|A=90,B=10", help="The planned split. A sample-ratio mismatch exits 1."),
    ] = None,
    reward_range: Annotated[
        str | None,
        typer.Option("--range", metavar="LOW,HIGH", help="One unit's reward is capped to this."),
    ] = None,
    confidence: Annotated[float, typer.Option(help="The chance that all intervals hold.")] = 0.95,
    count: Annotated[str | None, _column("the number of units in a row, whose reward is their mean")] = None,
    totals: Annotated[bool, typer.Option("--totals", help="With --count: the reward is their sum.")] = False,
    order: Annotated[str | None, _column("times or sequence numbers, for use with --split or --unit")] = None,
    min_propensity: Annotated[
        float | None, typer.Option(help="The least chance that any arm ever had, shown or not.")
    ] = None,
    missing_reward: Annotated[float | None, typer.Option(help="What an empty reward is worth.")] = None,
    decimal: Annotated[
        Literal["point", "comma"] | None, typer.Option(help="point reads 1,234.5 and comma reads 1.234,5.")
    ] = None,
    encoding: Annotated[str, typer.Option(help="A text file's encoding.")] = "utf-8",
    as_json: AsJson = False,
) -> None:
    """Estimate effects, with valid intervals, from another system's log."""
    from stream_app import analysis

    result = analysis.analyze(
        file,
        arm=arm,
        reward=reward,
        propensity=propensity,
        unit=unit,
        independent_rows=independent_rows,
        control=control,
        split=None if split is None else _parse_split(split),
        reward_range=None if reward_range is None else _parse_range(reward_range),
        confidence=confidence,
        count=count,
        totals=totals,
        order=order,
        min_propensity=min_propensity,
        missing_reward=missing_reward,
        decimal=decimal,
        encoding=encoding,
    )
    if as_json:
        print_json(result)
    else:
        from stream_app.cli.analyze_view import analysis_view

        console().print(analysis_view(result))
    if result.sample_ratio is not None and result.sample_ratio.mismatch:
        raise typer.Exit(1)


def _parse_split(text: str) -> dict[str, float] | Literal["even"]:
    import csv

    if text == "even":
        return "even"
    try:
        parts = [part.rsplit("=", 1) for part in next(csv.reader([text], skipinitialspace=True))]
        shares = {arm: float(share.strip().removesuffix("%")) for arm, share in parts}
    except (ValueError, csv.Error):
        raise ArmstreamError(f"--split is {text!r}; write even, or shares like control=90,new=10") from None
    if len(shares) < len(parts):
        raise ArmstreamError(f"--split is {text!r}; name each arm once")
    return shares


def _parse_range(text: str) -> tuple[float, float]:
    try:
        low, high = map(float, text.strip("[]").split(","))
    except ValueError:
        raise ArmstreamError(f"--range is {text!r}; write the least and most reward, like 0,500") from None
    return low, high
