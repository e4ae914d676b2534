"""The requests that a report is about: those that began in a period, and have certain values."""

import functools
from collections.abc import Sequence

import attrs
import numpy as np

from ifrt_profiling.analysis import dimensions
from ifrt_profiling.analysis.books import STATES, Books
from ifrt_profiling.analysis.labels import NO_VALUE, Labels
from ifrt_profiling.analysis.moments import Moment
from ifrt_profiling.store.columns import NONE, Column
from ifrt_profiling.text import clock_text
from ifrt_py import InvalidArgumentError, OptionValue

FAILURES = "failures"
"""As an outcome to choose by, any but "ok"."""


@attrs.frozen(eq=False, slots=False)
class View:
    """The books stay whole, so that a request's bill and its blockers never depend on the view.

    Attributes:
        since_ns: Requests that began before this are left out.
        until_ns: So are those that began at it or later.
        where: Names and values, as they are typed. A request must have all of them.
    """

    books: Books
    since_ns: int | None = None
    until_ns: int | None = None
    where: Sequence[tuple[str, str]] = ()

    @classmethod
    def of(
        cls,
        books: Books,
        since: Moment | None,
        until: Moment | None,
        where: Sequence[tuple[str, str]] = (),
    ) -> "View":
        if not books.size:
            return cls(books)
        period = cls(books).period()
        since_ns, until_ns = (each.within(*period) if each else None for each in (since, until))
        if since_ns is not None and until_ns is not None and since_ns >= until_ns:
            raise InvalidArgumentError(
                f"since should come before until, got {clock_text(since_ns)} and "
                f"{clock_text(until_ns)}; swap them"
            )
        return cls(books, since_ns, until_ns, where)

    @functools.cached_property
    def has(self) -> Column:
        """For each request of the books, whether it is in the view."""
        found = np.ones(self.books.size, bool)
        if self.since_ns is not None:
            found &= self.books.start >= self.since_ns
        if self.until_ns is not None:
            found &= self.books.start < self.until_ns
        for name, typed in self.where:
            found &= self._has_value(name, typed)
        return found

    @property
    def requests(self) -> Column:
        return np.flatnonzero(self.has)

    @property
    def served(self) -> Column:
        """Those that are in counts and percentiles."""
        return np.flatnonzero(self.has & self.books.is_served)

    def with_key(self, key: OptionValue | None) -> Column:
        found = self.books.with_key(key)
        inside: Column = found[self.has[found]]
        return inside

    def period(self) -> tuple[int, int]:
        """When its first request began, and when the last ended. It must have one."""
        start = self.books.start[self.has]
        return int(start[0]), int((start + self.books.latency[self.has]).max())

    def conditions(self) -> str:
        """Words to follow "request", or nothing if it has them all."""
        values = " and ".join(f"{name}={typed}" for name, typed in self.where)
        bounds = {"since": self.since_ns, "before": self.until_ns}
        times = [f"{word} {clock_text(ns)}" for word, ns in bounds.items() if ns is not None]
        return f" with {values}" * bool(values) + f" {' and '.join(times)}" * bool(times)

    def absence(self) -> str:
        """What to say if it is empty."""
        if not self.books.size:
            return "no request was recorded"
        first, last = map(clock_text, View(self.books).period())
        return f"there is no request{self.conditions()}; the files go from {first} to {last}"

    def _has_value(self, name: str, typed: str) -> Column:
        books = self.books
        if name == "outcome" and dimensions.is_built_in(books, name):
            if typed == FAILURES:
                return books.is_failure
            if typed not in STATES:
                choices = ", ".join([*STATES, FAILURES])
                raise InvalidArgumentError(f"no outcome is {typed!r}; choose from {choices}")
        values = dimensions.values_of(books, name)
        if typed == NO_VALUE:
            lacks: Column = values == NONE
            return lacks
        if name not in dimensions.BUILT_IN and (values == NONE).all():
            names = ", ".join([*books.store.options.commonest(16), *dimensions.BUILT_IN])
            raise InvalidArgumentError(f"no request has the option {name!r}; choose from {names}")
        for code in map(books.codes.find, Labels(books.codes).meanings(typed)):
            if code is not None and (found := dimensions.has_value(books, name, code)).any():
                return found
        return np.zeros(books.size, bool)
