"""Runs the fault simulator over many seeds: python -m tools.simulator --seeds 3000"""

import argparse
import sys
import traceback
from collections import Counter
from dataclasses import replace
from unittest.mock import patch

import numpy as np

from stream_app.stats.segment_learner import PersonalLearner
from tools.simulator.checker import check
from tools.simulator.simulation import Simulation

STEPS = 1_200


def _tilted(learner, allocate=PersonalLearner.allocate):
    """A run has too few units to part the segments' propensities, so each is made to favour another arm."""
    allocation = allocate(learner)
    segments, arms = allocation.by_segment.shape
    weights = allocation.by_segment * (1 + 3 * np.eye(arms)[np.arange(segments) % arms])
    return replace(allocation, by_segment=weights / weights.sum(axis=1, keepdims=True))


@patch.object(PersonalLearner, "allocate", _tilted)
def run_seed(seed, steps=STEPS):
    """The faults that were injected and the rules that were exercised. A failure names the seed."""
    try:
        simulation = Simulation(seed)
        return check(simulation.run(steps)) + simulation.faults
    except Exception as error:
        error.add_note(f"repeat with: python -m tools.simulator --first {seed} --seeds 1 --steps {steps}")
        raise


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=1_000, help="how many to run")
    parser.add_argument("--steps", type=int, default=STEPS, help="the length of each")
    options = parser.parse_args()
    totals, failed = Counter(), []
    for done, seed in enumerate(range(options.first, options.first + options.seeds), 1):
        try:
            totals += run_seed(seed, options.steps)
        except Exception:
            traceback.print_exc(limit=-3)
            failed.append(seed)
        if done % 100 == 0:
            print(f"{done} seeds, {len(failed)} failed", file=sys.stderr)
    for name, count in sorted(totals.items()):
        print(f"{count:12,}  {name}")
    print(f"{options.seeds - len(failed):,} of {options.seeds:,} seeds passed. Failed: {failed or 'none'}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
