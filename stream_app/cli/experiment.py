"""armstream experiment: logged changes to experiments."""

import getpass
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stream_app.cli.options import AsJson, Creation, Target, with_option_groups
from stream_app.cli.output import print_json, print_rows
from stream_app.errors import ArmstreamError

if TYPE_CHECKING:
    from stream_app.engine.log.records import Apply, Change, Command, Restart, Switch
    from stream_app.engine.log.rows import ExperimentRow
    from stream_app.model.definitions import Definitions
    from stream_app.model.reasons import State
    from stream_app.runtime.deployment import Deployment

MAX_FILE_BYTES = 8 * 1024 * 1024

app = typer.Typer(help="Create, list and change experiments.", no_args_is_help=True, rich_markup_mode=None)
Name = Annotated[str, typer.Argument(help="The experiment.")]
Yes = Annotated[bool, typer.Option("--yes", help="Ask nothing. Only a terminal is ever asked.")]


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
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would change, and change nothing.")
    ] = False,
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
    if dry_run:
        _show_changes(Apply(wall_ms(), defined.experiments, defined.sources), target, as_json)
        return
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


def _show_changes(command: "Apply", target: Target, as_json: bool) -> None:
    from stream_app.engine.learn import commands
    from stream_app.engine.policy_table import PolicyTable

    table = PolicyTable()
    if not target.is_undecided:
        with target.open() as deployment:
            table = deployment.table()
    if refusal := commands.refusal(command, table):
        raise ArmstreamError(refusal)
    changes = {
        "experiments": commands.changes_of(command, table),
        "sources": commands.source_changes_of(command, table),
    }
    if as_json:
        print_json(changes)
        return
    for section, by_name in changes.items():
        for name, lines in by_name.items():
            typer.echo("\n  ".join([f"{section}.{name}", *(lines or ["no change"])]))


@app.command("list")
@with_option_groups
def list_(target: Target, as_json: AsJson = False) -> None:
    """List the experiments."""
    with target.open(uses_topics=False) as deployment:
        _print_list(deployment, None, as_json)


