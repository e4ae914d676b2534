"""The sampler of `ifrt record`, which profiles only what has turned slow."""

from collections.abc import Callable, Sequence

from ifrt_profiling.collect.sampler import Sampler
from ifrt_profiling.collect.sampling import Sampled, Sampling
from ifrt_profiling.store.store import Entry
from ifrt_py import CustomOptions, extend
from ifrt_py.backend import Launch


class IncidentSampler(Sampler):
    """Gives each sample to `keep`.

    It leaves JAX alone: XLA has one profiler, which the program may want for itself.
    """

    def __init__(self, keep: Callable[[Entry], object]) -> None:
        self._keep = keep
        super().__init__(capacity=1)

    def _is_chosen(self, request: int, options: CustomOptions) -> bool:
        return False

    def _takes_unasked(self, launch: Launch, options: CustomOptions) -> bool:
        return super()._takes_unasked(launch, options) and isinstance(
            launch.backend, extend.LibraryBackend
        )

    def _publish(self, sampling: Sampling, entries: Sequence[Entry]) -> None:
        for entry in entries:
            self._keep(entry)
        super()._publish(sampling, entries)

    def _skip(self, sample: Sampled, reason: str) -> None:
        """Nobody has asked for it, so nobody is told."""
