"""armstream experiment: logged changes to experiments."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stream_app.cli.options import AsJson, Creation, Target, with_option_groups
from stream_app.cli.output import print_rows
from stream_app.errors import ArmstreamError

if TYPE_CHECKING:
    from stream_app.engine.log.records import Change, Command, Switch
    from stream_app.model.definitions import Definitions
    from stream_app.model.reasons import State
    from stream_app.runtime.deployment import Deployment

MAX_FILE_BYTES = 8 * 1024 * 1024

app = typer.Typer(help="Create, list and change experiments.", no_args_is_help=True, rich_markup_mode=None)
Name = Annotated[str, typer.Argument(help="The experiment.")]


def read_definitions(path: Path) -> "Definitions":
    from stream_app.model.definitions import parse_definitions

    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ArmstreamError(f"the file is larger than the limit of {MAX_FILE_BYTES:,} bytes")
        return parse_definitions(path.read_text("utf-8-sig"))
    except OSError as error:
        raise ArmstreamError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ArmstreamError(f"{path}: TOML is UTF-8, and this file is not; save it as UTF-8") from None
    except ArmstreamError as error:
        raise ArmstreamError(f"{path}: {error}") from None


@app.command()
@with_option_groups
def apply(
    file: Annotated[Path, typer.Argument(help="A TOML file of experiments and sources.")],
    target: Target,
    creation: Creation,
    as_json: AsJson = False,
) -> None:
    """Create the file's experiments and sources, or change the settings that may change."""
    from stream_app.engine.log.records import Apply
    from stream_app.runtime.clock import wall_ms

    defined = read_definitions(file)
    cautions = list(defined.cautions())
    if target.broker:
        from stream_app.runtime.kafka.registry import catalog

        cautions += catalog.cautions(defined.sources, target.kafka().registry)
    for caution in cautions:
        typer.echo(f"Warning: {caution}", err=True)
    if target.is_undecided:
        typer.echo(
            f"Creating a new deployment in {target.folder}; to reach another, give --data-dir or --broker.",
            err=True,
        )
    with target.open(create=True, shards=creation.shards, replicas=creation.replication_factor) as deployment:
        execute(deployment, Apply(wall_ms(), defined.experiments, defined.sources))
        _print_list(deployment, [config.name for config in defined.experiments], as_json)
    if defined.sources:
        typer.echo(f"Sources: {', '.join(source.name for source in defined.sources)}", err=as_json)


@app.command("list")
@with_option_groups
def list_(target: Target, as_json: AsJson = False) -> None:
    """List the experiments."""
    with target.open(uses_topics=False) as deployment:
        _print_list(deployment, None, as_json)


@app.command()
@with_option_groups
def history(target: Target, as_json: AsJson = False) -> None:
    """List the commands that were given, and why any was refused."""
    from stream_app.model.wording import date_and_time

    with target.open(uses_topics=False) as deployment:
        rows = [
            {
                "position": each.position,
                "at": date_and_time(each.at_ms),
                "by": each.by,
                "command": each.command,
                "refusal": each.refusal,
            }
            for each in deployment.table().receipts()
        ]
    print_rows(rows, as_json, "There are no commands.")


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


@app.command()
@with_option_groups
def disable(
    name: Name,
    arm: Annotated[str, typer.Argument(help="The arm to take out.")],
    target: Target,
    why: Annotated[str, typer.Option(help="The reason, for the status and the history.")] = "",
    as_json: AsJson = False,
) -> None:
    """Take an arm from everyone at once. Its units get the control."""
    from stream_app.engine.log.records import Switch
    from stream_app.runtime.clock import wall_ms

    _command(target, Switch(wall_ms(), name, arm, disabled=True, why=why), as_json)


@app.command()
@with_option_groups
def enable(
    name: Name,
    arm: Annotated[str, typer.Argument(help="The arm to bring back.")],
    target: Target,
    as_json: AsJson = False,
) -> None:
    """Give a disabled arm back to its units, and to new ones."""
    from stream_app.engine.log.records import Switch
    from stream_app.runtime.clock import wall_ms

    _command(target, Switch(wall_ms(), name, arm, disabled=False), as_json)


def _change(target: Target, name: str, state: "State", arm: str | None, as_json: bool) -> None:
    from stream_app.engine.log.records import Change
    from stream_app.runtime.clock import wall_ms

    _command(target, Change(wall_ms(), name, state, arm), as_json)


def _command(target: Target, command: "Change | Switch", as_json: bool) -> None:
    with target.open(uses_topics=False) as deployment:
        execute(deployment, command)
        _print_list(deployment, [command.experiment], as_json)


def execute(deployment: "Deployment", command: "Command") -> None:
    command.by = "command line"
    if not deployment.execute(command):
        typer.echo(
            "The command is logged. No worker has taken it up yet; it applies when one does.", err=True
        )


def _print_list(deployment: "Deployment", names: list[str] | None, as_json: bool) -> None:
    from stream_app.engine.learn.status import status_of

    experiments = sorted(deployment.table().experiments.items())
    rows = [
        {
            "experiment": status.experiment,
            "state": status.state,
            "policy": status.policy,
            "units": status.units,
            "closed": status.closed,
            "winner": status.winner,
            "verdict": status.verdict.kind,
        }
        for status in (status_of(row) for name, row in experiments if names is None or name in names)
    ]
    print_rows(rows, as_json, "There are no experiments." if names is None else "")
