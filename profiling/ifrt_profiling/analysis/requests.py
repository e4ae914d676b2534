"""The questions about requests that ledgers and traces answer alike."""

import abc

import numpy as np

from ifrt_profiling.analysis.books import UNFINISHED, Books, RequestSummary
from ifrt_profiling.analysis.causes import Causes
from ifrt_profiling.analysis.explain import explain
from ifrt_profiling.analysis.explanation import Explanation
from ifrt_profiling.analysis.labels import Labels
from ifrt_profiling.analysis.summary import Summary, summaries
from ifrt_profiling.analysis.view import View
from ifrt_profiling.store import gaps
from ifrt_profiling.text import clock_text
from ifrt_py import InvalidArgumentError, NotFoundError, OptionValue


class Requests(abc.ABC):
    """A request is an `ifrt.request` block, or a call or a ticket outside any."""

    def requests(self) -> list[RequestSummary]:
        """All that have ended, in order of start."""
        books = self._books()
        return Causes(books).summaries(np.flatnonzero(books.state != UNFINISHED))

    def request(self, key: OptionValue) -> RequestSummary:
        """The latest with this key that has ended. Raises `NotFoundError` if there is none."""
        books = self._books()
        if books.state[latest := latest_with(View(books), key)] == UNFINISHED:
            raise NotFoundError(f"the request {key!r} has not ended; explain shows its time so far")
        return Causes(books).summaries(np.array([latest]))[0]

    def explain(self, key: OptionValue | None = None, by: str = "tenant") -> Explanation:
        """Where the time of that request went, or with no key, of the slowest request.

        `by` is the option that names tenants.
        """
        if not isinstance(by, str):
            raise InvalidArgumentError(f"by should name a custom option, got {by!r}")
        view = View(self._books())
        return explain(view.books, slowest(view) if key is None else latest_with(view, key), by)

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


def slowest(view: View) -> int:
    """Start-up work, and requests that have not ended, count only if there is nothing else."""
    if not len(candidates := view.served if len(view.served) else view.requests):
        raise NotFoundError(". ".join([view.absence(), *gaps.remarks(view.books.gaps)]))
    return int(candidates[np.argmax(view.books.latency[candidates])])


def latest_with(view: View, key: OptionValue | None) -> int:
    """The latest request with this key. One that has ended comes before one that has not."""
    books = view.books
    if not len(found := view.with_key(key)):
        absence = f"no request{view.conditions()} has the key {key!r}"
        if len(elsewhere := books.with_key(key)):
            absence += (
                f"; the latest with it began at {clock_text(int(books.start[elsewhere[-1]]))}"
            )
        raise NotFoundError(". ".join([absence, *gaps.remarks(books.gaps)]))
    ended = found[books.state[found] != UNFINISHED]
    return int((ended if len(ended) else found)[-1])


def typed_key(books: Books, text: str) -> OptionValue:
    """The key that someone means by `text`, which may be a number."""
    return next((v for v in Labels(books.codes).meanings(text) if len(books.with_key(v))), text)
