"""What the demo shows: a live view on a terminal, and otherwise a line now and then."""

import sys
import time
from contextlib import ExitStack
from typing import Any

import msgspec
from rich.console import Group
from rich.live import Live
from rich.text import Text

from stream_app.cli.output import console
from stream_app.demo.shop import CONFIG, MEANS, PURCHASE_RATES, TRUE_EFFECTS, Shop
from stream_app.model.definitions import parse_definitions
from stream_app.model.status import Effect, Status
from stream_app.views.terminal import brief_view, status_view

LINE_INTERVAL_S = 3
(SHOP_CONFIG,) = parse_definitions(CONFIG).experiments
RATES = ", ".join(f"{arm} {rate:.0%}" for arm, rate in PURCHASE_RATES.items())


class Display:
    def __init__(self, cleanup: ExitStack, *, live: bool) -> None:
        self._console = console()
        self._next_line_s = 0.0
        self._live = None
        if live and sys.stdout.isatty() and not self._console.is_dumb_terminal:
            view = Live(console=self._console, auto_refresh=False, transient=True, vertical_overflow="crop")
            self._live = cleanup.enter_context(view)

    def show(self, status: Status, stage: str) -> None:
        if self._live:
            view = brief_view(SHOP_CONFIG, status, TRUE_EFFECTS)
            self._live.update(Group(Text(stage, "dim"), view), refresh=True)
        elif status.units and time.monotonic() >= self._next_line_s:
            self._next_line_s = time.monotonic() + LINE_INTERVAL_S
            print(progress_line(status), file=sys.stderr, flush=True)

    def end(self) -> None:
        if self._live:
            self._live.stop()


def progress_line(status: Status) -> str:
    shares = ", ".join(f"{arm.arm} {arm.propensity:.0%}" for arm in status.arms)
    regret = f"; regret {status.regret.estimate:,.0f}" if status.regret.estimate else ""
    counts = f"{status.units:,} units, {status.closed:,} closed"
    return f"{counts}; new ones go {shares}{regret}. {status.verdict.headline}."


def print_ending(status: Status, shop: Shop) -> None:
    held = sum(map(_holds_truth, status.effects))
    lines = [
        f"{held} of {len(status.effects)} intervals hold the truth.",
        f"The true regret is {shop.regret:,.0f} purchases.",
    ]
    if status.late_outcomes:
        lines.append(
            f"The machine was so busy that {status.late_outcomes:,} outcomes came too late to count."
        )
    console().print(status_view(SHOP_CONFIG, status, TRUE_EFFECTS), "\n".join(lines))


def ending(status: Status, shop: Shop) -> dict[str, Any]:
    """The status, with the truth beside each effect and the regret."""
    result: dict[str, Any] = msgspec.to_builtins(status)
    for entry, effect in zip(result["effects"], status.effects, strict=True):
        entry |= {"truth": _truth(effect), "holds_truth": _holds_truth(effect)}
    result["regret"]["truth"] = shop.regret
    return result | {"true_means": MEANS, "sent": shop.books()}


def _truth(effect: Effect) -> float:
    return TRUE_EFFECTS[effect.metric, effect.arm, effect.versus]


def _holds_truth(effect: Effect) -> bool:
    truth = _truth(effect)
    return (effect.lower is None or effect.lower <= truth) and (effect.upper is None or truth <= effect.upper)
