"""The caller's hold on a generation."""

from collections.abc import Callable
from typing import Self

from ifrt_py.core.errors import CancelledError
from ifrt_py.serving.engine.generation import Generation
from ifrt_py.system.latch import Latch


class Stream:
    """The new tokens of one request, for `for` or `async for`. Made by `Engine.generate`.

    It ends after the last token, or raises the request's error after those that came before it.
    Unread tokens wait here, at most `max_tokens` of them, so the engine never waits for a reader.

    It is cancelled by `cancel`, by cancelling a task that waits for it, at the end of a `with`
    block, and when nobody holds it any more.
    """

    __slots__ = ("__weakref__", "_cancel", "_generation", "_read")

    def __init__(self, generation: Generation, cancel: Callable[[int], bool]) -> None:
        self._generation, self._cancel, self._read = generation, cancel, 0

    def cancel(self) -> bool:
        """Ends the request in `CancelledError` if it has not ended. Says if it is cancelled."""
        return self._cancel(self._generation.id) or isinstance(
            self._generation.result.value, CancelledError
        )

    @property
    def finish_reason(self) -> str | None:
        """`"stop"` or `"length"` once the last token has been made, and otherwise None."""
        return self._generation.finish_reason

    @property
    def reused_tokens(self) -> int:
        """How many of the prompt's tokens came from a `PrefixCache`, and were not read."""
        return self._generation.reused

    @property
    def waited(self) -> float | None:
        """The seconds from `generate` until it had a slot, or None if it has had none."""
        return self._generation.result.waited

    @property
    def time_to_first_token(self) -> float | None:
        """The seconds from `generate` to that token, or None before it."""
        return (
            None
            if (times := self._generation.times) is None
            else times[0] - self._generation.submitted
        )

    @property
    def time_per_token(self) -> float | None:
        """The mean seconds from one token to the next, or None before the second."""
        times, gaps = self._generation.times, len(self._generation.tokens) - 1
        return (times[1] - times[0]) / gaps if times and gaps > 0 else None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> int:
        while (news := self._awaited()) is not None:
            news.wait()
        return self._take(StopIteration)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> int:
        while (news := self._awaited()) is not None:
            try:
                await news
            except GeneratorExit:  # from the collector, on any thread
                raise
            except BaseException:
                self.cancel()
                raise
        return self._take(StopAsyncIteration)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    def __repr__(self) -> str:
        generation, result = self._generation, self._generation.result.value
        state = generation.finish_reason or "pending"
        if isinstance(result, BaseException):
            state = type(result).__name__
        return f"<Stream for {generation.label}: {len(generation.tokens)} tokens, {state}>"

    def _awaited(self) -> Latch | None:
        """What to wait for, if there is nothing to take. It may open for a token already taken."""
        generation = self._generation
        news = generation.news  # read first, so that any token from here on opens it
        has_more = generation.result.value is not None or self._read < len(generation.tokens)
        return None if has_more else news

    def _take(self, end: type[Exception]) -> int:
        if self._read < len(self._generation.tokens):
            self._read += 1
            return self._generation.tokens[self._read - 1]
        result = self._generation.result.value
        raise result.with_traceback(None) if isinstance(result, BaseException) else end
