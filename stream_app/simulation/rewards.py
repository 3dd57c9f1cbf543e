"""Reward distributions that draw a tally's sums directly, so that cost does not grow with the units."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from scipy.special import ndtr

from stream_app.errors import ArmstreamError
from stream_app.stats.arrays import Floats, Ints
from stream_app.stats.evidence import Scale


class Rewards(Protocol):
    @property
    def greatest_mean(self) -> float: ...

    def variance(self, means: Floats) -> Floats:
        """Of one reward."""

    def scale(self, least_mean: float, greatest_mean: float) -> Scale:
        """The metric's range. Refuses means that this distribution cannot have."""

    def draw(self, rng: np.random.Generator, counts: Ints, means: Floats) -> tuple[Floats, Floats]:
        """The sum and the sum of squares of `counts` rewards."""


@dataclass(frozen=True)
class Bernoulli:
    """Conversions. An arm's mean is its conversion rate."""

    greatest_mean = 1.0

    def variance(self, means: Floats) -> Floats:
        return means * (1 - means)

    def scale(self, least_mean: float, greatest_mean: float) -> Scale:
        _check_means(least_mean, greatest_mean, self.greatest_mean)
        return Scale()

    def draw(self, rng: np.random.Generator, counts: Ints, means: Floats) -> tuple[Floats, Floats]:
        conversions = rng.binomial(counts, means).astype(np.float64)
        return conversions, conversions


@dataclass(frozen=True)
class Gaussian:
    """Normal rewards. The metric's range reaches six standard deviations past the extreme means."""

    deviation: float | Floats = 1.0
    greatest_mean = np.inf

    def variance(self, means: Floats) -> Floats:
        return np.zeros_like(means) + self.deviation**2

    def scale(self, least_mean: float, greatest_mean: float) -> Scale:
        if not 1e-12 <= np.min(self.deviation) <= np.max(self.deviation) <= 1e12:
            raise ArmstreamError(f"deviation is {self.deviation}; it must be from 1e-12 to 1e12")
        reach = 6 * float(np.max(self.deviation))
        return Scale(min(least_mean - reach, 0), max(greatest_mean + reach, 0))

    def draw(self, rng: np.random.Generator, counts: Ints, means: Floats) -> tuple[Floats, Floats]:
        sums = rng.normal(counts * means, np.sqrt(counts) * self.deviation)
        spread = 2 * rng.standard_gamma(np.maximum(counts - 1, 0) / 2) * self.deviation**2
        return sums, sums**2 / np.maximum(counts, 1) + spread


@dataclass(frozen=True)
class Revenue:
    """Most units buy nothing; orders are log-normal (sigma 1) on 12 price points, the last being the cap.

    An arm's mean is its revenue per unit, and arms differ in how often they sell.
    """

    median_order: float = 30.0
    cap: float = 500.0

    @property
    def greatest_mean(self) -> float:
        prices, chances = self._orders
        return float(prices @ chances)

    def variance(self, means: Floats) -> Floats:
        prices, chances = self._orders
        return means * (float(prices**2 @ chances) / self.greatest_mean - means)

    def scale(self, least_mean: float, greatest_mean: float) -> Scale:
        if not 1e-12 <= self.median_order < self.cap <= 1e12:
            raise ArmstreamError(
                f"median_order is {self.median_order} and cap is {self.cap}; "
                "they must satisfy 0 < median_order < cap <= 1e12"
            )
        _check_means(least_mean, greatest_mean, self.greatest_mean)
        return Scale(0, self.cap)

    def draw(self, rng: np.random.Generator, counts: Ints, means: Floats) -> tuple[Floats, Floats]:
        prices, chances = self._orders
        orders = rng.multinomial(rng.binomial(counts, means / self.greatest_mean), chances)
        return orders @ prices, orders @ prices**2

    @cached_property
    def _orders(self) -> tuple[Floats, Floats]:
        logs = np.linspace(-2.5, np.log(self.cap / self.median_order), 12)
        below = ndtr((logs[1:] + logs[:-1]) / 2)
        return np.minimum(self.median_order * np.exp(logs), self.cap), np.diff(below, prepend=0, append=1)


def _check_means(least: float, greatest: float, bound: float) -> None:
    if least < 0 or greatest > bound:
        raise ArmstreamError(
            f"means run from {least:g} to {greatest:g}, drift included; they must be from 0 to {bound:g}"
        )
