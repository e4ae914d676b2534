"""What an op's record is made of."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import attrs
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

# The first dtype of an op is the one that a quick run takes.
WIDE_FLOATS = ("float32", "float64")
FLOATS = (*WIDE_FLOATS, "float16", "bfloat16")
SIGNED = ("int32", "int8", "int64")
INTEGERS = (*SIGNED, "uint8", "uint32")
COMPLEX = ("complex64",)
INEXACT = FLOATS + COMPLEX
REALS = FLOATS + INTEGERS
NUMBERS = REALS + COMPLEX
BITS = (*INTEGERS, "bool")
ALL = (*NUMBERS, "bool")
EACH_WIDTH = ("float32", "bfloat16", "int8", "int64", "complex64", "bool")
"""Enough for an op that only moves elements."""

EXACT = 0.0
"""The `slack` of an op whose results must be equal, not close."""
SUMS = 8.0
"""The `slack` of a long sum, whose terms or partial sums are larger than its result."""

PAST_16_BITS = 259 * 257
"""A length that no tile divides, with a thousand positions that a 16-bit index cannot reach."""
EVERY_EDGE = (*(2**power + step for power in range(3, 17) for step in (-1, 0, 1)), PAST_16_BITS)
"""The lengths just below, at and above each power of two from 8 to 65,536."""
SOME_EDGES = (127, 256, 1025, PAST_16_BITS)
"""One length of each kind: below, at and above a power of two, and past 65,536."""
MATRICES = ((31, 33), (64, 128), (259, 257))
"""The same for an op that works on tiles of rows and columns."""


@attrs.frozen(init=False, eq=False)
class Sample:
    """One call of an op. `args` become the program's inputs; `kwargs` are traced into it."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __init__(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        self.__attrs_init__(name, args, kwargs)


class Maker:
    """Makes arrays of one dtype, the same ones on every run."""

    def __init__(self, dtype: str, seed: str) -> None:
        self.dtype = np.dtype(jnp.dtype(dtype))
        self.is_float = dtype in FLOATS
        self.is_complex = self.dtype.kind == "c"
        self.is_integer = self.dtype.kind in "iu"
        self._random = np.random.default_rng(zlib.crc32(seed.encode()))

    def __call__(self, *shape: int, low: float = -4, high: float = 4) -> NDArray[Any]:
        """Random values from `low` to `high`, as far as the dtype holds them."""
        if self.dtype.kind == "b":
            return np.asarray(self._random.random(shape) < 0.5)
        if self.is_integer:
            low = max(low, np.iinfo(self.dtype).min)
            return self.of(self._random.integers(int(np.ceil(low)), int(high) + 1, shape))
        real, imag = self._random.uniform(low, high, (2, *shape))
        return self.of(real + 1j * imag if self.is_complex else real)

    def of(self, values: Any) -> NDArray[Any]:
        """The given values in this dtype."""
        return np.asarray(values).astype(self.dtype)

    def terms(self, *shape: int, depth: int) -> NDArray[Any]:
        """Random values, scaled so that a sum of `depth` of them is near 1 in size.

        One tolerance then fits every depth: float32's rounding stays below it, and a lost term or
        a value rounded to bfloat16 is far above it. Integers, whose sums are exact, are not scaled.
        """
        bound = np.sqrt(3 / depth) if self.is_float or self.is_complex else 4
        return self(*shape, low=-bound, high=bound)

    def any_bits(self, *shape: int) -> NDArray[Any]:
        """Random integers from the dtype's whole range, most of which no float holds exactly."""
        limits = np.iinfo(self.dtype)
        return self._random.integers(limits.min, limits.max, shape, self.dtype, endpoint=True)

    def distinct(self, *shape: int) -> NDArray[Any]:
        """Small whole numbers, all different, in a random order."""
        return self.of(self._random.permutation(int(np.prod(shape))).reshape(shape))

    def indices(self, *shape: int, below: int) -> NDArray[Any]:
        """Random int32 indices."""
        return np.asarray(self._random.integers(0, below, shape), np.int32)

    def mask(self, *shape: int) -> NDArray[Any]:
        """Random booleans."""
        return np.asarray(self._random.random(shape) < 0.5)

    def extremes(self) -> NDArray[Any]:
        """NaN, the infinities and both zeros; for integers, the ends of the range."""
        if self.is_float:
            return self.of([np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0])
        if self.is_integer:
            limits = np.iinfo(self.dtype)
            return np.array([limits.min, limits.max, 0, 1, limits.max - 1], self.dtype)
        return self.of([0, 1])

    def __repr__(self) -> str:
        return f"<Maker of {self.dtype}>"


