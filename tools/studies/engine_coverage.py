"""How often an interval ever misses, through the whole engine.

python -m tools.studies.engine_coverage --runs 1000"""

import argparse
import math
import sys
from collections import defaultdict
from dataclasses import dataclass

import msgspec
import numpy as np

from stream_app.model.events import Decision
from tools.support.rig import T0, Rig, design

SHARDS = 8
STEPS = 20
STEP_MS = 1_000
UNITS_A_STEP = 250
WINDOW_STEPS = 4
CAP = 200
_read_decisions = msgspec.json.Decoder(list[Decision]).decode


@dataclass(frozen=True)
class Case:
    rates: tuple[float, ...]
    policy: str = "exp3eg"
    drift: float = 0  # added to every rate over the run, which leaves the effects as they are
    delays: tuple[int, ...] | None = None  # each arm's longest, in steps
    revenue: bool = False

    def true_means(self):
        return np.array(self.rates) * (CAPPED_ORDER_MEAN if self.revenue else 1)


def _normal_below(z):
    return (1 + math.erf(z / math.sqrt(2))) / 2


# An order is lognormal, and about one in twenty is capped.
LOG_MEAN, LOG_SPREAD = 3.3, 1.2
_Z = (math.log(CAP) - LOG_MEAN) / LOG_SPREAD
CAPPED_ORDER_MEAN = math.exp(LOG_MEAN + LOG_SPREAD**2 / 2) * _normal_below(
    _Z - LOG_SPREAD
) + CAP * _normal_below(-_Z)

CASES = {
    "A/A": Case((0.1, 0.1, 0.1)),
    "unequal arms, drift": Case((0.05, 0.1, 0.2), drift=0.5),
    "delayed outcomes": Case((0.3, 0.3, 0.35), "thompson", delays=(0, 3, 1)),
    "skewed revenue": Case((0.1, 0.2), revenue=True),
}


@dataclass
class Result:
    missed: bool  # some interval, at some epoch
    naive_missed: bool  # the same for differences of plain means with fixed-sample intervals
    errors: list[float]  # of the last estimates
    widths: list[float]


def run(case, seed):
    rng, arms = np.random.default_rng(seed), [str(arm) for arm in range(len(case.rates))]
    metric = {"name": "m"} | ({"kind": "sum", "range": [0, CAP]} if case.revenue else {})
    window = f"{WINDOW_STEPS * STEP_MS if case.delays else STEP_MS}ms"
    config = design(f"run-{seed}", arms=arms, metrics=[metric], window=window, grace="0s", policy=case.policy)
    rig, due, means = Rig(config, shards=SHARDS), defaultdict(list), case.true_means()
    result = Result(False, False, [], [])
    for step in range(STEPS + (WINDOW_STEPS if case.delays else 1) - 1):
        if step < STEPS:
            for delay, outcome in _visit(rig, case, step, rng):
                due[step + delay].append(outcome)
        rig.pipeline.record(due.pop(step, []), T0 + step * STEP_MS)
        status = rig.advance((step + 1) * STEP_MS)
        effects = [
            (e, means[int(e.arm)] - means[int(e.versus)]) for e in status.effects if e.estimate is not None
        ]
        result.missed |= any(not effect.lower <= truth <= effect.upper for effect, truth in effects)
        result.naive_missed |= any(_naive_misses(status, effect, truth) for effect, truth in effects)
    assert status.closed == STEPS * UNITS_A_STEP
    result.errors = [effect.estimate - truth for effect, truth in effects]
    result.widths = [effect.upper - effect.lower for effect, _ in effects]
    rig.store.close()
    return result


def _visit(rig, case, step, rng):
    units = range(step * UNITS_A_STEP, (step + 1) * UNITS_A_STEP)
    exposures = [b'{"experiment":"%s","unit":%d}' % (rig.name.encode(), unit) for unit in units]
    lines = rig.pipeline.assign(exposures, T0 + step * STEP_MS)
    arms = np.array([int(decision.arm) for decision in _read_decisions(b"[%s]" % b",".join(lines))])
    converts = rng.random(len(arms)) < np.array(case.rates)[arms] + case.drift * step / STEPS
    values = rng.lognormal(LOG_MEAN, LOG_SPREAD, len(arms)) if case.revenue else np.ones(len(arms))
    delays = rng.integers(np.array(case.delays or [0] * len(case.rates))[arms] + 1)
    for at in converts.nonzero()[0].tolist():
        yield int(delays[at]), b'{"unit":%d,"metric":"m","value":%f}' % (units[at], values[at])


def _naive_misses(status, effect, truth):
    later, earlier = status.arms[int(effect.arm)], status.arms[int(effect.versus)]
    if min(later.closed, earlier.closed) < 30:
        return False
    error = math.sqrt(sum(arm.variances["m"] / arm.closed for arm in (later, earlier)))
    return abs(later.means["m"] - earlier.means["m"] - truth) > 1.96 * error


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1_000, help="for each case")
    runs, worst = parser.parse_args().runs, 0
    print(f"{runs:,} runs of {STEPS * UNITS_A_STEP:,} units on {SHARDS} shards, at confidence 0.95")
    print(f"{'case':22}{'missed':>8}{'naive':>8}{'width':>9}  mean error of each pair ± its standard error")
    for name, case in CASES.items():
        results = [run(case, seed) for seed in range(runs)]
        missed, naive = np.mean([(result.missed, result.naive_missed) for result in results], axis=0)
        width = np.mean([result.widths for result in results])
        errors = np.array([result.errors for result in results]).T
        biases = ", ".join(f"{pair.mean():+.4f} ± {pair.std() / math.sqrt(runs):.4f}" for pair in errors)
        print(f"{name:22}{missed:8.1%}{naive:8.1%}{width:9.3f}  {biases}", flush=True)
        worst = max(worst, missed)
    return int(worst > 0.05)


if __name__ == "__main__":
    sys.exit(main())
