"""What a backend tells the conformance suite about itself."""

import fnmatch
from collections.abc import Callable, Iterable

import attrs

from ifrt_py.core.errors import InvalidArgumentError
from ifrt_py.core.program import Program


def _words(words: str | Iterable[str]) -> tuple[str, ...]:
    return tuple(words.split() if isinstance(words, str) else words)


def _matches(word: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(word, pattern) for pattern in patterns)


def _gaps(gaps: Iterable["Gap"]) -> tuple["Gap", ...]:
    return tuple(gaps)


@attrs.frozen
class Gap:
    """Tests that a backend is known to fail. The suite still runs them, and flags any that pass.

    Each list may be given as one string with spaces between, and may hold patterns like `"log*"`.

    Attributes:
        names: The ops or runtime tests.
        reason: Why they fail.
        dtypes: The dtypes in which they fail. By default, all.
        samples: The samples that fail. By default, all.
        except_samples: The samples that pass all the same.
        wrong_values: Whether the gap also excuses wrong results. Otherwise only an error does.
    """

    names: tuple[str, ...] = attrs.field(converter=_words)
    reason: str
    dtypes: tuple[str, ...] = attrs.field(default=(), converter=_words, kw_only=True)
    samples: tuple[str, ...] = attrs.field(default=(), converter=_words, kw_only=True)
    except_samples: tuple[str, ...] = attrs.field(default=(), converter=_words, kw_only=True)
    wrong_values: bool = attrs.field(default=False, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if not self.names or not self.reason.strip():
            raise InvalidArgumentError(f"a gap needs the names of its tests and a reason: {self}")

    def covers(self, name: str, dtype: str, sample: str) -> bool:
        """Whether a test is part of this gap."""
        wanted = ((name, self.names), (dtype, self.dtypes), (sample, self.samples))
        is_named = all(not patterns or _matches(word, patterns) for word, patterns in wanted)
        return is_named and not _matches(sample, self.except_samples)


@attrs.frozen(kw_only=True)
class Conformance:
    """The value of `Backend.conformance`.

    Attributes:
        gaps: What the backend does not support.
        parts: The optional parts of the suite that it takes.
        option_reader: For a backend that passes custom options on to its kernels: given a key, it
            makes a program without inputs that returns the option's integer value, or -1 if it is
            absent. With it, the suite follows options all the way to the device.
    """

    gaps: tuple[Gap, ...] = attrs.field(default=(), converter=_gaps)
    parts: tuple[str, ...] = attrs.field(default=(), converter=_words)
    option_reader: Callable[[str], Program] | None = None
