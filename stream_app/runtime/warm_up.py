"""Compiles the engine's loops, or loads them from numba's cache, before any event waits for them."""

import numpy as np

from stream_app.engine.config import ExperimentConfig, Metric
from stream_app.engine.decisions import Decisions
from stream_app.engine.events import MIN_TS_MS
from stream_app.engine.records import DIRECT_SOURCE, Apply
from stream_app.engine.texts import Texts
from stream_app.runtime.embedded.pipeline import Pipeline
from stream_app.runtime.embedded.store import Store
from stream_app.runtime.kafka.batches import batches_of_values, open_batches
from stream_app.runtime.kafka.chunks import chunks
from stream_app.runtime.kafka.decision_batches import DecisionBatches
from stream_app.runtime.kafka.progress import SourceProgress


def warm_up() -> None:
    store = Store(None, create=True)
    pipeline = Pipeline(store)
    pipeline.execute(Apply(MIN_TS_MS, [ExperimentConfig("e", ("a", "b"), (Metric("m"),), window_ms=1)]))
    pipeline.assign([b'{"experiment":"e","unit":%d}' % unit for unit in range(300)], MIN_TS_MS)
    pipeline.record([b'{"unit":1,"metric":"m"}'], MIN_TS_MS)
    pipeline.advance(2 * MIN_TS_MS)
    store.close()
    _warm_up_kafka_framing()


def _warm_up_kafka_framing() -> None:
    (batch,) = batches_of_values([b"{}"])
    list(chunks([open_batches(batch, 0, [])], [DIRECT_SOURCE], [SourceProgress(0)], MIN_TS_MS))
    units, nothing = Texts.of([]), np.empty(0, np.int64)
    DecisionBatches().add(Decisions(np.empty(0, np.uint8), nothing, units.array, nothing, nothing, nothing))
