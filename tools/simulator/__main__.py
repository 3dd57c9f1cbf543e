"""Runs the fault simulator over many seeds: python -m tools.simulator --seeds 3000"""

import argparse
import sys
import traceback
from collections import Counter

from tools.simulator.checker import check
from tools.simulator.simulation import Simulation

STEPS = 1_200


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
