"""The CPU time of a scrape and of the report's pages.

python -m tools.benchmarks.scrape [--experiments 200] [--arms 3] [--metrics 3]
"""
# mypy: allow-untyped-calls

import argparse
import json
import statistics
import time
from collections.abc import Callable

import numpy as np
from prometheus_client import CollectorRegistry, generate_latest

from stream_app.engine.learn.status import status_of
from stream_app.service.metrics import ExperimentCollector
from stream_app.service.statuses import StatusCache
from stream_app.views.html.pages import list_page, report_page
from tools.support.past import Past

REPEATS = 7


def median_cpu_ms(job: Callable[[], object]) -> float:
    times = []
    for _ in range(REPEATS):
        started = time.thread_time()
        job()
        times.append(time.thread_time() - started)
    return round(1000 * statistics.median(times), 1)


def measure(experiments: int, arms: int, metrics: int) -> dict[str, float]:
    past, rates = Past(), np.tile(np.linspace(0.05, 0.06, arms), (metrics, 1))
    for name in (f"experiment-{n}" for n in range(experiments)):
        past.add(name, [f"arm-{n}" for n in range(arms)], [{"name": f"metric-{n}"} for n in range(metrics)])
        past.run(name, rates, 100_000, rounds=40 if name == "experiment-0" else 3)
    rows = past.table.experiments

    def empty_caches() -> CollectorRegistry:
        registry = CollectorRegistry()
        registry.register(ExperimentCollector(past.backend(), StatusCache()))
        return registry

    warm, first = empty_caches(), rows["experiment-0"]
    lines = generate_latest(warm).splitlines()
    return {
        "series": sum(not line.startswith(b"#") for line in lines),
        "scrape_ms_all_changed": median_cpu_ms(lambda: generate_latest(empty_caches())),
        "scrape_ms_none_changed": median_cpu_ms(lambda: generate_latest(warm)),
        "list_page_ms": median_cpu_ms(lambda: list_page(rows, StatusCache().of, 1)),
        "report_page_ms": median_cpu_ms(lambda: report_page(first, status_of(first), 0)),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option, default in (("--experiments", 200), ("--arms", 3), ("--metrics", 3)):
        parser.add_argument(option, type=int, default=default)
    print(json.dumps(measure(**vars(parser.parse_args())), indent=1))