Size: TypeAlias = int | tuple[int, ...]


@attrs.frozen
class Large:
    """One call at several sizes. The arrays are made only when a case runs.

    An op's first dtype gets every size, and each other dtype gets the last.

    Attributes:
        name: With the size, it names each sample: `large_rows_3x257`.
        sizes: Each is a number, or a tuple of them.
        call: Takes a `Maker` and a size's numbers. Gives the operands, then perhaps keywords.
        slack: Replaces the op's.
    """

    name: str
    sizes: Sequence[Size]
    call: Callable[..., tuple[Any, ...]]
    slack: float | None = None

    def name_at(self, size: Size) -> str:
        """The name of the sample of one size."""
        return f"large_{self.name}_{'x'.join(map(str, _numbers(size)))}"

    def sample_at(self, size: Size, dtype: str) -> Sample:
        """The sample of one size. It is the same whichever others are made."""
        name = self.name_at(size)
        args, kwargs = _split(self.call(Maker(dtype, name), *_numbers(size)))
        return Sample(name, *args, **kwargs)


def _numbers(size: Size) -> tuple[int, ...]:
    return (size,) if isinstance(size, int) else size


def _split(parts: tuple[Any, ...]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return (parts[:-1], parts[-1]) if isinstance(parts[-1], dict) else (parts, {})


Samples: TypeAlias = Callable[[Maker], Iterable[Sample | Large]]


@attrs.frozen(repr=False)
class OpInfo:
    """An op and how to test it.

    Attributes:
        name: What reports and gaps call it.
        op: The op as a JAX function. JAX only turns it into StableHLO; it computes nothing.
        reference: The same with NumPy or SciPy, whose results are the expected ones.
        dtypes: The dtypes to test, the most usual first.
        samples: Makes the calls to test for one dtype, the most usual first.
        slack: Multiplies the dtype's tolerance; `EXACT` asks for equality.
        widen: Whether `reference` gets its floats as float64, so that it is the more precise side.
        quick: The name of a large sample that a quick run takes too.
    """

    name: str
    op: Callable[..., Any]
    reference: Callable[..., Any]
    dtypes: tuple[str, ...]
    samples: Samples
    slack: float = 1.0
    widen: bool = True
    quick: str | None = None

    def samples_for(self, dtype: str) -> list[Sample]:
        """The small samples in one dtype."""
        return [each for each in self.samples(Maker(dtype, self.name)) if isinstance(each, Sample)]

    def large_for(self, dtype: str) -> list[tuple[Large, Size]]:
        """The large samples in one dtype, not yet made."""
        return [
            (each, size)
            for each in self.samples(Maker(dtype, self.name))
            if isinstance(each, Large)
            for size in (each.sizes if dtype == self.dtypes[0] else each.sizes[-1:])
        ]

    def __repr__(self) -> str:
        return f"<OpInfo {self.name} on {', '.join(self.dtypes)}>"


def operands(*ranges: tuple[float, float]) -> Callable[..., tuple[Any, ...]]:
    """A `Large.call` with one operand from each range, all of the size's shape."""
    return lambda make, *shape: tuple(make(*shape, low=low, high=high) for low, high in ranges)


def elementwise(*ranges: tuple[float, float], extremes: bool = True) -> Samples:
    """Samples for an elementwise op that takes one operand from each range."""

    def samples(make: Maker) -> Iterator[Sample | Large]:
        for name, shape in (("matrix", (3, 7)), ("scalar", ()), ("empty", (0, 3))):
            yield Sample(name, *operands(*ranges)(make, *shape))
        if extremes and not make.is_complex:
            grid = np.meshgrid(*[make.extremes()] * len(ranges))
            yield Sample("extremes", *(operand.reshape(-1) for operand in grid))
        if make.dtype != np.float64:  # int64 and complex64 stand for the 8-byte elements.
            yield Large("array", (127, 1024, (259, 257)), operands(*ranges))

    return samples


def calls(*large: Large, **shapes_and_kwargs: tuple[Any, ...]) -> Samples:
    """Samples of random operands: each is its operands' shapes, then perhaps a dict of keywords."""

    def samples(make: Maker) -> Iterator[Sample | Large]:
        for name, parts in shapes_and_kwargs.items():
            shapes, kwargs = _split(parts)
            yield Sample(name, *(make(*shape) for shape in shapes), **kwargs)
        yield from large

    return samples


def also(samples: Samples, *large: Large, dtypes: Sequence[str] = ALL) -> Samples:
    """`samples`, and in `dtypes` these large ones too."""
    return lambda make: [*samples(make), *(large if make.dtype.name in dtypes else ())]
