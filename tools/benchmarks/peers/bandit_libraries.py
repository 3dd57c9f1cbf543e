"""River's and MABWiser's UCB on simulated clicks. Prints each one's units a second."""

import json
import random
import sys
import time

RATES = {"a": 0.10, "b": 0.12, "c": 0.16}
BATCH_UNITS = 1_000


def with_river(_style):
    """River has no batch calls."""
    from river import bandit

    policy, arms, rng = bandit.UCB(delta=1, seed=1), list(RATES), random.Random(1)

    def run_batch():
        for _ in range(BATCH_UNITS):
            arm = policy.pull(arms)
            policy.update(arm, float(rng.random() < RATES[arm]))

    return run_batch


def with_mabwiser(style):
    from mabwiser.mab import MAB, LearningPolicy

    model, rng = MAB(list(RATES), LearningPolicy.UCB1(), seed=1), random.Random(1)
    model.fit(list(RATES), [0] * len(RATES))

    def run_batch():
        if style == "batches":
            arms = model.predict([[0]] * BATCH_UNITS)
        else:
            arms = [model.predict() for _ in range(BATCH_UNITS)]
        model.partial_fit(arms, [int(rng.random() < RATES[arm]) for arm in arms])

    return run_batch


if __name__ == "__main__":
    style, units, rates = sys.argv[1], int(sys.argv[2]), {}
    for name, prepare in {"river": with_river, "mabwiser": with_mabwiser}.items():
        run_batch, started = prepare(style), time.perf_counter()
        for _ in range(units // BATCH_UNITS):
            run_batch()
        rates[name] = round(units / (time.perf_counter() - started))
    print(json.dumps(rates))
