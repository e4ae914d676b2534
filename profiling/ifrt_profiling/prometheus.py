"""Histograms and counters of requests and executions, through Prometheus's Python client."""

import contextlib
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ifrt_profiling.collect.checks import check_client, option_names
from ifrt_profiling.collect.exporter import Exporter, encodable
from ifrt_profiling.extras import MissingExtraError
from ifrt_profiling.text import option_text
from ifrt_py import Client, ExecutionRecord, FailedPreconditionError, InvalidArgumentError
from ifrt_py.backend import device_label
from ifrt_py.extend import OUTCOMES, STARTUP_KEY, RequestEnd, open_clients
from ifrt_py.extend.helpers import checks

try:
    from prometheus_client import REGISTRY, CollectorRegistry, Counter, Histogram
    from prometheus_client.core import GaugeMetricFamily
except ImportError as error:
    raise MissingExtraError("prometheus") from error

OVERFLOW = "__other__"
MAX_LABEL_LENGTH = 128
MAX_SERIES = 20_000
MAX_DEVICES = 64

_BUCKETS = tuple(float(f"{step}e{power}") for power in range(-5, 2) for step in (1, 2.5, 5))
# A histogram has a series for each bucket and four more; a counter has two.
_SERIES_OF_A_SET = 4 * (len(_BUCKETS) + 4) + 2 * (3 + len(OUTCOMES))
# The scraper adds these itself, and by default stores ours under these names.
_SCRAPERS = {"job": "exported_job", "instance": "exported_instance"}
_MEMORY = {"bytes_in_use": "used", "peak_bytes_in_use": "peak", "bytes_limit": "limit"}
_PARTS = {
    "dispatch": "Time on the host, checking and launching.",
    "queue": "Time spent waiting for the device.",
    "run": "Time on the device. A member of a batch counts its share.",
}


class _Memory:
    """Gauges that ask the devices at each scrape."""

    def __init__(self, client: Client | None) -> None:
        self._client = client

    def collect(self) -> Iterator[GaugeMetricFamily]:
        stats: dict[str, Mapping[str, int]] = {}
        for client in open_clients() if self._client is None else [self._client.runtime]:
            with contextlib.suppress(FailedPreconditionError):  # the client is closed
                stats |= {device_label(d): own for d, own in client.memory_stats().items() if own}
        for figure, name in _MEMORY.items():
            text = f"The device's {figure.replace('_', ' ')}."
            gauge = GaugeMetricFamily(f"ifrt_memory_{name}_bytes", text, labels=["device"])
            for device in [device for device in stats if figure in stats[device]][:MAX_DEVICES]:
                gauge.add_metric([device], stats[device][figure])
            yield from [gauge] * bool(gauge.samples)


