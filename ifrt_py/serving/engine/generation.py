"""One request for tokens."""

from collections.abc import Collection
from typing import NamedTuple

import attrs
import numpy as np
import numpy.typing as npt

from ifrt_py.core.errors import Error
from ifrt_py.core.execute_options import ExecuteOptions
from ifrt_py.core.outcomes import outcome_of
from ifrt_py.runtime.executable import LoadedExecutable
from ifrt_py.serving.admission.queued_request import QueuedRequest, Result, Stage, failure_like
from ifrt_py.system.latch import Latch


class SamplingSettings(NamedTuple):
    """They reach the device as one row of float32. All zeros choose the likeliest token."""

    temperature: float = 0
    top_p: float = 0
    top_k: int = 0
    frequency_penalty: float = 0
    presence_penalty: float = 0


def greedy(rows: int) -> tuple[npt.NDArray[np.uint32], npt.NDArray[np.float32]]:
    """The seeds and the settings of rows that take the likeliest token."""
    return np.zeros((rows, 2), np.uint32), np.zeros((rows, len(SamplingSettings())), np.float32)


@attrs.frozen(eq=False)
class GenerationParams:
    """The arguments of `Engine.generate` that decide the tokens, checked."""

    prompt: npt.NDArray[np.int32]
    max_tokens: int
    stop: Collection[int]
    sampling: SamplingSettings
    seed: int


class Generation(QueuedRequest):
    """The engine's side of a `Stream`.

    Attributes:
        tokens: Those that its reader may have. The list only grows.
        news: Opens at the next token, and is then replaced; or at the end.
        position: How many tokens of its prompt and its own are in work that has been launched.
        reused: How many of those came from a cache of prefixes.
        times: When the first and the latest token came, on the monotonic clock.
    """

    def __init__(
        self,
        exe: LoadedExecutable,
        params: GenerationParams,
        options: ExecuteOptions | None,
        timeout: float | None,
        priority: int,
    ) -> None:
        super().__init__(exe, "generation", options, timeout, priority)
        self.params, self.position, self.reused = params, 0, 0
        self.tokens: list[int] = []
        self.news = Latch()
        self.times: tuple[float, float] | None = None
        self.finish_reason: str | None = None

    @property
    def needs_steps(self) -> bool:
        """Whether it wants more than has been launched. Its last token is never read."""
        last = len(self.params.prompt) + self.params.max_tokens - 1
        return self.stage is not Stage.ENDED and self.position < last

    @property
    def has_failed(self) -> bool:
        """Whether its state may be wrong. A caller that stops it early has not spoiled that."""
        error = self.result.value
        return isinstance(error, BaseException) and outcome_of(error) == "failed"

    def failure(self, error: BaseException) -> Error:
        """For an execution that served it alone."""
        cause = error.__cause__ or error
        gist = str(cause).strip().rpartition("\n")[2]
        own = failure_like(error, f"{self.label} failed: {type(cause).__name__}: {gist}")
        own.__cause__ = cause
        return own

    def add_token(self, token: int, now: float) -> None:
        """Gives its reader a token, unless that is a stop token, and notes if it is the last."""
        if token in self.params.stop:
            self.finish_reason = "stop"
            return
        self.tokens.append(token)
        self.times = (self.times[0] if self.times else now), now
        self.finish_reason = "length" if len(self.tokens) == self.params.max_tokens else None
        news, self.news = self.news, Latch()
        news.open()

    def progress(self) -> str:
        if self.stage is Stage.LAUNCHED:
            return f"it was stopped after {len(self.tokens)} tokens"
        return "it was never launched"

    def on_end(self, result: Result) -> None:
        self.news.open()
