"""Generates tokens for many requests at once, which join and leave between steps."""

import numbers
import secrets
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from ifrt_py.backend import Pack
from ifrt_py.core import checks
from ifrt_py.core.compile_options import CompileOptions
from ifrt_py.core.errors import InvalidArgumentError
from ifrt_py.core.execute_options import ExecuteOptions
from ifrt_py.runtime.client import Client
from ifrt_py.serving.admission.admission import Admission
from ifrt_py.serving.admission.fair_share import FairShare, checked_fair
from ifrt_py.serving.admission.lifetime import ClosedByWith, Lifetime
from ifrt_py.serving.compiling import Progress, checked_progress
from ifrt_py.serving.engine.generation import Generation, GenerationParams, SamplingSettings
from ifrt_py.serving.engine.prefixes import PrefixCache, Prefixes
from ifrt_py.serving.engine.scheduler import SlotScheduler
from ifrt_py.serving.engine.sizes import Sizes
from ifrt_py.serving.engine.stream import Stream
from ifrt_py.serving.padded import Padded

_LARGEST = 3e38  # about that of float32


class Engine(ClosedByWith):
    """Continuous batching of a stateful model. All methods are thread-safe.

    By default it compiles every size when it is made. As a context manager, plain
    or asynchronous, it closes at the end of the block: it drains, or cancels if the block raised.

    Args:
        client: Where to run.
        weights: The first argument of both functions.
        prefill: `(weights, state, tokens, start, count, length) -> (logits, state)`. It reads a
            chunk of one prompt into a state of one slot. The first `count` of `tokens` are real,
            and begin at the position `start`. The logits are those after the last real one.
        step: `(weights, state, tokens, positions, length) -> (logits, state)`. It reads one token
            for each of the first `len(tokens)` slots, and gives a row of logits for each. For both
            functions `length` is a Python int, and no position from there on is in use.
        state: A pytree of `Padded`, each with an axis `"slots"` and perhaps one `"context"`.
        sizes: The sizes to compile of `"slots"`, `"context"` and, if you wish, a prompt's
            `"chunk"`. Each is a list, or the largest, which then comes with powers of two below it.
        max_waiting: How many requests may wait for a slot.
        fair: Gives slots, and places to wait, to the tenants that have had the least of the device.
        pack: As for `LoadedExecutable.bind`. By default True, and quiet if that packs nothing.
        prefixes: Keeps the state of ended requests, so that a prompt which begins alike is not read
            again. It takes your word that the state at a position depends only on the tokens up to
            there, and is left unused, with a warning, if a trial shows otherwise.
        options: For each compile. With a `cache`, later starts are quicker.
        progress: As for `Buckets`.
        background: Compiles only the few sizes with which any request can run, and the others on
            a thread of its own while it serves. That thread calls the functions, and `progress`.
        unchecked: Takes your word that a step treats its slots apart, and that its `length` changes
            no result. Otherwise, unless that is shown, streams run one at a time, with a warning.
            It skips the trials for `prefixes` and `background` too.
    """

    def __init__(
        self,
        client: Client,
        weights: Any,
        prefill: Callable[..., Any],
        step: Callable[..., Any],
        state: Any,
        *,
        sizes: Mapping[str, int | Iterable[int]],
        max_waiting: int = 1024,
        fair: FairShare | None = None,
        pack: bool | str | None = None,
        prefixes: PrefixCache | None = None,
        options: CompileOptions | None = None,
        progress: Progress | None = None,
        background: bool = False,
        unchecked: bool = False,
    ) -> None:
        # These import jax.
        from ifrt_py.serving.engine.model import Model
        from ifrt_py.serving.engine.programs import Programs
        from ifrt_py.serving.engine.runner import Runner
        from ifrt_py.serving.engine.startup import Startup, start_request

        progress, fair = checked_progress(client, progress), checked_fair(fair)
        max_waiting, wanted = checks.integer("max_waiting", max_waiting, 0), Sizes.of(sizes)
        first = wanted.fewest if checks.flag("background", background) else wanted
        packing = Pack().extended(1, True if pack is None else pack)
        model = Model(weights, prefill, step, state, wanted, in_blocks=prefixes is not None)
        _check_prefixes(prefixes, model.state.leaves)
        kept_lengths = wanted.context if prefixes else ()
        programs = Programs(client, model, options, packing, wanted, kept_lengths)
        startup = Startup(programs, progress, is_checked=not checks.flag("unchecked", unchecked))
        with start_request():
            ready = startup.first(first, weights, warns=pack is not None)
            self._sizes, self._sample = ready.programs.sizes, ready.programs.sample
            slots = self._sizes.slots[-1]
            self._admission = Admission[Generation](self._sample, slots, max_waiting, fair)
            self._scheduler = SlotScheduler(self._admission)
            runner = Runner(ready, self._scheduler, Prefixes(prefixes) if prefixes else None)
        self._vocabulary, self._startup = ready.programs.model.vocabulary, startup

        def work() -> None:
            with startup.finishing(ready, runner.offer):
                runner.run()

        self._lifetime = Lifetime(self, self._admission, "ifrt-engine", work)

    def generate(
        self,
        prompt: Any,
        max_tokens: int | None = None,
        *,
        stop: Iterable[int] = (),
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int | None = None,
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        seed: int | None = None,
        options: ExecuteOptions | None = None,
        timeout: float | None = None,
        priority: int = 0,
    ) -> Stream:
        """Queues a request, and never blocks.

        A bad argument raises here, and a full queue raises `ResourceExhaustedError`.

        Args:
            prompt: Its tokens, as a list or an array.
            max_tokens: The most to add. By default, as many as the context has room for.
            stop: Tokens that end the stream, and are not a part of it.
            temperature: At 0, each token is the likeliest.
            top_p: Samples among the likeliest tokens that together have this probability.
            top_k: Samples among this many likeliest tokens, of which `top_p` then keeps some.
            frequency_penalty: From -2 to 2. It is taken from a token's logit for each time that
                this request has generated that token. The prompt does not count.
            presence_penalty: The same, but taken only once.
            seed: The same seed gives the same samples. By default, a new one.
            options: Only its custom options and `launch_id` apply, with the ambient options.
            timeout: Seconds from now after which the stream ends in `DeadlineExceededError`.
            priority: Higher gets a slot first.
        """
        try:
            _ = self._sample.bound_arrays  # raises if its client is closed or forked
            tokens = self._checked_prompt(prompt)
            params = GenerationParams(
                tokens,
                self._room(len(tokens), max_tokens),
                _stop_tokens(stop),
                SamplingSettings(
                    _number("temperature", temperature, 0, _LARGEST),
                    _number("top_p", top_p, 0, 1),
                    0 if top_k is None else min(checks.integer("top_k", top_k, 1), 2**24),
                    _number("frequency_penalty", frequency_penalty, -2, 2),
                    _number("presence_penalty", presence_penalty, -2, 2),
                ),
                secrets.randbits(64) if seed is None else checks.integer("seed", seed) % 2**64,
            )
            generation = Generation(self._sample, params, _for_sharing(options), timeout, priority)
            stream = Stream(generation, self._admission.cancel)
            weakref.finalize(stream, self._scheduler.note_dropped, generation.id).atexit = False
            self._admission.add(generation)
        except Exception as error:
            self._sample._record_refusal(options, error)
            raise
        return stream

    def wait_until_compiled(self, timeout: float | None = None) -> bool:
        """Waits until its thread has compiled all sizes or given up. False if `timeout` passes."""
        if not self._startup.is_over.is_set():
            _ = self._sample.bound_arrays  # raises in a forked child, which lacks that thread
        return self._startup.is_over.wait(timeout and checks.seconds("timeout", timeout))

    @property
    def waiting(self) -> int:
        """How many requests wait for a slot."""
        return len(self._admission.backlog)

    @property
    def in_flight(self) -> int:
        """How many have one."""
        return len(self._admission.places)

    def close(self, *, cancel: bool = False, timeout: float | None = None) -> None:
        """Refuses new requests, and returns once every stream has ended.

        Args:
            cancel: Cancels all requests, instead of finishing them.
            timeout: After these seconds, cancels those that are left.
        """
        # With no stream left, only a caller with time waits for the last step.
        has_time = not cancel and timeout is None and not self._startup.is_on_own_thread
        self._lifetime.close(cancel, timeout, wait_for_device=has_time)

    def __repr__(self) -> str:
        slots = f"{self.in_flight} of {self._sizes.slots[-1]} slots of {self._sizes.context[-1]}"
        closed = ", closed" if self._admission.closed else ""
        return f"<Engine with {slots} tokens in use, {self.waiting} waiting{closed}>"

    def _checked_prompt(self, prompt: Any) -> Any:
        try:
            tokens = np.array(prompt)
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(f"the prompt should be a list of tokens: {error}") from error
        if tokens.ndim != 1 or not tokens.size or tokens.dtype.kind not in "iu":
            raise InvalidArgumentError(
                f"the prompt should be a list of one or more integers, got {tokens.dtype}"
                f"{list(tokens.shape)}; turn text into tokens first"
            )
        if len(wrong := tokens[(tokens < 0) | (tokens >= self._vocabulary)]):
            raise InvalidArgumentError(
                f"the prompt has the token {wrong[0]}, and the model's go from 0 to "
                f"{self._vocabulary - 1}; use the model's own tokenizer"
            )
        return tokens.astype(np.int32)

    def _room(self, prompt: int, max_tokens: int | None) -> int:
        context = self._sizes.context[-1]
        wanted = 1 if max_tokens is None else checks.integer("max_tokens", max_tokens, 1)
        if prompt + wanted > context:
            raise InvalidArgumentError(
                f"a prompt of {prompt} tokens and {wanted} more do not fit the context, whose "
                f"limit is {context} tokens; shorten the prompt, or ask for fewer"
            )
        return context - prompt if max_tokens is None else wanted


