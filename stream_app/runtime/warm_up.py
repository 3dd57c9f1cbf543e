"""Compiles the engine's loops, or loads them from numba's cache, before any event waits for them."""

from stream_app.engine.assign import chunks, external, lengthening
from stream_app.engine.log.records import Apply
from stream_app.engine.route.decoding import decode_outcomes
from stream_app.model.config import RULES, ExperimentConfig, Metric
from stream_app.model.events import MIN_TS_MS
from stream_app.runtime.embedded.pipeline import Pipeline
from stream_app.runtime.embedded.store import Store

_EXPOSURE = b'{"experiment":"e","unit":"%s","attributes":{"a":1}}'
_OUTCOME = b'{"unit":"%s","metric":"m"}'


def warm_up() -> None:
    store = Store(None, create=True, shards=2)  # with one, nothing would be split by shard
    pipeline = Pipeline(store)
    config = ExperimentConfig(
        "e",
        ("a", "b"),
        (Metric("m"),),
        window_ms=1,
        rules=RULES,
        segments={"a": ("1",)},
        covariates={"m": "a"},
    )
    pipeline.execute(Apply(MIN_TS_MS, [config]))
    for count in (10, 1_000):  # the second makes tables grow that already have rows
        units = [b"%d" % unit for unit in range(count)]
        pipeline.assign([_EXPOSURE % unit for unit in units], MIN_TS_MS)
        pipeline.record([_OUTCOME % unit for unit in units], MIN_TS_MS)
        pipeline.advance(MIN_TS_MS)
    chunks.Pool().add(pipeline.shard(0).outcomes.rows, chunks.Chunks(()))
    pipeline.advance(2 * MIN_TS_MS)
    store.close()
    decode_outcomes([_OUTCOME % b"1", b"{}"], None)  # which leaves one out
    lengthening.warm_up()
    external.warm_up()
