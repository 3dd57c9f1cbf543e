"""The CPU time of a status, a scrape and a report of experiments with 256 personalised segments.

python -m tools.benchmarks.segment_views [--experiments 1] [--arms 3]
"""
# mypy: allow-untyped-calls

import argparse
import json

import msgspec
from msgspec.structs import replace
from prometheus_client import CollectorRegistry, generate_latest

from stream_app.model.segments import MAX_SEGMENTS
from stream_app.service.metrics import ExperimentCollector
from stream_app.service.statuses import StatusCache
from stream_app.views.html.pages import report_page
from tools.benchmarks.scrape import median_cpu_ms
from tools.support.segmented import backend_of, played, row_of

UNITS = 60_000


def measure(experiments: int, arms: int) -> dict[str, float]:
    rates = {
        f"shop-{n}": [0.2 + 0.1 * (arm == n % arms) for arm in range(arms)] for n in range(MAX_SEGMENTS - 1)
    }
    rig = played(rates, UNITS, arms=[f"arm-{n}" for n in range(arms)], personalise=True)
    row, backend, statuses = row_of(rig), backend_of(rig), StatusCache()
    rows = backend.table.experiments = {
        name: replace(row, config=replace(row.config, name=name)) for name in map(str, range(experiments))
    }

    def change_all() -> None:
        rows.update({name: replace(each, position=each.position + 1) for name, each in rows.items()})

    def scrape(cache: StatusCache) -> bytes:
        registry = CollectorRegistry()
        registry.register(ExperimentCollector(backend, cache))
        return generate_latest(registry)

    return {
        "series": sum(not line.startswith(b"#") for line in scrape(statuses).splitlines()),
        "scrape_ms_none_changed": median_cpu_ms(lambda: scrape(statuses)),
        "scrape_ms_all_changed": median_cpu_ms(lambda: scrape(statuses), change_all),
        "status_ms_unchanged": median_cpu_ms(lambda: msgspec.json.encode(statuses.of(rows["0"]))),
        "status_ms_changed": median_cpu_ms(lambda: msgspec.json.encode(statuses.of(rows["0"])), change_all),
        "report_ms_changed": median_cpu_ms(
            lambda: report_page(rows["0"], statuses.brief(rows["0"]), 0), change_all
        ),
        "status_bytes": len(msgspec.json.encode(statuses.of(rows["0"]))),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option, default in (("--experiments", 1), ("--arms", 3)):
        parser.add_argument(option, type=int, default=default)
    print(json.dumps(measure(**vars(parser.parse_args())), indent=1))
