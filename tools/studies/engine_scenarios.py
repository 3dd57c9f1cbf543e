"""Scenarios through the whole engine, unit by unit, beside what the simulator says of them."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from stream_app.model.config import UNIT_MS, build_experiment
from stream_app.simulation.calendar import DAY_MS
from stream_app.simulation.verdicts import time_by
from tools.studies.baselines import scores_of
from tools.studies.lagging_engine import LaggingEngine
from tools.studies.page import day_text, table
from tools.studies.scenarios import RUNS as SIMULATED_RUNS
from tools.studies.scenarios import SCENARIOS
from tools.support.rig import T0

TICK_MS = 30 * UNIT_MS["m"]
LAG_MS = 6 * UNIT_MS["h"]
RUNS = {
    "Five arms, .030 to .042": 4,
    ".05 .06": 10,
    "Novelty: +20% for 8 days, then -20%": 20,
    "+20%, then -50% from day 60": 3,
    "Weekdays +4%, weekend -10%: none over a week": 5,
}
_STATUS_MS = 3 * UNIT_MS["h"]


@dataclass
class Run:
    regret: float = 0.0
    named_day: float = np.inf
    withdrawn_day: float = np.inf
    good_enough_day: float = np.inf
    winners: list[int] = field(default_factory=list)
    warnings: set[str] = field(default_factory=set)

    def note(self, status, day):
        if status.winner is not None and self.winners[-1:] != [int(status.winner)]:
            self.winners.append(int(status.winner))
            self.named_day = min(self.named_day, day)
        if status.winner_beaten:
            self.withdrawn_day = min(self.withdrawn_day, day)
        if status.verdict.kind == "good_enough" and not self.winners:
            self.good_enough_day = min(self.good_enough_day, day)
        self.warnings |= {warning.code for warning in status.warnings}


def run(scenario, seed, tick_ms=TICK_MS, lag_ms=LAG_MS):
    """A tick's units all come at its start, and so do the outcomes that fall within it."""
    calendar, rng, result = scenario.calendar, np.random.default_rng(seed), Run()
    arms = [str(arm) for arm in range(len(scenario.means))]
    settings = {"arms": arms, "metrics": [{"name": "m"}], "window": calendar.window, "cycle": calendar.cycle}
    engine = LaggingEngine(build_experiment(f"run-{seed}", settings), T0, lag_ms)
    world, due = scenario.world(), defaultdict(list)
    ages_ms = np.arange(tick_ms, world.window_ms + tick_ms, tick_ms)
    come_by = calendar.delays.share_by(ages_ms) + np.zeros(len(arms))
    for tick, start_ms in enumerate(range(0, calendar.length_ms, tick_ms)):
        end_ms, means = start_ms + tick_ms, world.means_at(world.ends_ms.searchsorted(start_ms, "right") - 1)
        units = np.arange(*(calendar.units * at_ms // calendar.length_ms for at_ms in (start_ms, end_ms)))
        drawn = engine.assign(units.tolist())
        result.regret += world.gaps(means)[drawn].sum()
        converts = rng.random(len(units)) < means[drawn]
        waits = (come_by[:, drawn[converts]] < rng.random(converts.sum())).sum(axis=0)
        for unit, wait in zip(units[converts].tolist(), waits.tolist(), strict=True):
            due[tick + wait].append(unit)
        if tick in due:
            engine.record(due.pop(tick), "m")
        engine.advance(T0 + end_ms)
        if end_ms % _STATUS_MS == 0:
            result.note(engine.status(), end_ms / DAY_MS)
    return result


def _cells(regrets, *days):
    cells = [f"{np.mean(regrets):,.0f} ± {np.std(regrets, ddof=1) / len(regrets) ** 0.5:,.0f}"]
    for each in map(np.array, days):
        cells.append(
            f"{np.isfinite(each).mean():.0%}" + (f" ({day_text(day)})" if (day := time_by(each)) else "")
        )
    return cells


def section():
    rows, warnings = [], set()
    for name, count in RUNS.items():
        runs = [run(SCENARIOS[name], seed) for seed in range(count)]
        scores = scores_of(SCENARIOS[name].world(), SIMULATED_RUNS)
        figures = ("regret", "named_day", "withdrawn_day", "good_enough_day")
        rows.append(
            [name, f"engine, {count} runs", *_cells(*([getattr(each, x) for each in runs] for x in figures))]
        )
        rows.append(["", "simulator", *_cells(*(getattr(scores, x) for x in figures))])
        warnings = warnings.union(*(each.warnings for each in runs))
    headings = ["Scenario", "Run by", "Regret", "Named (day)", "Withdrawn (day)", "Good enough (day)"]
    raised = ", ".join(f"`{code}`" for code in sorted(warnings)) or "none"
    return f"{table(headings, rows, labels=2)}\n\nWarnings in these runs: {raised}."
