"""Finds who was in the way of many requests, in a time that grows no faster than their number."""

from collections.abc import Sequence

import numpy as np

from ifrt_profiling.analysis.causes import Causes, Holders, Rivalry
from ifrt_profiling.store.columns import Column, grouped

MAX_COMPARISONS = 1_500_000  # of a wait with a run

_LEAST_EACH, _AT_ONCE = 48, 250_000


def find_rivals(
    causes: Causes, requests: Column, by: str, rivalry: Rivalry
) -> tuple[Holders, Column]:
    """The holders, and for each request whether they are only some of the longest.

    In a backlog each request waits for thousands of runs. The first of `requests` are compared
    with all of those, and the rest with a few dozen.
    """
    effort = causes.effort(requests, rivalry)
    each = max(MAX_COMPARISONS // max(len(requests), 1), _LEAST_EACH)
    is_thinned = (effort > each) & (np.cumsum(effort * (effort > each)) > MAX_COMPARISONS)
    is_thinned[:1] = False
    halvings = np.ceil(np.log2(np.maximum(effort / each, 1))).astype(int) * is_thinned
    parts = [causes.holders(requests[:0], by, rivalry)]
    for halved, alike in grouped(halvings).items():
        alike = alike[effort[alike] > 0]
        for places in grouped(np.cumsum(effort[alike] >> halved) // _AT_ONCE).values():
            found = causes.holders(requests[alike[places]], by, rivalry, 2**halved)
            parts.append(found._replace(position=alike[places][found.position]))
    return joined(parts), is_thinned


def joined(parts: Sequence[Holders]) -> Holders:
    return Holders(*map(np.concatenate, zip(*parts, strict=True))).in_order()
