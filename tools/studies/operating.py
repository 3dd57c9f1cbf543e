"""Coverage while an operator adds, disables and enables arms and ramps traffic, by what the results show."""

from collections import deque

import numpy as np
from msgspec.structs import replace

from stream_app.model.config import UNIT_MS, build_experiment, succeeding
from stream_app.stats.calendar_learner import CalendarLearner
from tools.studies.page import table

STEP_MS, STEPS, WINDOW_STEPS, UNITS_A_STEP = 12 * UNIT_MS["h"], 56, 3, 4_000
RAMP = (0.05, 0.2, 0.5, 1.0)
# The policy, the cycle, and each arm's gain over the base rate. The first two arms run from the start.
DESIGNS = {
    "A/A, the default": ("exp3eg", "7d", [0, 0, 0, 0, 0]),
    "A/A, an even split, no cycle": ("uniform", "none", [0, 0, 0, 0, 0]),
    "Gains of -2 to +4 points, the default": ("exp3eg", "7d", [0, 0.02, -0.02, 0.04, 0.01]),
    "The same gains, an even split, no cycle": ("uniform", "none", [0, 0.02, -0.02, 0.04, 0.01]),
}


class Run:
    def __init__(self, policy, cycle, gains, seed):
        self.rng, self.gains, self.open = np.random.default_rng(seed), np.array(gains), deque()
        window = f"{WINDOW_STEPS * STEP_MS}ms"
        settings = {"policy": policy, "cycle": cycle, "traffic": RAMP[0], "window": window}
        self.config = build_experiment("e", {"arms": ["0", "1"], "metrics": [{"name": "m"}], **settings})
        self.learner, self.disabled_at, self.commands = CalendarLearner(self.config), {}, 0

    def play(self):
        """Whether any interval ever missed."""
        missed = False
        for step in range(STEPS):
            self._draw(step)
            if len(self.open) > WINDOW_STEPS:
                self._close(*self.open.popleft())
            self.learner.advance((step + 1) * STEP_MS)
            estimate, lower, upper = (x[0] for x in self.learner.effects())
            gains = self.gains[: len(estimate)]
            truth = gains[:, None] - gains
            missed |= bool(((truth < lower) | (truth > upper)).any())
            with np.errstate(invalid="ignore"):
                self._operate(step, np.nan_to_num((estimate - truth) / (upper - lower) * 2))
        return missed

    def _draw(self, step):
        learner, propensities = self.learner, self.learner.allocate().propensities
        learner.start_epoch(step)
        base = 0.1 + 0.03 * np.sin(step / 2.2) + 0.06 * step / STEPS
        counts = self.rng.multinomial(UNITS_A_STEP * self.config.traffic, propensities)
        wins = self.rng.binomial(counts, base + self.gains[: len(counts)]).astype(float)
        learner.enter(step, propensities, counts.astype(float), step * STEP_MS)
        learner.sight(step, wins[None], wins[None])
        self.open.append((step, base, propensities, counts, wins))

    def _close(self, step, _, *columns):
        arms = len(self.config.arms)
        propensities, counts, wins = (np.pad(each, (0, arms - len(each))).astype(float) for each in columns)
        self.learner.close(0, step, step * STEP_MS, propensities, counts, wins[None], wins[None])

    def _operate(self, step, luck):
        """`luck` is each estimate's error over its interval's half-width: it even knows the truth."""
        arms, traffic, worst = len(self.config.arms), self.config.traffic, np.abs(luck).max()
        if traffic < 1 and (worst > 0.3 or step % 6 == 5):
            self._apply(traffic=RAMP[RAMP.index(traffic) + 1])
        elif arms < len(self.gains) and step > 4 * arms and (worst > 0.6 or step > 9 * arms):
            self._apply(arms=(*self.config.arms, str(arms)))
        for arm in range(1, arms):
            if step - self.disabled_at.get(arm, step) >= 2:
                del self.disabled_at[arm]
                self.learner.switch(arm, enabled=True)
                self.commands += 1
            elif arm not in self.disabled_at and self._open_luck(arm) < -1.5:
                self._disable(arm, step)

    def _open_luck(self, arm):
        """Of the arm's open units against the control's, in standard errors."""
        own = [(base, n[[0, arm]], w[[0, arm]]) for _, base, _, n, w in self.open if arm < len(n) and n[arm]]
        if not own:
            return 0
        units = sum(n for _, n, _ in own)
        errors = sum(w - n * (base + self.gains[[0, arm]]) for base, n, w in own) / np.maximum(units, 1)
        return (errors[1] - errors[0]) / np.sqrt((0.12 / np.maximum(units, 1)).sum())

    def _disable(self, arm, step):
        self.learner.switch(arm, enabled=False)
        self.disabled_at[arm], self.commands = step, self.commands + 1
        for _, base, _, counts, wins in self.open:
            if arm < len(counts):  # they see the control from now on
                wins[arm] = self.rng.binomial(counts[arm], base)

    def _apply(self, **settings):
        old, saved = self.config, self.learner.state()
        self.config = succeeding(old, replace(old, **settings), self.learner.pace.epoch + 1)
        self.learner, self.commands = CalendarLearner(self.config), self.commands + 1
        self.learner.grow_from(old, saved)


def section(runs=1_000):
    rows = []
    for name, design in DESIGNS.items():
        played = [(run.play(), run.commands) for run in (Run(*design, seed) for seed in range(runs))]
        missed, commands = np.mean(played, axis=0)
        rows.append([name, f"{commands:.0f}", f"{missed:.1%}"])
    return table(["Arms and policy", "Commands a run", "Missed"], rows)
