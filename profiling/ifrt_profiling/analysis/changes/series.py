"""Finds where the level of one series of values steps up or down."""

import math
from typing import Literal, NamedTuple

import numpy as np

from ifrt_profiling.store.columns import Column

SHORTEST = 16
"""The fewest values on each side of a step."""

_BINS, _NOISE_BLOCKS = 128, 24
_LEAST_LOG_RATIO = math.log(1.3)  # somewhere in a long period, any machine drifts by less


class Cut(NamedTuple):
    """`score` is the height of the step in standard errors."""

    score: float
    at_ns: int


class Series(NamedTuple):
    """Values in order of `start`.

    Attributes:
        kind: How they vary by chance: as the logarithms of times do, as events that happen or do
            not, or as the gaps between arrivals.
        least_share: Of the values, on each side of a step.
    """

    start: Column
    values: Column
    kind: Literal["logarithms", "events", "gaps"] = "logarithms"
    least_share: float = 0
    least_score: float = 5.0  # thousands of stretches are tried

    def cut(self, since_ns: int, until_ns: int) -> Cut | None:
        """The clearer end of the stretch that differs the most from the rest of that period."""
        low, high = np.searchsorted(self.start, [since_ns, until_ns])
        start, values = self.start[low:high], self.values[low:high]
        shortest = max(SHORTEST, int(self.least_share * len(self.start)))
        if (size := len(values)) < 2 * shortest or values.min() == values.max():
            return None
        sums = np.append(0, np.cumsum(values, dtype=float))
        edges = np.linspace(0, size, min(_BINS, size // shortest) + 1).astype(int)
        begins, ends = (edges[each] for each in np.triu_indices(len(edges), 1))
        stretch = np.argmax(self._gain(sums[ends] - sums[begins], ends - begins, sums[-1], size))
        noise, found = self._noise(values, sums), []
        for begin, end in {(0, ends[stretch]), (begins[stretch], size)}:
            own = sums[begin : end + 1] - sums[begin]
            place, score = self._split(own, shortest, noise)
            if score >= self.least_score:
                last, first = start[begin + place - 1 : begin + place + 1].tolist()
                found.append(Cut(score, (last + first + 1) // 2))
        # Requests that began at one moment cannot be told apart by their time.
        return max((cut for cut in found if cut.at_ns > start[0]), default=None)

    def _split(self, sums: Column, shortest: int, noise: float) -> tuple[int, float]:
        """From running sums, the place of one step and its score."""
        size = len(sums) - 1
        if not len(left := np.arange(shortest, size - shortest + 1)):
            return 0, 0.0
        gains = self._gain(sums[left], left, sums[-1], size) / noise
        # The middle of the likely places is nearer, on average, than the likeliest.
        likelihoods = np.cumsum(np.exp(gains - gains.max()))
        place = int(left[np.searchsorted(likelihoods, likelihoods[-1] / 2)])
        means = sums[place] / place, (sums[-1] - sums[place]) / (size - place)
        levels = means if self.kind == "logarithms" else np.log(np.add(means, 1e-9))
        is_high = abs(levels[1] - levels[0]) >= _LEAST_LOG_RATIO
        return place, math.sqrt(2 * max(gains.max(), 0)) * is_high

    def _gain(self, part: Column, count: Column, whole: float, size: int) -> Column:
        """By how much the log-likelihood grows if `count` values have a mean of their own."""
        apart = self._fit(part, count) + self._fit(whole - part, size - count)
        gain: Column = apart - self._fit(np.array(whole), np.array(size))
        return gain

    def _fit(self, total: Column, count: Column) -> Column:
        mean = total / np.maximum(count, 1)
        fit: Column
        if self.kind == "logarithms":
            fit = total * mean / 2
        elif self.kind == "gaps":
            fit = -count * np.log(np.maximum(mean, 1e-9))
        else:
            fit = total * np.log(mean + 1e-12) + (count - total) * np.log(1 - mean + 1e-12)
        return fit

    def _noise(self, values: Column, sums: Column) -> float:
        """What to divide gains by. It grows as far as blocks differ by more than chance."""
        length = max(len(values) // _NOISE_BLOCKS, 1)
        means = np.diff(sums[::length]) / length
        # The median ignores the few steps. For normal noise it is 0.954 standard deviations.
        in_blocks = length * (float(np.median(np.abs(np.diff(means)))) / 0.954) ** 2
        variance = max(in_blocks, float(np.var(np.diff(values.astype(float)))) / 2, 1e-12)
        mean = float(sums[-1]) / len(values)
        if self.kind == "events":
            return max(variance / (mean * (1 - mean)), 1)
        return variance / mean**2 if self.kind == "gaps" else variance
