"""The ledger of a made-up service, with noise, in which a regression can be planted.

The service has one device, three routes and five tenants. Its noise is that of a real one: each
time varies, the whole machine drifts and differs from day to day, and now and then it stalls.
"""

import math
import random
from collections.abc import Iterator
from pathlib import Path

import attrs

import ifrt_profiling
from ifrt_profiling.analysis.changes.finding import Cause
from ifrt_profiling.store import ledger_lines, schema
from ifrt_profiling.store.store import Store

MS = 10**6
EPOCH = 1_800_000_000 * 10**9  # 2027-01-15 08:00:00

ROUTES = {"/embed": ("embed",), "/search": ("embed", "rank"), "/classify": ("classify",)}
TENANTS = {"acme": 40, "globex": 25, "initech": 20, "hooli": 10, "umbrella": 5}
KINDS = (
    *("executable", "op", "host line", "compile", "route", "tenant", "larger inputs"),
    *("more traffic", "mix", "version", "host", "batch window", "failures"),
)

_RUN_MS = {"embed": 2.0, "rank": 9.0, "classify": 1.5}  # for 32 tokens
_OPS = {"attention/dot": 0.3, "mlp/dot": 0.5, "norm/reduce": 0.2}
_TOKENS = {16: 3, 32: 4, 64: 2}
_HOST_MS = 2.0
_MEAN_RUN_MS = 4.0


@attrs.frozen
class Regression:
    """`target` is the executable, route or tenant that it hits, for the kinds that hit one."""

    kind: str
    factor: float = 2.0
    target: str = ""

    @classmethod
    def drawn(cls, kind: str, chance: random.Random) -> "Regression":
        targets = {"executable": _RUN_MS, "op": _RUN_MS, "route": ROUTES, "tenant": TENANTS}
        most = 2.0 if kind == "more traffic" else 3.0
        return cls(kind, chance.uniform(1.5, most), chance.choice([*targets.get(kind, [""])]))

    def is_named_by(self, cause: Cause) -> bool:
        found, scope = (cause.kind, cause.name), cause.scope
        return {
            "executable": found == ("executable", self.target),
            "op": found == ("op", "mlp/dot") and scope["executable"] == self.target,
            "host line": found == ("host", "app.py:31"),
            "compile": found == ("compile", "embed"),
            "route": cause.is_same_work and scope.get("route") == self.target,
            "tenant": cause.is_same_work and scope.get("tenant") == self.target,
            "larger inputs": cause.kind == "inputs",
            "more traffic": cause.kind == "traffic",
            "mix": found == ("mix", "/search"),
            "version": found == ("another version", "jax"),
            "host": found == ("another host", "node-2"),
            "batch window": cause.kind == "waiting" and "idle" in cause.text,
            "failures": found == ("failures", "ExecutionError"),
        }[self.kind]


@attrs.frozen
class Service:
    """`busy` is the device's utilisation before any regression, and `spread` each time's noise."""

    requests: int = 2000
    busy: float = 0.3
    spread: float = 0.25

    def events(
        self, seed: int, regression: Regression | None = None, after: float = 0.0
    ) -> list[schema.Stored]:
        """The regression comes after that share of the requests."""
        return list(_Day(self, seed, regression, int(after * self.requests)).events())

    def trace(
        self, seed: int, regression: Regression | None = None, after: float = 0.0
    ) -> ifrt_profiling.Trace:
        store = Store()
        store.add(self.events(seed, regression, after))
        return ifrt_profiling.Trace(store.finish())

    def write(
        self, path: Path, seed: int, regression: Regression | None = None, after: float = 0.0
    ) -> Path:
        path.write_bytes(b"".join(map(ledger_lines.line_of, self.events(seed, regression, after))))
        return path


