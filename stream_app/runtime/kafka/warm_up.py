"""Compiles the loops that only a Kafka worker runs."""

import numpy as np

from stream_app.engine.assign.decisions import Decisions
from stream_app.engine.log.records import DIRECT_SOURCE
from stream_app.engine.route.progress import InputProgress
from stream_app.engine.texts import Texts
from stream_app.model.events import MIN_TS_MS
from stream_app.runtime.kafka.wire.batches import batches_of_values, open_batches
from stream_app.runtime.kafka.wire.chunks import chunks
from stream_app.runtime.kafka.wire.decision_batches import DecisionBatches


def warm_up_framing() -> None:
    (batch,) = batches_of_values([b"{}"])
    list(chunks([open_batches(batch, 0, [])], [DIRECT_SOURCE], [InputProgress(0)], MIN_TS_MS))
    units, nothing = Texts.of([]), np.empty(0, np.int64)
    DecisionBatches().add(Decisions(np.empty(0, np.uint8), nothing, units.array, nothing, nothing, nothing))
