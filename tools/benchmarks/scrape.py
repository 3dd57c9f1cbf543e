"""The CPU time of a scrape and of the report's pages, and the memory of learning and serving them.

python -m tools.benchmarks.scrape [--experiments 200] [--arms 3] [--metrics 3] [--rounds 3]

With `--rounds 0` the experiments have no events.
"""
# mypy: allow-untyped-calls

import argparse
import json
import resource
import statistics
import time
from collections.abc import Callable

import numpy as np
from prometheus_client import CollectorRegistry, generate_latest

import stream_app.runtime.kafka.worker  # noqa: F401  (its libraries are part of a worker's memory)
from stream_app.service.metrics import ExperimentCollector
from stream_app.service.statuses import StatusCache
from stream_app.views.html.pages import list_page, report_page
from tools.support.past import Past

REPEATS = 3
UNITS = 100_000


def median_cpu_ms(job: Callable[[], object], before: Callable[[], object] = lambda: None) -> float:
    times = []
    for _ in range(REPEATS):
        before()
        started = time.thread_time()
        job()
        times.append(time.thread_time() - started)
    return round(1000 * statistics.median(times), 1)


def peak_memory_mb() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def measure(experiments: int, arms: int, metrics: int, rounds: int) -> dict[str, float]:
    past, rates = Past(), np.tile(np.linspace(0.05, 0.06, arms), (metrics, 1))
    for name in (f"experiment-{n}" for n in range(experiments)):
        past.add(name, [f"arm-{n}" for n in range(arms)], [{"name": f"metric-{n}"} for n in range(metrics)])
        past.run(name, rates, UNITS, rounds)
    rows, statuses, first = past.table.experiments, StatusCache(), "experiment-0"

    def change_all() -> None:
        for name in list(rows) if rounds else ():
            past.run(name, rates, UNITS // 100, rounds=1)
        past.records[:] = [None] * len(past.records)  # a worker does not keep its log

    def scrape(cache: StatusCache) -> bytes:
        registry = CollectorRegistry()
        registry.register(ExperimentCollector(past.backend(), cache))
        return generate_latest(registry)

    series = sum(not line.startswith(b"#") for line in scrape(statuses).splitlines())
    return {
        "series": series,
        "scrape_ms_none_changed": median_cpu_ms(lambda: scrape(statuses)),
        "scrape_ms_all_changed": median_cpu_ms(lambda: scrape(statuses), change_all),
        "list_page_ms_all_changed": median_cpu_ms(lambda: list_page(rows, statuses.overview, 1), change_all),
        "report_page_ms": median_cpu_ms(
            lambda: report_page(rows[first], statuses.brief(rows[first]), 0), change_all
        ),
        "peak_memory_mb": peak_memory_mb(),
        "whole_status_ms": median_cpu_ms(lambda: StatusCache().of(rows[first])),
        "first_scrape_ms": median_cpu_ms(lambda: scrape(StatusCache())),
        "peak_memory_mb_after_those": peak_memory_mb(),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option, default in (("--experiments", 200), ("--arms", 3), ("--metrics", 3), ("--rounds", 3)):
        parser.add_argument(option, type=int, default=default)
    print(json.dumps(measure(**vars(parser.parse_args())), indent=1))