def _check_prefixes(prefixes: object, state: Iterable[Padded]) -> None:
    if not isinstance(prefixes, PrefixCache | None):
        raise InvalidArgumentError(f"prefixes should be a serving.PrefixCache(), got {prefixes!r}")
    if prefixes and (lacking := [array for array in state if "context" not in array.shape]):
        raise InvalidArgumentError(
            f'a prefix is cut out along "context", and the state has {lacking[0]!r}; '
            "leave prefixes out for this model"
        )


def _stop_tokens(stop: Iterable[int]) -> frozenset[int]:
    if not isinstance(stop, Iterable):
        raise InvalidArgumentError(f"stop should be a list of tokens, got {stop!r}")
    return frozenset(checks.integer("each stop token", token, 0) for token in stop)


def _number(name: str, value: Any, least: float, most: float) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not least <= float(value) <= most
    ):
        limit = "" if most == _LARGEST else f" to {most}"
        raise InvalidArgumentError(f"{name} should be a number from {least}{limit}, got {value!r}")
    return float(value)


def _for_sharing(options: Any) -> Any:
    """A step serves strangers too, so one request must not choose its stream or its donation."""
    if not isinstance(options, ExecuteOptions):
        return options
    return ExecuteOptions(launch_id=options.launch_id, custom_options=options.custom_options)
