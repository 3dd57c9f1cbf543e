"""The hashes of names. docs/formats.md specifies them to the byte: they can never change."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from stream_app.engine.log.records import ONLY_FOR
from stream_app.model.points import TICKETS as TICKETS


def name_hash(name: str) -> int:
    """An experiment's salt, or a metric's key."""
    return xxh3_64_intdigest(name.encode())


def metric_keys(metric: str, experiment: str) -> tuple[int, int]:
    """Of the outcomes that count for an experiment's metric: those for any, and those for it alone."""
    return name_hash(metric), name_hash(metric + ONLY_FOR + experiment)


def to_tickets(propensities: NDArray[np.float64], enabled: Sequence[bool] | bool = True) -> list[int]:
    """Whole tickets, at least one for each enabled arm, that add up to TICKETS."""
    tickets = np.maximum(np.rint(propensities * TICKETS), 1).astype(np.int64) * np.array(enabled)
    tickets[tickets.argmax()] += TICKETS - tickets.sum()
    return tickets.tolist()  # type: ignore[no-any-return]
