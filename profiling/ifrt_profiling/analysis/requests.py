"""The questions about requests that ledgers and traces answer alike."""

import abc

import numpy as np

from ifrt_profiling.analysis.books import UNFINISHED, Books, RequestSummary
from ifrt_profiling.analysis.explain import explain
from ifrt_profiling.analysis.explanation import Explanation
from ifrt_profiling.analysis.labels import Labels
from ifrt_profiling.analysis.summary import Summary, summaries
from ifrt_profiling.store import gaps
from ifrt_py import InvalidArgumentError, NotFoundError, OptionValue


class Requests(abc.ABC):
    """A request is an `ifrt.request` block, or a call or a ticket outside any."""

    def requests(self) -> list[RequestSummary]:
        """All that have ended, in order of start."""
        books = self._books()
        return list(map(books.summary, np.flatnonzero(books.state != UNFINISHED).tolist()))

    def request(self, key: OptionValue) -> RequestSummary:
        """The latest with this key that has ended. Raises `NotFoundError` if there is none."""
        books = self._books()
        if books.state[latest := latest_with(books, key)] == UNFINISHED:
            raise NotFoundError(f"the request {key!r} has not ended; explain shows its time so far")
        return books.summary(latest)

    def explain(self, key: OptionValue | None = None, by: str = "tenant") -> Explanation:
        """Where the time of that request went, or with no key, of the slowest request.

        `by` is the option that names tenants.
        """
        if not isinstance(by, str):
            raise InvalidArgumentError(f"by should name a custom option, got {by!r}")
        books = self._books()
        return explain(books, slowest(books) if key is None else latest_with(books, key), by)

    def summary(
        self, by: str = "tenant", of: str = "device_ns"
    ) -> dict[OptionValue | None, Summary]:
        """A `Summary` of the records for each value of the custom option `by`, the largest first.

        Records without that option are under None. `of` is `"device_ns"` (what a group cost),
        `"total_ns"` (how long it waited for answers), `"run_ns"`, `"queue_ns"` or `"dispatch_ns"`.
        """
        books = self._books()
        return summaries(books.store, by, of, books.billed)

    @abc.abstractmethod
    def _books(self) -> Books: ...


def slowest(books: Books) -> int:
    """Start-up work, and requests that have not ended, count only if there is nothing else."""
    if not books.size:
        raise NotFoundError(". ".join(["no request was recorded", *gaps.remarks(books.gaps)]))
    candidates = np.flatnonzero(books.is_served) if books.is_served.any() else np.arange(books.size)
    return int(candidates[np.argmax(books.latency[candidates])])


def latest_with(books: Books, key: OptionValue | None) -> int:
    """The latest request with this key. One that has ended comes before one that has not."""
    if not len(found := books.with_key(key)):
        absence = f"no request has the key {key!r}"
        raise NotFoundError(". ".join([absence, *gaps.remarks(books.gaps)]))
    ended = found[books.state[found] != UNFINISHED]
    return int((ended if len(ended) else found)[-1])


def typed_key(books: Books, text: str) -> OptionValue:
    """The key that someone means by `text`, which may be a number."""
    return next((v for v in Labels(books.codes).meanings(text) if len(books.with_key(v))), text)
