"""What a runtime tells route about the input topics."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream_app.engine.route.spans import Spans
from stream_app.engine.writes import Partition


class Share(NamedTuple):
    """What the group has given one worker."""

    partitions: Collection[Partition]
    shards: Collection[int]


@dataclass(frozen=True)
class TopicFacts:
    id: str
    partitions: int


@dataclass(slots=True)
class Read:
    """What a fetch of one partition came to."""

    number: int
    next_offset: int
    high_watermark: int
    asked_at_ms: int
    broker_stamp_ms: int  # of its last record; 0 if there is none, or if its producer stamped it


@dataclass(slots=True)
class Chunk:
    """Some records of one topic, each partition's in order."""

    values: Spans
    read: NDArray[np.int64]  # an index into the fetch's reads
    offset: NDArray[np.int64]
    stamp_ms: NDArray[np.int64]
    stamped_by_broker: NDArray[np.int64]
    by_http: NDArray[np.int64]  # whether a worker's gateway wrote it
    # By place, the header of each record that names its schema in one. Few sources ask.
    schema_headers: Callable[[], Mapping[int, bytes]] = dict


@dataclass(slots=True)
class Fetch:
    topic: str
    reads: list[Read]  # of the partitions that had records
    chunks: Callable[[], Iterable[Chunk]]  # made one at a time, so that each stays in the processor's cache
    empty_reads: list[Read]


@dataclass(slots=True)
class Survey:
    """Asked for at `at_ms`, after the fetches that it goes with. What did not answer is left out."""

    at_ms: int
    topics: Mapping[str, TopicFacts]
    log_ends: Mapping[Partition, int]
    changelog_end: int | None  # of the policy table
