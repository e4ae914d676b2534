"""Says why a weight is not packed."""

from typing import Any

from ifrt_xla.packing.formats import AS_STORED
from ifrt_xla.packing.values import factors, has_type, opcode
from ifrt_xla.packing.weights import keeps_numbers


def reason(weight: Any) -> str:
    """For an argument that no packed product takes."""
    if not has_type(weight, *AS_STORED):
        return "its dtype is none of float32, bfloat16 and float16"
    values, takers = [weight], []
    while values:
        for use in values.pop().uses:
            if keeps_numbers(operation := use.owner.operation):
                values.append(operation.result)
            else:
                takers.append(operation)
    if products := [each for each in takers if opcode(each) in ("dot", "dot_general")]:
        if (both := factors(products[0])) is None:
            return "its product has an algorithm, or dtypes that the kernels do not take"
        if both[0].batch:
            return "it is a batch of weights, each for its own rows"
        return "its matrix is small or narrow, or is cut out in another way than as a stack's entry"
    if not takers:
        return "the program does not use it"
    return f"it goes into {opcode(takers[0])}, and not straight into a product"
