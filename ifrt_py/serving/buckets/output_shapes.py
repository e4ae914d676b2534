"""How the shapes of a bucketed function's outputs depend on the sizes of a request."""

from collections.abc import Callable, Collection, Mapping, Sequence

from ifrt_py.core.errors import CompileError, InvalidArgumentError
from ifrt_py.core.program import Program
from ifrt_py.serving.buckets.layout import UNUSUAL, Bucket


class OutputShapes:
    """Learns them from the programs that are traced until `settle`.

    Attributes:
        axes: From then on, `Layout.outputs`.
    """

    def __init__(self, sizes: Mapping[str, Sequence[int]]) -> None:
        self._sizes = sizes
        self._seen: dict[Bucket, list[tuple[int, ...]]] = {}
        self._moved: Collection[tuple[int, int]] = ()
        self.axes: list[list[str | None]] | None = None

    @property
    def are_unusual(self) -> bool:
        return any(UNUSUAL in own for own in self.axes or ())

    def note(self, sizes: Bucket, program: Program, *, is_bucket: bool) -> None:
        """Refuses a bucket that is traced later, if it breaks the pattern of the others."""
        shapes = [spec.shape for spec in program.outputs]
        ranks = {tuple(map(len, each)) for each in (shapes, *list(self._seen.values())[:1])}
        if len(ranks) > 1 and is_bucket:
            raise InvalidArgumentError(
                f"the number or rank of the outputs depends on {' or '.join(self._sizes)}; "
                "only sizes may"
            )
        if self.axes is None and len(ranks) == 1:
            self._seen[sizes] = shapes
        elif is_bucket and not self.are_unusual and self._axes({sizes: shapes}) != self.axes:
            raise CompileError(
                f"{program.name} has outputs of unexpected shapes in the bucket "
                f"{dict(zip(self._sizes, sizes, strict=True))}; make the buckets without on_demand"
            )

    def settle(self, trace: Callable[[Bucket], object], moved: Collection[tuple[int, int]]) -> None:
        """Has `trace` show the function at a few more sizes. `moved` is `Proof.moved`."""
        smallest, largest = (tuple(own[end] for own in self._sizes.values()) for end in (0, -1))
        trace(largest)
        for position, (name, own) in enumerate(self._sizes.items()):
            # The only size may be the largest that the model takes.
            others, failure = iter((own[0] // 2 or 3, 2 * own[0])), None
            while len({sizes[position] for sizes in self._seen}) == 1:
                if (size := next(others, None)) is None:
                    raise InvalidArgumentError(
                        f"cannot tell which outputs follow {name}, as the function takes no other "
                        f"size that was tried; give {name} a second size, or write {own[0]} in "
                        "its place"
                    ) from failure
                try:
                    trace((*smallest[:position], size, *smallest[position + 1 :]))
                except CompileError as error:
                    failure = error
        self._moved = moved
        self.axes = self._axes({})

    def _axes(self, more: Mapping[Bucket, list[tuple[int, ...]]]) -> list[list[str | None]]:
        seen = {**self._seen, **more}
        shapes = list(seen.values())
        dimensions = dict(zip(zip(*seen, strict=True), self._sizes, strict=True))

        def follows(index: int, axis: int) -> str | None:
            found = tuple(each[index][axis] for each in shapes)
            if (index, axis) in self._moved:
                return UNUSUAL
            return None if len(set(found)) == 1 else dimensions.get(found, UNUSUAL)

        return [[follows(i, a) for a in range(len(shape))] for i, shape in enumerate(shapes[0])]
