"""Simulated traffic that comes in segments, each with its own means."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import fsum

import numpy as np

from stream_app.errors import ArmstreamError
from stream_app.model.config import check_range
from stream_app.model.segments import MAX_SEGMENTS
from stream_app.stats.arrays import Floats

_LEAST_SHARE = 1e-9


@dataclass(frozen=True)
class Segments:
    """The last is "other"."""

    shares: Floats
    means: Floats  # [segment, K]

    @classmethod
    def of(cls, given: Sequence[tuple[float, Sequence[float]]], others: Sequence[float]) -> "Segments":
        """`given` has shares of the traffic with their means, and `others` the means of the rest."""
        check_range('the number of segments, with "other",', len(given) + 1, 2, MAX_SEGMENTS)
        shares, means = zip(*given, strict=True)
        for share in shares:
            check_range("a segment's share", share, _LEAST_SHARE, 1)
        if (rest := 1 - fsum(shares)) < _LEAST_SHARE:
            raise ArmstreamError(
                f"the segments' shares add up to {fsum(shares):g}; they must stay below 1, "
                "since means are those of the rest of the traffic"
            )
        return cls(np.array([*shares, rest]), np.array([*means, others], dtype=np.float64))