class PrometheusExporter(Exporter):
    """Keeps the `ifrt_*` metrics, labelled by the executable's name and the options that you list.

    Args:
        client: The client to watch. By default, every client of the process.
        labels: The custom options to label by. Characters that a label cannot have become `_`.
        max_label_values: How many values each label may take. Later ones, and any past 20,000
            series in all, count under `__other__`.
        registry: By default, the global one. `close` takes the metrics out of it.
    """

    def __init__(
        self,
        client: Client | None = None,
        labels: Iterable[str] = (),
        *,
        max_label_values: int = 100,
        registry: CollectorRegistry | None = None,
    ) -> None:
        max_label_values = checks.integer("max_label_values", max_label_values, 1)
        check_client(client)
        self._options = option_names("labels", labels)
        names = [
            "executable",
            *(re.sub(r"\W|^(?=\d)", "_", n, flags=re.ASCII) for n in self._options),
        ]
        names = [_SCRAPERS.get(name, name) for name in names]
        if len({*names, "le", "counter"}) < len(names) + 2 or any(
            n.startswith("__") for n in names
        ):
            raise InvalidArgumentError(
                f"the labels {names[1:]} clash with each other or with 'executable', 'counter', "
                "'le' or Prometheus's own '__' names; rename the options"
            )
        self._max_label_values = max_label_values
        # For each label, the values so far as they are shown, with a hash of the whole.
        self._values: dict[str, dict[str, int]] = {name: {} for name in [*names, "counter"]}
        self._label_sets: set[tuple[str, ...]] = set()
        self._room = MAX_SERIES - _SERIES_OF_A_SET - 6  # less the overflow's, and the unlabelled
        self._room -= len(_MEMORY) * MAX_DEVICES

        def counter(name: str, text: str, labelled: Sequence[str] = ()) -> Counter:
            return Counter(f"ifrt_{name}", text, labelled, registry=None)

        self._seconds = {
            part: Histogram(f"ifrt_{part}_seconds", text, names, buckets=_BUCKETS, registry=None)
            for part, text in _PARTS.items()
        }
        self._latency = Histogram(
            "ifrt_request_seconds", "Requests' latency.", names, buckets=_BUCKETS, registry=None
        )
        outcome = "outcome"
        while outcome in names:
            outcome = f"ifrt_{outcome}"
        self._requests = counter(
            "requests", "Requests, by what their callers saw.", [*names, outcome]
        )
        self._failures = counter("errors", "Requests with any outcome but ok.", names)
        self._executions = counter("executions", "Executions, once for each member.", names)
        self._device = counter("device_seconds", "Device time. Each moment counts once.", names)
        self._reported = counter(
            "reported", "What backends and kernels counted.", [*names, "counter"]
        )
        self._overflows = counter("label_overflows", f"Label values that became {OVERFLOW}.")
        self._missed = counter("dropped_records", "Records that this exporter missed.")
        self._missed_so_far = 0
        metrics: list[Any] = [
            _Memory(client),
            *self._seconds.values(),
            self._executions,
            self._failures,
        ]
        metrics += [self._latency, self._requests, self._device]
        metrics += [self._reported, self._overflows, self._missed]

        registry = REGISTRY if registry is None else registry
        # A metric that stayed behind after a failure would stand in the way of the next exporter.
        with contextlib.ExitStack() as registered:
            try:
                for metric in metrics:
                    registry.register(metric)
                    registered.callback(registry.unregister, metric)
            except ValueError as error:
                raise FailedPreconditionError(
                    "the registry has ifrt_* metrics already; close the other exporter, "
                    "or pass a registry of its own"
                ) from error
            self._start(client)
            self._registered = registered.pop_all()

    def close(self) -> None:
        super().close()
        self._registered.close()

    def _export_records(self, records: Sequence[ExecutionRecord], device_ns: Sequence[int]) -> None:
        for record, billed in zip(records, device_ns, strict=True):
            self._count_record(record, billed)
        self._count_missed()

    def _export_end(self, end: RequestEnd) -> None:
        if STARTUP_KEY not in end.custom_options:
            self._count_request(self._labels(end), end.outcome, end.latency_ns)
        self._count_missed()

    def _count_missed(self) -> None:
        if (missed := self.dropped) > self._missed_so_far:
            self._missed.inc(missed - self._missed_so_far)
            self._missed_so_far = missed

    def _count_record(self, record: ExecutionRecord, billed: int) -> None:
        labels = self._labels(record)
        self._executions.labels(*labels).inc()
        self._device.labels(*labels).inc(billed / 1e9)
        for name, amount in record.counters.items():
            # Prometheus's counters only rise, so one that is infinite stays so.
            if 0 <= amount <= sys.float_info.max:
                self._reported.labels(*self._admitted((*labels, name), 2)).inc(amount)
        if STARTUP_KEY in record.custom_options:
            return
        for part in _PARTS if record.execution_id is not None else ("queue",):
            self._seconds[part].labels(*labels).observe(getattr(record, f"{part}_ns") / 1e9)
        if record.request_id is None:
            self._count_request(labels, record.outcome, record.total_ns)

    def _count_request(self, labels: tuple[str, ...], outcome: str, latency_ns: int) -> None:
        self._requests.labels(*labels, outcome).inc()
        self._failures.labels(*labels).inc(outcome != "ok")
        self._latency.labels(*labels).observe(latency_ns / 1e9)

    def _labels(self, event: ExecutionRecord | RequestEnd) -> tuple[str, ...]:
        given = (option_text(event.custom_options.get(name, "")) for name in self._options)
        return self._admitted((event.executable, *given), _SERIES_OF_A_SET)

    def _admitted(self, labels: tuple[str, ...], series: int) -> tuple[str, ...]:
        if labels in self._label_sets:
            return labels
        capped = tuple(map(self._capped, self._values.values(), labels))
        if capped not in self._label_sets:
            if series > self._room:
                self._overflows.inc()
                return (OVERFLOW,) * len(labels)
            self._room -= series
            self._label_sets.add(capped)
        return capped

    def _capped(self, seen: dict[str, int], value: str) -> str:
        """A value that is cut to look like an earlier one must not count as that."""
        shown = encodable(value)[:MAX_LABEL_LENGTH]
        if shown != OVERFLOW and len(seen) < self._max_label_values:
            seen.setdefault(shown, hash(value))
        if shown == OVERFLOW or seen.get(shown) == hash(value):
            return shown
        self._overflows.inc()
        return OVERFLOW
