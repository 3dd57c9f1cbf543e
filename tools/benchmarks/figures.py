"""Runs the benchmarks of a module by name, and keeps their figures under build/."""

import argparse
import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tools.kafka.local import BUILD


def percentiles_ms(seconds: Sequence[float]) -> dict[str, float]:
    values = np.percentile(seconds, [50, 99, 100]) * 1000
    return dict(zip(["p50_ms", "p99_ms", "max_ms"], values.round(1).tolist(), strict=True))


def run_chosen(file_name: str, *benchmarks: Callable[[], Any]) -> None:
    by_name = {benchmark.__name__: benchmark for benchmark in benchmarks}
    parser = argparse.ArgumentParser()
    parser.add_argument("--only", nargs="+", choices=by_name, default=list(by_name))
    figures = {}
    BUILD.mkdir(exist_ok=True)
    for name in parser.parse_args().only:
        figures[name] = by_name[name]()
        print(name, json.dumps(figures[name]), flush=True)
        (BUILD / file_name).write_text(json.dumps(figures, indent=2) + "\n")
