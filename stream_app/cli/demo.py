"""armstream demo"""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Annotated

import typer

from stream_app.cli.options import AsJson, Target, with_option_groups
from stream_app.cli.output import print_json
from stream_app.cli.worker import Access
from stream_app.errors import ArmstreamError

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@with_option_groups
def demo(
    target: Target,
    access: Access,
    url: Annotated[
        str | None,
        # No variable sets it, so that made-up shoppers never reach a real deployment by accident.
        typer.Option(help="Only send gentle traffic, to workers that run examples/experiments.toml."),
    ] = None,
    seconds: Annotated[
        float | None, typer.Option(min=0, help="Of traffic; 0 is for ever [default: 15, or 30 with --url].")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Seeds what shoppers buy.")] = None,
    as_json: AsJson = False,
) -> None:
    """Watch a worker learn from simulated shoppers.

    It starts a worker of its own, and removes its data or topics afterwards.
    --data-dir keeps the data, in a new folder, for trying the other commands.
    """
    if url is not None:
        _send_traffic(url, access.read(), target, seconds, seed, as_json)
    elif seconds == 0:
        raise ArmstreamError("--seconds 0, for ever, needs --url")
    else:
        _show(target, seconds, seed, as_json)


def _show(target: Target, seconds: float | None, seed: int | None, as_json: bool) -> None:
    from stream_app.cli.demo_worker import OwnWorker

    with _cleaning_up() as cleanup:
        worker = OwnWorker(target, cleanup)
        where = f"on Kafka, with topics {worker.target.topic_prefix}.*" if target.broker else "with no broker"
        typer.echo(f"Starting a worker {where}. A first start takes longer.", err=True)
        # These take a while, so they load as the worker starts.
        from stream_app.cli import demo_view
        from stream_app.cli.demo_showcase import watch
        from stream_app.demo.shop import Shop

        worker.wait_until_ready()
        typer.echo(f"Shoppers buy at rates that it is not told: {demo_view.RATES}.\n", err=True)
        shop, display = Shop(seed), demo_view.Display(cleanup, live=not as_json)
        for status, stage in watch(worker, shop, seconds, cleanup):
            display.show(status, stage)
        display.end()
        if as_json:
            print_json(demo_view.ending(status, shop))
        else:
            demo_view.print_ending(status, shop)


def _send_traffic(
    url: str, token: str | None, target: Target, seconds: float | None, seed: int | None, as_json: bool
) -> None:
    from stream_app.demo import trickle
    from stream_app.demo.shop import Shop

    shop, kafka = Shop(seed), target.kafka() if target.broker else None
    # An interruption is the usual end of traffic that runs for ever.
    with suppress(KeyboardInterrupt), _cleaning_up() as cleanup:
        trickle.run(url, token, kafka, shop, trickle.DEFAULT_SECONDS if seconds is None else seconds, cleanup)
    if as_json:
        print_json(shop.books())
    else:
        typer.echo("Sent {units:,} shoppers, who made {purchases:,} purchases.".format(**shop.books()))


@contextmanager
def _cleaning_up() -> Iterator[ExitStack]:
    """Any request to end interrupts the block, but none interrupts the clean-up."""

    def ignore_signals() -> None:
        for number in ENDING_SIGNALS:
            signal.signal(number, signal.SIG_IGN)

    def interrupt(*_: object) -> None:
        ignore_signals()
        raise KeyboardInterrupt

    with ExitStack() as cleanup:
        for number in ENDING_SIGNALS:
            cleanup.callback(signal.signal, number, signal.signal(number, interrupt))
        try:
            yield cleanup
        finally:
            ignore_signals()
