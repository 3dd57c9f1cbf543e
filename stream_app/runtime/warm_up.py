"""Compiles the engine's loops, or loads them from numba's cache, before any event waits for them."""

from stream_app.engine.assign import external, lengthening
from stream_app.engine.log.records import Apply
from stream_app.model.config import RULES, ExperimentConfig, Metric
from stream_app.model.events import MIN_TS_MS
from stream_app.runtime.embedded.pipeline import Pipeline
from stream_app.runtime.embedded.store import Store


def warm_up() -> None:
    store = Store(None, create=True, shards=2)  # with one, nothing would be split by shard
    pipeline = Pipeline(store)
    config = ExperimentConfig("e", ("a", "b"), (Metric("m"),), window_ms=1, rules=RULES)
    pipeline.execute(Apply(MIN_TS_MS, [config]))
    for units in (10, 1_000):  # the second makes tables grow that already have rows
        pipeline.assign([b'{"experiment":"e","unit":%d}' % unit for unit in range(units)], MIN_TS_MS)
        pipeline.record([b'{"unit":%d,"metric":"m"}' % unit for unit in range(units)], MIN_TS_MS)
        pipeline.advance(MIN_TS_MS)
    pipeline.advance(2 * MIN_TS_MS)
    store.close()
    lengthening.warm_up()
    external.warm_up()
