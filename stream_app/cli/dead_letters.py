"""armstream dead-letters"""

import sys
from typing import TYPE_CHECKING, Annotated, BinaryIO

import typer

from stream_app.cli.options import AsJson, Target, with_option_groups
from stream_app.cli.output import print_json
from stream_app.errors import ArmstreamError

if TYPE_CHECKING:
    from stream_app.runtime.kafka.deployment import KafkaDeployment


@with_option_groups
def dead_letters(
    target: Target,
    resend: Annotated[
        typer.FileBinaryRead | None,
        typer.Option(metavar="FILE", help="Send these corrected lines again; - is standard input."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="With --resend, only check the lines.")] = False,
    from_offset: Annotated[int, typer.Option(min=0, help="List from this offset on.")] = 0,
    as_json: AsJson = False,
) -> None:
    """List refused events as JSON Lines, or send corrected ones again."""
    if not target.broker:
        raise ArmstreamError("only Kafka has dead letters, since HTTP refuses a bad event; give --broker")
    if dry_run and resend is None:
        raise ArmstreamError("--dry-run needs --resend FILE")
    if from_offset and resend is not None:
        raise ArmstreamError("--from-offset is for listing; --resend sends every line of its file")
    from stream_app.runtime.kafka.deployment import KafkaDeployment

    with KafkaDeployment(target.kafka()) as deployment:
        if resend is None:
            _list(deployment, from_offset, as_json)
        else:
            _resend(deployment, resend, dry_run, as_json)


def _list(deployment: "KafkaDeployment", start: int, as_json: bool) -> None:
    import msgspec

    from stream_app.audit.letters import ForgottenLetters
    from stream_app.runtime.kafka.resending import read_letters

    forgotten, left_out, shown = ForgottenLetters(deployment), 0, []
    for letter in read_letters(deployment, start):
        if letter in forgotten:
            left_out += 1
        elif as_json:
            shown.append(letter)
        else:
            sys.stdout.buffer.write(msgspec.json.encode(letter) + b"\n")
    if as_json:
        print_json(shown)
    if left_out:
        typer.echo(f"Left out {left_out:,} of forgotten units.", err=True)


def _resend(deployment: "KafkaDeployment", lines: BinaryIO, dry_run: bool, as_json: bool) -> None:
    import codecs

    from stream_app.client.kafka import EventProducer
    from stream_app.runtime.clock import wall_ms
    from stream_app.runtime.kafka.resending import corrected_events

    settings = deployment.settings
    unmarked = (line.removeprefix(codecs.BOM_UTF8) for line in lines)
    events = corrected_events(unmarked, settings.topics, deployment.table(), wall_ms())
    if not dry_run:
        with EventProducer(**settings.connection()) as producer:
            for topic, event in events:
                producer.send(topic, event)
    sent = 0 if dry_run else len(events)
    if as_json:
        print_json({"checked": len(events), "sent": sent})
    else:
        typer.echo(f"Checked {len(events):,} and sent {sent:,}.")
