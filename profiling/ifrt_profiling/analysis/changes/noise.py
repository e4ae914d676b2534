"""Tells a real difference between two series from their noise.

Requests that follow each other are alike: they share a queue, a cache and a noisy neighbour. So
each series is cut into a few blocks in order of time, and the noise is how much those differ.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ifrt_profiling.store.columns import Column

BLOCKS = 16
FEWEST = 8
"""With fewer values than this on a side, nothing is claimed."""
LIKELY = 0.55
"""The score from which a difference may explain a change that is certain by other evidence."""
HOST_JITTER_NS = 500_000
"""Added to times that include the host's, as a busy neighbour moves those by a good part of it."""

_NORMAL_LIMIT = 4.0  # standard errors, which chance passes once in 16,000 tries
_COUNT_LIMIT = 3.5  # the same for shares, which are tested far fewer times
_LEAST_RATIO = 1.05
_INCIDENT_RATIO, _INCIDENT_DEVIATIONS = 1.6, 3.0


class Shift(NamedTuple):
    """How a measure differs between two series.

    Attributes:
        log_ratio: Of after to before.
        score: The difference, as a multiple of the most that noise would give.
        is_incident: Whether some block of the higher series is far above all of the lower one.
    """

    before: float
    after: float
    log_ratio: float = 0.0
    score: float = 0.0
    is_incident: bool = False

    def direction(self, ratio: float, least_score: float = 1) -> int:
        """1 for a certain rise by at least `ratio`, -1 for such a fall, or 0."""
        is_clear = self.score >= least_score and abs(self.log_ratio) >= math.log(ratio)
        return int(math.copysign(is_clear, self.log_ratio))

    @property
    def is_likely(self) -> bool:
        is_large = abs(self.log_ratio) >= math.log(_LEAST_RATIO)
        return self.is_incident or (self.score >= LIKELY and is_large)


def of_means(
    before: Column, after: Column, per: tuple[Column, Column] | None = None, floor: float = 0
) -> Shift:
    """Compares the means, or with `per` the sums of the values over the sums of those.

    `floor` is added to each value, so that a rise from next to nothing is not a vast ratio.
    """
    whole, blocks = [], []
    for side, values in enumerate((before, after)):
        if len(values) < FEWEST:
            return Shift(0, 0)
        edges, lifted = _edges(len(values)), values + float(floor) + 1e-9
        divisors = np.ones(len(values)) if per is None else per[side] + float(floor) + 1e-9
        whole.append(float(lifted.sum() / divisors.sum()))
        blocks.append(np.log(np.add.reduceat(lifted, edges) / np.add.reduceat(divisors, edges)))
    return _shift(whole, blocks)


def of_measure(before: Column, after: Column, measure: Callable[[Column], float]) -> Shift:
    """Compares any positive measure, such as a percentile."""
    if min(len(before), len(after)) < FEWEST:
        return Shift(0, 0)
    sides = np.maximum(before, 1), np.maximum(after, 1)
    blocks = [np.log([*map(measure, np.split(side, _edges(len(side))[1:]))]) for side in sides]
    return _shift([float(measure(side)) for side in sides], blocks)


def of_shares(before: Column, after: Column) -> Shift:
    """Compares how often two series of booleans are true."""
    if min(len(before), len(after)) < FEWEST:
        return Shift(0, 0)
    shares = float(before.mean()), float(after.mean())
    if shares[0] == shares[1]:
        return Shift(*shares)
    counts = np.array([[side.sum(), len(side) - side.sum()] for side in (before, after)], float)
    by_chance = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    deviance = 2 * (counts * np.log(np.maximum(counts, 1e-9) / by_chance)).sum()
    # Failures come in bursts. The lower side shows how much more than chance that makes them vary.
    lower = before if shares[0] < shares[1] else after
    edges, share = _edges(len(lower)), min(shares)
    sizes = np.diff(edges, append=len(lower))
    misfit = (np.add.reduceat(lower.astype(float), edges) - share * sizes) ** 2
    burstiness = float((misfit / np.maximum(sizes * share * (1 - share), 1e-9)).mean())
    score = math.sqrt(max(deviance, 0) / max(burstiness, 1)) / _COUNT_LIMIT
    return Shift(*shares, math.log((shares[1] + 1e-9) / (shares[0] + 1e-9)), score)


def without_stalls(values: Column) -> Column:
    """Lowers the few highest to the next, as one stall or cold start can outweigh all the rest."""
    stalls = min(max(len(values) // 400, 3), len(values) // 16)
    lowered: Column = np.minimum(values, np.partition(values, -1 - stalls)[-1 - stalls])
    return lowered


def _edges(size: int) -> Column:
    blocks = min(size, BLOCKS)
    return np.arange(blocks) * size // blocks


def _shift(whole: list[float], blocks: list[Column]) -> Shift:
    """`blocks` has the logarithms of each side's measure, block by block."""
    log_ratio = math.log(whole[1] / whole[0])
    lower, higher = blocks if log_ratio > 0 else blocks[::-1]
    # A step or an incident within the higher side is part of the change, and must not count as its
    # noise. That side is held to be no noisier than the lower, unless neighbouring blocks differ.
    noise = _variance(lower)
    local = float(np.mean(np.diff(higher) ** 2)) / 2
    other_noise = min(_variance(higher), max(local, 2 * noise))
    error = math.sqrt(noise / len(lower) + other_noise / len(higher)) + 1e-9
    limit = _NORMAL_LIMIT * (1 + 5 / (len(lower) + len(higher) - 2))  # as Student's t widens
    score = max(float(higher.mean() - lower.mean()), 0) / error / limit
    margin = max(math.log(_INCIDENT_RATIO), _INCIDENT_DEVIATIONS * float(lower.std()))
    return Shift(whole[0], whole[1], log_ratio, score, bool(higher.max() > lower.max() + margin))


def _variance(blocks: Column) -> float:
    """That of a block, raised as far as neighbours are alike and so count for less than two."""
    centred = blocks - blocks.mean()
    alike = float(centred[1:] @ centred[:-1]) / (float(centred @ centred) + 1e-18)
    alike += (1 + 3 * alike) / len(blocks)  # by which that estimate falls short
    alike = min(max(alike, 0), 0.7)
    return float(blocks.var(ddof=1)) * (1 + alike) / (1 - alike)
