"""Runs the benchmarks of a module by name, and keeps their figures under build/."""

import argparse
import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from tools.kafka.local import BUILD, LocalKafka


def percentiles_ms(seconds: Sequence[float]) -> dict[str, float]:
    values = np.percentile(seconds, [50, 99, 100]) * 1000
    return dict(zip(["p50_ms", "p99_ms", "max_ms"], values.round(1).tolist(), strict=True))


def with_shares(rates: dict[str, float]) -> dict[str, dict[str, float]]:
    """Of the rate that is named "plain"."""
    return {
        name: {"rate": round(rate), "of_plain": round(rate / rates["plain"], 2)}
        for name, rate in rates.items()
    }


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


def run_at_two_sizes(
    file_name: str, measure: Callable[..., Iterable[Any]], size: int, no_broker: bool
) -> None:
    """`measure` takes a size and a broker, if there is one. The second size is ten times the first."""
    results = []
    with nullcontext() if no_broker else LocalKafka() as kafka:
        for each in (size, 10 * size):
            for result in measure(each, kafka):
                print(json.dumps(result), flush=True)
                results.append(result)
    BUILD.mkdir(exist_ok=True)
    (BUILD / file_name).write_text(json.dumps(results, indent=1))


def peak_mb(pid: int | str = "self") -> int:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) // 1_000
