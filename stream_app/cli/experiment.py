"""armstream experiment: logged changes to experiments."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stream_app.cli.options import AsJson, Creation, Target, with_option_groups
from stream_app.cli.output import console, print_json
from stream_app.errors import ArmstreamError

if TYPE_CHECKING:
    from stream_app.engine.log.records import Command
    from stream_app.model.config import ExperimentConfig
    from stream_app.model.reasons import State
    from stream_app.runtime.deployment import Deployment

MAX_FILE_BYTES = 8 * 1024 * 1024

app = typer.Typer(help="Create, list and change experiments.", no_args_is_help=True, rich_markup_mode=None)
Name = Annotated[str, typer.Argument(help="The experiment.")]


def read_experiments(path: Path) -> "list[ExperimentConfig]":
    from stream_app.model.config import parse_experiments

    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ArmstreamError(f"the file is larger than the limit of {MAX_FILE_BYTES:,} bytes")
        return parse_experiments(path.read_text("utf-8-sig"))
    except OSError as error:
        raise ArmstreamError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ArmstreamError(f"{path}: TOML is UTF-8, and this file is not; save it as UTF-8") from None
    except ArmstreamError as error:
        raise ArmstreamError(f"{path}: {error}") from None


@app.command()
@with_option_groups
def apply(
    file: Annotated[Path, typer.Argument(help="A TOML file of experiments.")],
    target: Target,
    creation: Creation,
    as_json: AsJson = False,
) -> None:
    """Create the file's experiments, or change their policy, exploration or grace."""
    from stream_app.engine.log.records import Apply
    from stream_app.runtime.clock import wall_ms

    experiments = read_experiments(file)
    if target.is_undecided:
        typer.echo(
            f"Creating a new deployment in {target.folder}; to reach another, give --data-dir or --broker.",
            err=True,
        )
    with target.open(create=True, shards=creation.shards, replicas=creation.replication_factor) as deployment:
        _execute(deployment, Apply(wall_ms(), experiments), [config.name for config in experiments], as_json)


@app.command("list")
@with_option_groups
def list_(target: Target, as_json: AsJson = False) -> None:
    """List the experiments."""
    with target.open() as deployment:
        _print_list(deployment, None, as_json)


@app.command()
@with_option_groups
def pause(name: Name, target: Target, as_json: AsJson = False) -> None:
    """Give new units the control, uncounted. Units already in keep their arms."""
    _change(target, name, "paused", None, as_json)


@app.command()
@with_option_groups
def resume(name: Name, target: Target, as_json: AsJson = False) -> None:
    """Draw new units again."""
    _change(target, name, "running", None, as_json)


@app.command()
@with_option_groups
def stop(name: Name, target: Target, as_json: AsJson = False) -> None:
    """Give everyone the control, for good. Open windows are dropped."""
    _change(target, name, "stopped", None, as_json)


@app.command()
@with_option_groups
def ship(
    name: Name,
    arm: Annotated[str, typer.Argument(help="The arm to keep.")],
    target: Target,
    as_json: AsJson = False,
) -> None:
    """Give everyone this arm, for good. Open windows are dropped."""
    _change(target, name, "shipped", arm, as_json)


def _change(target: Target, name: str, state: "State", arm: str | None, as_json: bool) -> None:
    from stream_app.engine.log.records import Change
    from stream_app.runtime.clock import wall_ms

    with target.open() as deployment:
        _execute(deployment, Change(wall_ms(), name, state, arm), [name], as_json)


def _execute(deployment: "Deployment", command: "Command", names: list[str], as_json: bool) -> None:
    if not deployment.execute(command):
        typer.echo(
            "The command is logged. No worker has taken it up yet; it applies when one does.", err=True
        )
    _print_list(deployment, names, as_json)


def _print_list(deployment: "Deployment", names: list[str] | None, as_json: bool) -> None:
    from rich.table import Table

    rows = [
        {
            "experiment": name,
            "state": row.state,
            "policy": row.config.policy,
            "units": sum(row.units),
            "closed": sum(row.closed),
            "winner": row.config.arms[row.winner] if row.winner >= 0 else None,
        }
        for name, row in sorted(deployment.table().experiments.items())
        if names is None or name in names
    ]
    if as_json:
        print_json(rows)
    elif rows:
        table = Table(*rows[0], box=None)
        for row in rows:
            table.add_row(*("-" if value is None else str(value) for value in row.values()))
        console().print(table)
    elif names is None:
        typer.echo("There are no experiments.")
