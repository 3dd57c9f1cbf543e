"""armstream sources: topics and requests in your own shape."""

import codecs
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stream_app.cli.experiment import execute, read_definitions
from stream_app.cli.options import AsJson, Target, with_option_groups
from stream_app.cli.output import print_json, print_rows
from stream_app.errors import ArmstreamError

if TYPE_CHECKING:
    from stream_app.runtime.deployment import Deployment

MAX_SAMPLE_BYTES = 64 * 1024 * 1024

app = typer.Typer(
    help="Try, list and remove sources. `experiment apply` adds them.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


@app.command("try")
def try_(
    file: Annotated[Path, typer.Argument(help="A TOML file with sources.")],
    sample: Annotated[
        typer.FileBinaryRead,
        typer.Argument(help="Records: JSON Lines, or a JSON array; - is standard input."),
    ],
    source: Annotated[
        str | None, typer.Option(help="Which one, if the file has several.", metavar="NAME")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show what each record of a sample would become. Exits 1 if any would be refused."""
    from stream_app.engine.route.preview import preview
    from stream_app.views.preview import preview_lines

    definitions = read_definitions(file)
    chosen = [each for each in definitions.sources if source in (None, each.name)]
    if len(chosen) != 1:
        names = ", ".join(each.name for each in definitions.sources)
        raise ArmstreamError(
            f"{file} has the sources {names}; name one with --source"
            if names
            else f"{file} has no [sources.NAME] table"
        )
    text = sample.read(MAX_SAMPLE_BYTES + 1).removeprefix(codecs.BOM_UTF8)
    if len(text) > MAX_SAMPLE_BYTES:
        raise ArmstreamError(
            f"{sample.name} is larger than the limit of {MAX_SAMPLE_BYTES:,} bytes; try its head"
        )
    shown = preview(chosen[0], definitions.experiments, text)
    if as_json:
        print_json(shown)
    else:
        sys.stdout.writelines(f"{line}\n" for line in preview_lines(shown))
    raise typer.Exit(any(record.fate == "refused" for record in shown.records))


@app.command("list")
@with_option_groups
def list_(target: Target, as_json: AsJson = False) -> None:
    """List the deployment's sources."""
    with target.open() as deployment:
        print_sources(deployment, as_json)


@app.command()
@with_option_groups
def remove(
    name: Annotated[str, typer.Argument(help="The source.")], target: Target, as_json: AsJson = False
) -> None:
    """Stop reading a source. What it gave still counts."""
    from stream_app.engine.log.records import RemoveSource
    from stream_app.runtime.clock import wall_ms

    with target.open() as deployment:
        execute(deployment, RemoveSource(wall_ms(), name))
        print_sources(deployment, as_json)


def print_sources(deployment: "Deployment", as_json: bool) -> None:
    rows = [
        {
            "source": name,
            "topic": each.topic or None,
            "exposures": len(each.exposures),
            "outcomes": len(each.outcomes),
        }
        for name, each in sorted(deployment.table().sources.sources.items())
    ]
    print_rows(rows, as_json, "There are no sources.")