class _Day:
    def __init__(self, service: Service, seed: int, regression: Regression | None, at: int) -> None:
        self._service, self._chance = service, random.Random(seed)
        self._regression, self._at, self._first_id = regression or Regression(""), at, seed << 24
        self._level, self._drift = self._chance.uniform(-0.04, 0.04), 0.0
        self._number = self._records = self._free = 0

    def events(self) -> Iterator[schema.Stored]:
        now, arrivals = EPOCH, []
        for self._number in range(self._service.requests):  # noqa: B020
            rate = self._service.busy / _MEAN_RUN_MS * self._factor("more traffic")
            now += int(self._chance.expovariate(rate) * MS) + 1000
            self._drift = 0.99 * self._drift + self._chance.gauss(0, 0.007)
            route, tenant = self._route(), self._pick(TENANTS)
            slower = self._factor("route", route) * self._factor("tenant", tenant)
            speed = math.exp(self._level + self._drift) * slower
            host = self._noisy(_HOST_MS * speed * self._factor("host line"))
            host += self._noisy(30) * (self._chance.random() < 0.002)
            compiles = self._is("compile") and self._chance.random() < 0.02 * self._factor(
                "compile"
            )
            compile_ns = self._noisy(120) * compiles
            held = self._noisy(6 * (self._factor("batch window") - 1))
            times = now + host + compile_ns + held, now, host, compile_ns, held
            arrivals.append((*times, self._number, route, tenant, speed))
        for number, is_late in (1, False), (2, True):
            is_new = {kind: is_late and self._regression.kind == kind for kind in KINDS}
            versions = {"python": "3.11.9", "jax": "0.11.0" if is_new["version"] else "0.10.2"}
            yield schema.Writer(number, f"node-{1 + is_new['host']}", 100 + number, versions)
        for launch, start, host, compile_ns, held, self._number, *work in sorted(arrivals):
            yield from self._request(launch, start, host, compile_ns, held, *work)

    def _request(
        self,
        launch: int,
        start: int,
        host: int,
        compile_ns: int,
        held: int,
        route: str,
        tenant: str,
        speed: float,
    ) -> Iterator[schema.Stored]:
        request, writer = self._first_id + self._number + 1, 1 + self._is("version", "host")
        options = {"profiling_key": f"req-{self._number}", "route": route, "tenant": tenant}
        tokens = int(self._pick(_TOKENS) * self._factor("larger inputs") ** 1.25)
        fails = self._chance.random() < 0.004 + 0.03 * (self._factor("failures") - 1)
        error, outcome = ("ExecutionError: out of range", "failed") if fails else (None, "ok")
        for name in ROUTES[route]:
            slower = self._factor("executable", name) * self._factor("version")
            slower *= self._factor("host") * speed * (0.2 + 0.8 * tokens / 32)
            ops = {op: _RUN_MS[name] * share * slower for op, share in _OPS.items()}
            ops["mlp/dot"] *= 2 * self._factor("op", name) - 1
            began, run, self._records = (
                max(launch, self._free),
                sum(ops.values()),
                self._records + 1,
            )
            run_ns, number = self._noisy(run), self._first_id + self._records
            self._free = began + run_ns
            yield schema.Record(
                *(number, number, name, options, launch - held, 0, began - launch + held, run_ns),
                request_id=request,
                devices=("cpu:0",),
                input_shapes=((1, tokens),),
                held_ns=held,
                writer=writer,
            )
            if self._regression.kind != "executable" and self._chance.random() < 0.1:
                times = ((op, self._noisy(ms)) for op, ms in ops.items())
                stored = [(op, op, "cpu:0", began, ns, ns, "model.py:7", "dot") for op, ns in times]
                yield schema.Sample(number, launch - held, stored)
        if compile_ns:
            yield schema.Compile(request, "compile", "embed", start + host, compile_ns, 0, "x grew")
        if host > 1.5 * _HOST_MS * MS and self._chance.random() < 0.2:
            line = "app.py:31" if self._is("host line") else "app.py:12"
            yield schema.Looks(request, (schema.Look(start, host, {"computing": host}, line),))
        names, latency = ROUTES[route], self._free - start
        yield schema.End(
            request, options, start, latency, outcome, error, names[0], len(names), writer=writer
        )

    def _route(self) -> str:
        """With a change of mix, the costly route grows until the mean work has that factor."""
        search = min(0.2 + (self._factor("mix") - 1) * _MEAN_RUN_MS / 9.0, 0.9)
        return self._pick(
            {"/embed": 0.6 * (1 - search), "/classify": 0.4 * (1 - search), "/search": search}
        )

    def _is(self, *kinds: str) -> bool:
        return self._regression.kind in kinds and self._number >= self._at

    def _factor(self, kind: str, target: str = "") -> float:
        is_hit = self._is(kind) and target in ("", self._regression.target)
        return self._regression.factor if is_hit else 1.0

    def _pick(self, weights: dict):
        return self._chance.choices(list(weights), list(weights.values()))[0]

    def _noisy(self, ms: float) -> int:
        return int(ms * MS * self._chance.lognormvariate(0, self._service.spread))
