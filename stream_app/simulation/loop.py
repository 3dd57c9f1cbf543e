"""The one loop of every simulation: units enter, their outcomes come, and their windows close."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stream_app.simulation.covariate import extras_of
from stream_app.simulation.driver import Batch, Driver, Standing
from stream_app.simulation.rewards import Bernoulli
from stream_app.simulation.world import World
from stream_app.stats.arrays import Floats, Ints, ratio


class Step(NamedTuple):
    """As things stand at its end. Any segments are an axis before that of the arms."""

    units: Ints  # assigned so far
    end_ms: int
    closed_ms: int  # the units drawn before this have closed
    propensities: Floats  # that this step was drawn with
    counts: Ints
    means: Floats  # true in this step
    standing: Standing


@dataclass
class _Open:
    """Each unit has a delay, and its reward is drawn when that has passed."""

    step: int
    batch: Batch
    means: Floats
    hidden: Ints  # the units whose delay has not passed
    share_seen: Floats | float = 0.0
    totals: Floats | float = 0.0  # what `_draw` gave for the others


def play(
    world: World,
    driver: Driver,
    rng: np.random.Generator,
    on_close: Callable[[Floats], None] = lambda means: None,
) -> Iterator[Step]:
    """`on_close` is told the true means of the units that the learner has just folded."""
    waiting: deque[_Open] = deque()
    assigned, closed = np.zeros_like(world.units), 0
    for step in range(world.epochs):
        due, now_ms = world.units_by(step), world.end_ms(step)
        propensities, means = driver.propensities, world.means_at(step)
        units = due - assigned
        if world.segments:
            units = rng.multinomial(units, world.segments.shares, len(propensities))
        counts = rng.multinomial(units, propensities)
        assigned, closed = due, max(closed, world.closed_by(step))
        if counts.any():
            batch = driver.enter(Batch(world.end_ms(step - 1), now_ms, propensities, counts.astype(float)))
            waiting.append(_Open(step, batch, means, counts))
        while waiting and waiting[0].step < closed:
            oldest = waiting.popleft()
            last = _draw(world, rng, oldest.hidden, oldest.means)
            driver.sight(oldest.batch, *last[:2])
            totals, batch = oldest.totals + last, oldest.batch
            if world.flag:
                batch = batch._replace(extras=extras_of(batch.counts, *totals[[0, 2, 3], ..., 0, :]))
            driver.close(batch, totals[0], totals[1], now_ms)
            on_close(oldest.means)
        if waiting and driver.sees_open_windows:
            _reveal(world, driver, rng, list(waiting), step)
        standing = driver.settle(now_ms)
        yield Step(due, now_ms, world.end_ms(closed - 1), propensities, counts, means, standing)


def _reveal(world: World, driver: Driver, rng: np.random.Generator, waiting: list[_Open], step: int) -> None:
    """Shows the learner the outcomes of open units that came during this step."""
    shares = world.shares_seen(np.array([each.step for each in waiting]), step)
    if shares is None:
        return
    before = np.array([each.share_seen + np.zeros(shares.shape[-1]) for each in waiting])
    chances = np.clip(ratio(shares - before, 1 - before), 0, 1)
    hidden = np.array([each.hidden for each in waiting])
    counts = rng.binomial(hidden, np.expand_dims(chances, tuple(range(1, hidden.ndim - 1))))
    drawn = _draw(world, rng, counts, np.array([each.means for each in waiting])[:, None])
    for index, each in enumerate(waiting):
        each.hidden, each.share_seen = each.hidden - counts[index], shares[index]
        each.totals = each.totals + drawn[:, index]
        driver.sight(each.batch, *drawn[:2, index])


def _draw(world: World, rng: np.random.Generator, counts: Ints, means: Floats) -> Floats:
    """[2, ..., M, K]: the sums and the squares. With a covariate, two more follow for the first metric."""
    metrics = [(world.flag or world.rewards).draw(rng, counts, means)]
    if world.watched is not None:
        watched = Bernoulli().draw(rng, counts, world.watched)
        metrics.append((*watched, *np.zeros_like(metrics[0][2:])))
    return np.stack(metrics, axis=-2)