@app.command()
@with_option_groups
def history(
    target: Target,
    name: Annotated[str | None, typer.Argument(help="One experiment; all commands if left out.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the commands that were given: when, by whom, what they changed, and why any was refused."""
    from stream_app.model.wording import date_and_time

    with target.open(uses_topics=False) as deployment:
        rows = [
            {
                "position": each.position,
                "at": date_and_time(each.at_ms),
                "by": each.by,
                "who": each.who or None,
                "command": each.command,
                "changes": _joined(each.changes, name),
                "refusal": each.refusal,
            }
            for each in deployment.table().receipts()
            if name is None or name in each.experiments
        ]
    print_rows(rows, as_json, "There are no commands.")


def _joined(changes: dict[str, list[str]], only: str | None) -> str | None:
    lines = (
        changes.get(only, []) if only else [f"{name}: {line}" for name in changes for line in changes[name]]
    )
    return "\n".join(lines) or None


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
    """Give everyone the control. Open windows are dropped. It also takes back a ship."""
    _change(target, name, "stopped", None, as_json)


@app.command()
@with_option_groups
def ship(
    name: Name,
    arm: Annotated[str, typer.Argument(help="The arm to keep.")],
    target: Target,
    after_windows: Annotated[
        bool,
        typer.Option("--after-windows", help="Let units with open windows keep their arms, and count first."),
    ] = False,
    segment: Annotated[
        list[str] | None,
        typer.Option(
            help="Give these another arm, as in platform=ios:green. Repeatable.", metavar="LABEL:ARM"
        ),
    ] = None,
    by_segment: Annotated[
        bool,
        typer.Option(
            "--by-segment", help="Give each segment its best arm, and ARM to those with no results."
        ),
    ] = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Give everyone this arm, or each segment its own. Open windows are dropped."""
    from stream_app.engine.learn import commands
    from stream_app.engine.log.records import Change
    from stream_app.runtime.clock import wall_ms
    from stream_app.views import shipping

    with target.open(uses_topics=False) as deployment:
        table = deployment.table()
        change = Change(wall_ms(), name, "shipping" if after_windows else "shipped", arm)
        if row := table.experiments.get(name):
            change.segments = shipping.read_choices(row.config, segment or [])
            if by_segment:
                change.segments = shipping.with_best_arms(row, arm, change.segments)
        row = None if commands.refusal(change, table) else row
        if row:
            for line in shipping.who_gets_what(row.config, change) if segment or by_segment else ():
                typer.echo(line, err=True)
            _object(row, change, may_ask=not yes and sys.stdin.isatty())
            change.at_ms = wall_ms()
        execute(deployment, change)
        if row:
            _tell_of_open_windows(row, deployment.table().experiments.get(name, row), after_windows)
        _print_list(deployment, [name], as_json)


def _object(row: "ExperimentRow", ship: "Change", *, may_ask: bool) -> None:
    from stream_app.views.shipping import objections

    if not (may_ask or row.config.segments):
        return
    of_segments, verdict = objections(row, ship)
    for objection in of_segments:
        typer.echo(f"Warning: {objection}", err=True)
    if may_ask and (of_segments or verdict):
        question = f"Ship {'these' if ship.segments else ship.arm} all the same?"
        _confirm(f"{verdict} {question}" if verdict else question)


def _tell_of_open_windows(before: "ExperimentRow", row: "ExperimentRow", are_kept: bool) -> None:
    from stream_app.engine.learn.figures import figures_of
    from stream_app.model import wording
    from stream_app.views.commands import open_at_command

    if opened := open_at_command(before, row):
        some = f"{opened:,} of {wording.count(sum(figures_of(row).units), 'unit')}"
        told = (
            f"{some} keep their arms until their windows close."
            if are_kept
            else (f"Dropped the open windows of {some}; --after-windows would have counted them first.")
        )
        typer.echo(told, err=True)


@app.command()
@with_option_groups
def restart(name: Name, target: Target, yes: Yes = False, as_json: AsJson = False) -> None:
    """Set the results so far aside, and draw and count afresh under the same name."""
    from stream_app.engine.log.records import Restart
    from stream_app.runtime.clock import wall_ms

    if not yes and sys.stdin.isatty():
        _confirm(f"Every unit of {name} will be drawn again, and may get another arm. Restart it?")
    _command(target, Restart(wall_ms(), name), as_json)


@app.command()
@with_option_groups
def delete(name: Name, target: Target, yes: Yes = False, as_json: AsJson = False) -> None:
    """Remove an experiment that has ended, with its results. Its exposures are refused from then on."""
    from stream_app.engine.log.records import Delete
    from stream_app.runtime.clock import wall_ms

    if not yes and sys.stdin.isatty():
        _confirm(f"The results of {name} will go, and so will any arm that it ships. Delete it?")
    with target.open(uses_topics=False) as deployment:
        execute(deployment, Delete(wall_ms(), name))
    if as_json:
        print_json({"deleted": name})
    else:
        typer.echo(f"Deleted {name}.")


def _confirm(question: str) -> None:
    if not typer.confirm(question, err=True):
        raise ArmstreamError("nothing was changed")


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


def _command(target: Target, command: "Change | Switch | Restart", as_json: bool) -> None:
    with target.open(uses_topics=False) as deployment:
        execute(deployment, command)
        _print_list(deployment, [command.experiment], as_json)


def execute(deployment: "Deployment", command: "Command") -> None:
    command.by = "command line"
    with suppress(KeyError, OSError):  # a container's user may have no name
        command.who = getpass.getuser()
    if not deployment.execute(command):
        typer.echo(
            "The command is logged. No worker has taken it up yet; it applies when one does.", err=True
        )


def _print_list(deployment: "Deployment", names: list[str] | None, as_json: bool) -> None:
    from stream_app.engine.learn.status import status_of

    experiments = sorted(deployment.table().experiments.items())
    chosen = [row for name, row in experiments if names is None or name in names]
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
        for status in (status_of(row, all_pairs=False) for row in chosen)
    ]
    print_rows(rows, as_json, "There are no experiments." if names is None else "")
