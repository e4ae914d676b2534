"""What a program takes and returns."""

import attrs

from ifrt_py.core import dimensions
from ifrt_py.core.array import ArraySpec
from ifrt_py.core.conditions import Condition
from ifrt_py.core.structure import Structure


@attrs.frozen(eq=False, kw_only=True)
class Signature:
    """All that a caller needs to know of a program, whatever its format.

    Attributes:
        inputs: The type of each input, in the order that `execute` takes them.
        outputs: The type of each output.
        donated_inputs: The indices of the inputs whose memory the program may reuse.
        device_count: How many devices the program is partitioned over.
        optional_inputs: The inputs that have a default. They are not among `inputs`, and a call
            may give them by name.
        conditions: What the open sizes of each call must meet, such as `batch <= 8`.
        parameters: The structure of each argument of the original function. By default each
            argument is one array.
        result: The structure of what the original function returns. By default it is the only
            output, or a tuple of the outputs.
        takes_names: Whether a call may give arguments by name.
        parameter_names: The names that a call may use, by default the inputs' paths. As in
            Python, a "*" stands before those that can be given only by name.
        has_open_shapes: Whether the size of any input or output is left to each call.
    """

    inputs: tuple[ArraySpec, ...]
    outputs: tuple[ArraySpec, ...]
    donated_inputs: tuple[int, ...] = ()
    device_count: int = 1
    optional_inputs: tuple[ArraySpec, ...] = ()
    conditions: tuple[Condition, ...] = ()
    parameters: tuple[Structure, ...] = attrs.field()
    result: Structure = attrs.field()
    takes_names: bool = False
    parameter_names: tuple[str, ...] = attrs.field()
    has_open_shapes: bool = attrs.field(init=False)

    @parameters.default
    def _one_array_each(self) -> tuple[Structure, ...]:
        return (Structure.leaf(),) * len(self.inputs)

    @result.default
    def _flat_result(self) -> Structure:
        return Structure.leaf() if len(self.outputs) == 1 else Structure.flat(len(self.outputs))

    @parameter_names.default
    def _input_names(self) -> tuple[str, ...]:
        return tuple(spec.path for spec in self.inputs) if self.takes_names else ()

    @has_open_shapes.default
    def _any_size_is_open(self) -> bool:
        return not dimensions.are_fixed((*self.inputs, *self.outputs))

    def check_structures(self) -> None:
        """Raises `ValueError` or `LookupError` if stored structures do not fit the arrays."""
        sizes = sum(parameter.size for parameter in self.parameters), self.result.size
        if sizes != (len(self.inputs), len(self.outputs)):
            raise ValueError("the structure does not fit the signature")
        self.result.unflatten(self.outputs)  # a kind of node that is unknown fails here


def signature_text(inputs: tuple[ArraySpec, ...], outputs: tuple[ArraySpec, ...]) -> str:
    """A signature for a repr, with long lists cut short."""

    def listed(specs: tuple[ArraySpec, ...]) -> str:
        return ", ".join(map(str, specs)) if len(specs) <= 4 else f"{len(specs)} arrays"

    return f"({listed(inputs)}) -> ({listed(outputs)})"
