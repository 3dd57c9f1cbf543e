"""An operator who changes one experiment all through a chaos run, whatever is down at the time."""

import threading
import time
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from stream_app.engine.log.records import Apply, Change, Delete, Restart, Switch
from stream_app.errors import ArmstreamError
from stream_app.model.config import build_experiment

NAME, LAYER = "operated", "page"
OVERRIDDEN = "regular-0"
SHORTEST_WINDOW_MS, GRACE_MS = 4_000, 2_000
PAUSE_S, POLL_S, PATIENCE_S = 2, 0.5, 300
# The workers' file. Each one that starts applies it again, which must undo nothing.
FIRST_DEFINITION = f"""
[experiments.{NAME}]
arms = ["a", "b"]
metrics = [{{ name = "signup" }}]
window = "4s"
grace = "2s"
policy = "uniform"
traffic = 0.5
layer = {{ name = "{LAYER}", range = [0.1, 0.8] }}
exclude = {{ bot = true }}
overrides = {{ {OVERRIDDEN} = "b" }}
payloads = {{ b = "b" }}
"""


@dataclass(frozen=True)
class Setting:
    """What the commands so far have made of the experiment."""

    run: int = 0
    state: str = "running"  # or "deleted"
    shipped: str | None = None
    arms: tuple = ("a", "b")
    disabled: tuple = ()
    metrics: tuple = ("signup",)
    traffic: float = 0.5
    layer: tuple = (0.1, 0.8)
    ends_ms: int = 0

    def definition(self):
        metrics = [{"name": "signup"}, {"name": "upgrade", "window": "6s"}][: len(self.metrics)]
        table = {"arms": self.arms, "metrics": metrics, "window": "4s", "grace": "2s", "policy": "uniform"}
        table |= {"traffic": self.traffic, "layer": {"name": LAYER, "range": self.layer}}
        table |= {"exclude": {"bot": True}, "overrides": {OVERRIDDEN: "b"}}
        table["payloads"] = {arm: arm for arm in self.arms[1:]}
        ends = {"ends": datetime.fromtimestamp(self.ends_ms / 1000, UTC)} if self.ends_ms else {}
        return build_experiment(NAME, table | ends)

    def is_shown_by(self, row):
        if row.is_deleted or self.state == "deleted":
            return row.is_deleted and self.state == "deleted"
        # learn may already have given the command that follows by itself.
        following = {"shipping": "shipped", "running": "paused" if self.ends_ms else None}.get(self.state)
        arms = row.config.arms
        return (
            row.state in (self.state, following)
            and (row.config.run, row.config.as_written()) == (self.run, self.definition())
            and (arms[row.shipped_arm], *(arms[arm] for arm in row.disabled))
            == (self.shipped or "a", *self.disabled)
        )


@dataclass
class Period:
    """The epochs that can be of a setting. It overlaps the next only if learn made others meanwhile."""

    setting: Setting
    first_epoch: int
    seen_ms: int = 0  # by when it had begun
    last_epoch: float = float("inf")


class Operator(threading.Thread):
    """Goes round its commands from entry as a context manager, and to the end of a round at `finish`."""

    def __init__(self, target):
        super().__init__(daemon=True)
        self.periods, self.error, self.retries = [Period(Setting(), 0)], None, 0
        self._target, self._finishing, self._abandoned = target, threading.Event(), threading.Event()
        self._epoch = 0

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._abandoned.set()

    def finish(self):
        self._finishing.set()
        self.join()
        if self.error:
            raise self.error

    def run(self):
        try:
            while not self._finishing.is_set():
                self._go_round()
        except Exception as error:
            self.error = error

    def _go_round(self):
        self._apply(ends_ms=(int(time.time()) + PAUSE_S + 2) * 1000)
        self._reach(None, state="paused")
        self._apply(ends_ms=0)
        self._change("running")
        self._change("shipping", "b")
        self._reach(None, state="shipped")
        self._change("stopped")
        self._reach(lambda at_ms: Delete(at_ms, NAME), state="deleted")
        self._apply(**vars(Setting(run=self._setting.run + 2)))  # the deletion has taken a number
        self._apply(traffic=0.8, layer=(0, 0.9))
        self._change("shipped", "b")
        self._reach(
            lambda at_ms: Restart(at_ms, NAME), run=self._setting.run + 1, state="running", shipped=None
        )
        self._apply(arms=("a", "b", "c"))
        self._reach(lambda at_ms: Switch(at_ms, NAME, "b", disabled=True), disabled=("b",))
        self._apply(metrics=("signup", "upgrade"))
        self._reach(lambda at_ms: Switch(at_ms, NAME, "b", disabled=False), disabled=())

    @property
    def _setting(self):
        return self.periods[-1].setting

    def _apply(self, **changes):
        definition = replace(self._setting, **changes).definition()
        self._reach(lambda at_ms: Apply(at_ms, [definition]), **changes)

    def _change(self, state, arm=None):
        self._reach(lambda at_ms: Change(at_ms, NAME, state, arm), state=state, shipped=arm)

    def _reach(self, command_at, **changes):
        """With no command, it waits for one of learn's own."""
        last, wanted = self.periods[-1], replace(self._setting, **changes)
        first_epoch = (self._epoch if command_at else last.first_epoch) + 1
        self._epoch = self._insist(command_at, wanted).epoch
        last.last_epoch = self._epoch - 1
        self.periods.append(Period(wanted, first_epoch, int(time.time() * 1000)))
        if self._abandoned.wait(PAUSE_S):
            raise RuntimeError("the run has ended")

    def _insist(self, command_at, wanted):
        """Returns the row that shows it."""
        deadline_s, position, may_be_logged, failure = time.monotonic() + PATIENCE_S, None, False, None
        while time.monotonic() < deadline_s and not self._abandoned.is_set():
            try:
                with self._target.open() as deployment:
                    # A send that failed may have landed. Once a later command is done, the table tells.
                    if may_be_logged and not deployment.execute(Apply(int(time.time() * 1000), [])):
                        continue
                    may_be_logged = False
                    while time.monotonic() < deadline_s and not self._abandoned.wait(POLL_S):
                        table = deployment.table()
                        if wanted.is_shown_by(row := table.stored_experiments()[NAME]):
                            return row
                        if position is not None and (receipt := table.receipt(position)):
                            assert receipt.accepted, receipt
                        if command_at and position is None:
                            may_be_logged = True
                            position = deployment.submit(command_at(int(time.time() * 1000)), table)
                            may_be_logged = False
            except ArmstreamError as error:
                self.retries, failure = self.retries + 1, error
                time.sleep(POLL_S)
        raise AssertionError(f"the experiment never became {wanted}; the last failure was {failure}")
