"""The questions about requests that ledgers and traces answer alike."""

import abc

import numpy as np

from ifrt_profiling.analysis.books import UNFINISHED, Books, RequestSummary
from ifrt_profiling.analysis.explanation import Explanation, explain
from ifrt_profiling.analysis.labels import Labels
from ifrt_profiling.store import file_marks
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

    def explain(self, key: OptionValue, by: str = "tenant") -> Explanation:
        """Where the time of that request went. `by` is the option that names tenants."""
        if not isinstance(by, str):
            raise InvalidArgumentError(f"by should name a custom option, got {by!r}")
        books = self._books()
        return explain(books, latest_with(books, key), by)

    @abc.abstractmethod
    def _books(self) -> Books: ...


def books_of(source: Requests) -> Books:
    """The requests of a ledger or a trace, as they stand."""
    return source._books()


def latest_with(books: Books, key: OptionValue | None) -> int:
    """The latest request with this key. One that has ended comes before one that has not."""
    if not len(found := books.with_key(key)):
        absence = f"no request has the key {key!r}"
        raise NotFoundError(". ".join([absence, *file_marks.remarks(books.gaps)]))
    ended = found[books.state[found] != UNFINISHED]
    return int((ended if len(ended) else found)[-1])


def typed_key(books: Books, text: str) -> OptionValue:
    """The key that someone means by `text`, which may be a number."""
    return next((v for v in Labels(books.codes).meanings(text) if len(books.with_key(v))), text)
