import asyncio

import pytest

from stream_app.engine.log.records import Apply
from stream_app.model.config import ExperimentConfig, Metric
from stream_app.runtime.embedded import worker as module
from stream_app.runtime.embedded.pipeline import Pipeline
from stream_app.runtime.embedded.store import Store

T0, DAY_MS = 1_800_000_000_000, 86_400_000


@pytest.mark.parametrize("jump_ms", [DAY_MS, -DAY_MS])
def test_a_jump_of_the_wall_clock_neither_closes_a_window_nor_holds_it(monkeypatch, jump_ms):
    def closed_after(elapsed_ms, wall_ms):
        monkeypatch.setattr(module, "wall_ms", lambda: wall_ms)
        for at_ms in range(module.time.monotonic_ns() // 10**6, elapsed_ms + 1, 1_000):
            monkeypatch.setattr(module.time, "monotonic_ns", lambda at_ms=at_ms: at_ms * 10**6)
            worker._tick()
        return sum(worker.table.experiments["e"].closed)

    pipeline = Pipeline(Store(None, create=True))
    pipeline.execute(Apply(T0, [ExperimentConfig("e", ("a", "b"), (Metric("m"),), 60_000, grace_ms=0)]))
    monkeypatch.setattr(module.time, "monotonic_ns", lambda: 0)
    monkeypatch.setattr(module, "wall_ms", lambda: T0)
    worker = module.EmbeddedWorker(pipeline)
    asyncio.run(worker.assign([b'{"experiment": "e", "unit": 1}']))
    assert closed_after(59_000, T0 + jump_ms) == 0
    assert closed_after(64_000, T0 + jump_ms) == 1
