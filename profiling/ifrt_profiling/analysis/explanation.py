"""Why one request took as long as it did."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs

from ifrt_profiling.analysis.books import RequestSummary
from ifrt_profiling.analysis.host_causes import HostCause
from ifrt_profiling.analysis.request_ops import OpTotal
from ifrt_profiling.analysis.run_causes import RunCause
from ifrt_profiling.text import identity
from ifrt_py import PROFILING_KEY, CustomOptions, OptionValue


@attrs.frozen
class Holder:
    """Another request, or all with its key, that had the device for `ns` meanwhile.

    Work without a key is added up by its `executable`. `waiting_ns` is the part of `ns` in which
    the request waited; for the rest, the two ran side by side. `process` names another process.
    """

    custom_options: CustomOptions
    ns: int
    executable: str
    waiting_ns: int = 0
    process: str | None = None

    @property
    def key(self) -> OptionValue | None:
        return self.custom_options.get(PROFILING_KEY)


@attrs.frozen(repr=False)
class Explanation:
    """Where one request's time went. It prints as a few sentences.

    Attributes:
        request: Its summary.
        parts: Nanoseconds by cause, the longest first, which add up to its latency: `"host"`,
            `"compile"`, `"waiting"`, `"running"`, `"nested"` for blocks inside it, `"wire"` for
            the way to a server and back, and `"unrecorded"` if records are missing.
        waited_behind: What in its process had its device while it waited or ran, the longest
            first. Each has `key`, `custom_options`, `ns` and `waiting_ns`.
        slow_ops: If it was sampled, its ops that were slower than in other samples of their
            executable. Each has `source`, `location`, `ns` and `usual_ns`.
        compile_causes: For each jitted function that it made compile, what was new about the call.
        stalled_behind: The requests whose prompts were read while its stream waited for a token.
        ran_beside: What other processes ran on the same physical device while it ran.
        held_ns: The part of its waiting that came before a launch, as in a queue.
        idle_ns: The part of its waiting in which its process ran nothing on its device.
        process: Which process served it, on which host, or None if the files do not say.
        host_causes: The parts of `"host"`, the longest first. Each has `cause`, `ns` and
            `location`.
        run_causes: Why it ran for longer than usual. Each has `cause` and `ns`.
        compiled_by: The requests whose compiles it waited for.
    """

    request: RequestSummary
    parts: Mapping[str, int]
    waited_behind: Sequence[Holder]
    slow_ops: Sequence[OpTotal]
    compile_causes: Sequence[str]
    stalled_behind: Sequence[Holder]
    ran_beside: Sequence[Holder]
    held_ns: int
    idle_ns: int
    process: str | None
    host_causes: Sequence[HostCause]
    run_causes: Sequence[RunCause]
    compiled_by: Sequence[Holder]
    _text: str

    def __repr__(self) -> str:
        return self._text


def by_option(holders: Iterable[Holder], by: str) -> list[tuple[OptionValue | None, int]]:
    """Their nanoseconds for each value of the option `by`, the longest first."""
    values, sums = {}, collections.Counter[str]()
    for holder in holders:
        value = holder.custom_options.get(by)
        values[identity(value)] = value
        sums[identity(value)] += holder.ns
    return [(values[name], ns) for name, ns in sums.most_common()]


def to_json(why: Explanation, by: str) -> dict[str, Any]:
    """What `ifrt explain --json` prints."""
    return {
        "key": why.request.key,
        **attrs.asdict(why.request),
        "parts": dict(why.parts),
        "waited_behind": [{"key": each.key, **attrs.asdict(each)} for each in why.waited_behind],
        "waited_behind_by": {
            by: [{"value": value, "ns": ns} for value, ns in by_option(why.waited_behind, by)]
        },
        "stalled_behind": [{"key": each.key, **attrs.asdict(each)} for each in why.stalled_behind],
        "ran_beside": [{"key": each.key, **attrs.asdict(each)} for each in why.ran_beside],
        "held_ns": why.held_ns,
        "idle_ns": why.idle_ns,
        "process": why.process,
        "compile_causes": why.compile_causes,
        "compiled_by": [{"key": each.key, **attrs.asdict(each)} for each in why.compiled_by],
        "host_causes": list(map(attrs.asdict, why.host_causes)),
        "run_causes": list(map(attrs.asdict, why.run_causes)),
        "slow_ops": list(map(attrs.asdict, why.slow_ops)),
    }
