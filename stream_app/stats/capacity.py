"""How much a learner may remember, since an experiment's statistics go into one Kafka record of 8 MiB."""

from itertools import combinations
from typing import NamedTuple

import numpy as np

from stream_app.model.config import ExperimentConfig

MAX_COHORTS, FEW_COHORTS = 256, 16
# With more arms, only the pairs with the control have recent stretches.
MAX_ARMS_FOR_ALL_PAIRS = 12
# A cohort has sums for each segment, and a row is written whole.
_MAX_COHORTS_OF_SEGMENTS = 64
_MOST_NUMBERS = 810_000


class Capacity(NamedTuple):
    moments: int
    watched_moments: int
    cohorts: int
    segment_moments: int


def followed_pairs(arms: int) -> list[tuple[int, int]]:
    """Those with the control come first."""
    every = list(combinations(range(arms), 2))
    return every if arms <= MAX_ARMS_FOR_ALL_PAIRS else every[: arms - 1]


def capacity_of(config: ExperimentConfig) -> Capacity:
    """Only designs with some 50 arms or more, or with many segments, get less than the most."""
    arms, metrics, windows = len(config.arms), len(config.metrics), len(config.metric_groups())
    segments, ratios = config.segment_count, len(config.ratios)
    fixed = arms**2 * (3 * metrics + windows)
    if config.segments:
        fixed += segments * arms * (arms * (3 * metrics + 4 * windows + 10 * ratios + 8) + 56)
    share = max(_MOST_NUMBERS - fixed, 0) // 6
    a_cohort = segments * arms * (2 * metrics + 4 * windows + 9 * len(config.covariates) + 5 * ratios)
    most_cohorts = _MAX_COHORTS_OF_SEGMENTS if config.segments else MAX_COHORTS
    a_watched_moment = 16 * metrics * len(followed_pairs(arms)) + 5 * ratios * arms**2
    return Capacity(
        moments=int(np.clip(share // (4 * arms**2), 2, 14)),
        watched_moments=int(np.clip(share // a_watched_moment, 2, 7)),
        cohorts=int(np.clip(share // a_cohort, FEW_COHORTS / 2, most_cohorts)),
        segment_moments=int(np.clip(share // (4 * arms**2 * segments), 2, 8)),
    )
