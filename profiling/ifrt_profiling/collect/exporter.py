"""What the exporters of live records have in common."""

from typing import Self

from ifrt_py import Subscription


class Exporter:
    """An observer, and a context manager. If it fails or falls behind, no execution notices."""

    _subscription: Subscription

    @property
    def errors(self) -> int:
        """How many times exporting raised. The first is logged."""
        return self._subscription.errors

    @property
    def dropped(self) -> int:
        """How many records it missed by falling behind."""
        return self._subscription.dropped

    def flush(self, timeout: float | None = None) -> None:
        """Waits for the work in flight, then at most `timeout` for its records to be exported."""
        self._subscription.flush(timeout)

    def close(self) -> None:
        """Exports what has ended, and stops."""
        self._subscription.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.errors} errors, {self.dropped} dropped>"


def encodable(text: str) -> str:
    """`text` with its lone surrogates escaped. One of them fails a whole scrape or batch."""
    return text.encode(errors="backslashreplace").decode()
