"""A cause of a change, and the pair of periods in which causes are sought."""

from collections.abc import Mapping

import attrs

from ifrt_profiling.analysis.changes.period import Period
from ifrt_profiling.analysis.wording import shortened


@attrs.frozen
class Cause:
    """One reason for a difference between two periods.

    Attributes:
        kind: `"executable"`, `"op"`, a part such as `"host"`, `"compile"` or `"waiting"`,
            `"inputs"`, `"mix"`, `"traffic"`, `"another version"`, `"another host"` or `"failures"`.
        name: The executable, op, line, version, host, value or error that it is about, or "".
        ns: About how much it added to the mean latency, with the waiting that it caused.
        is_same_work: Whether the same work took another time, rather than the work being other.
        scope: The route, tenant, host or executable to which it is confined, if it is.
        text: Its sentences.
    """

    kind: str
    name: str
    ns: int
    is_same_work: bool
    scope: Mapping[str, str]
    text: str


@attrs.define
class Finding:
    """What may become a `Cause`.

    Attributes:
        is_clear: Whether it is a change by itself, even where the overall figures hide it.
        is_likely: Whether it may explain a change that other evidence shows.
        is_incident: Whether it was strong for only a part of the period.
        load: By what share it raised the device's work, which makes others wait.
        waiting_ns: The waiting that has been put down to it for that reason.
        is_contention: Whether it is only an effect of more load, if anything else raised that.
        is_confined: Whether the same executable kept its speed for other routes, tenants or hosts.
    """

    kind: str
    name: str
    ns: float
    text: str
    is_clear: bool
    is_likely: bool
    is_same_work: bool
    scope: Mapping[str, str] = attrs.Factory(dict)
    is_incident: bool = False
    load: float = 0
    waiting_ns: float = 0
    is_contention: bool = False
    is_confined: bool = False

    @property
    def total_ns(self) -> float:
        return self.ns + self.waiting_ns


@attrs.frozen
class Pair:
    """`ratio` is the least factor that counts as a change."""

    before: Period
    after: Period
    ratio: float

    def name(self, code: int) -> str:
        return shortened(self.after.names[code] or "(no name)")

    def scope(self, values: Mapping[str, int]) -> dict[str, str]:
        """From the names and codes of columns, to what a user calls them."""
        return {
            self.after.by if column == "tenant" else column: self.after.names[code]
            for column, code in values.items()
        }

    def words(self, values: Mapping[str, int]) -> str:
        return ", ".join(f"{name} {shortened(text)}" for name, text in self.scope(values).items())

    @property
    def running_ns(self) -> float:
        """For how long a request's executions ran before, on average."""
        return max(float(self.before.runs["ns"].sum()) / max(len(self.before.examined), 1), 1)
