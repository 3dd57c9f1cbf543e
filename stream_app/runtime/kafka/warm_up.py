"""Compiles the loops that only a Kafka worker runs."""

import numpy as np

from stream_app.engine.decisions import Decisions
from stream_app.engine.events import MIN_TS_MS
from stream_app.engine.records import DIRECT_SOURCE
from stream_app.engine.texts import Texts
from stream_app.runtime.kafka.batches import batches_of_values, open_batches
from stream_app.runtime.kafka.chunks import chunks
from stream_app.runtime.kafka.decision_batches import DecisionBatches
from stream_app.runtime.kafka.progress import SourceProgress


def warm_up_framing() -> None:
    (batch,) = batches_of_values([b"{}"])
    list(chunks([open_batches(batch, 0, [])], [DIRECT_SOURCE], [SourceProgress(0)], MIN_TS_MS))
    units, nothing = Texts.of([]), np.empty(0, np.int64)
    DecisionBatches().add(Decisions(np.empty(0, np.uint8), nothing, units.array, nothing, nothing, nothing))
