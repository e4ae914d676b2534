"""Probes that go into XLA's final schedule: a device's start, its end, and its collectives.

Only there do collectives and the copies of outputs exist, and only there can a probe come before
all other ops without changing how XLA compiles them. They are added to the serialized module, as
its text would lose such constants as -0.0.
"""

import contextlib
import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend import xla
from jax.extend.mlir import ir

from ifrt_xla import jaxlib_api, probes
from ifrt_xla.schema import protos

_COLLECTIVES = {"all-reduce", "all-gather", "all-to-all", "ragged-all-to-all", "reduce-scatter"}
_COLLECTIVES |= {"collective-permute", "collective-broadcast"}
_SUFFIX = ".probed"
_LONGEST_BYTECODE = 2**28  # XLA copies the constants several times to give them to us

_lock = threading.Lock()
_compiling = 0


def can_add(bytecode_size: int, *, donates: bool) -> bool:
    """Whether the probes would leave a program's donation, and its compile time, as they are."""
    if donates and not jaxlib_api.transforms_keep_donation():
        return False
    return bytecode_size <= _LONGEST_BYTECODE


@contextlib.contextmanager
def adding(module: Any) -> Iterator[None]:
    """Has XLA add the probes if it compiles `module` inside the block."""
    global _compiling
    protos()  # here, so that no thread of XLA's has to import protobuf
    # XLA has one list of transformations for the whole process. Ours knows its modules by name.
    name = module.operation.attributes["sym_name"].value + _SUFFIX
    module.operation.attributes["sym_name"] = ir.StringAttr.get(name, module.context)
    where: dict[str, Any] = {"stage": xla.PipelineStage.POST_SCHEDULER, "platforms": "cpu"}
    with _lock:
        if not _compiling:
            xla.register_hlo_module_transformation(_transform, name=probes.PREFIX, **where)
        _compiling += 1
    try:
        yield
    finally:
        with _lock:
            _compiling -= 1
            if not _compiling:
                xla.clear_hlo_module_transformation(probes.PREFIX, **where)


def _transform(serialized: bytes) -> bytes | None:
    module = protos().HloModuleProto.FromString(serialized)
    if not str(module.name).endswith(_SUFFIX):
        return None
    for computation in module.computations:
        if computation.id in module.schedule.sequences:  # a fusion has no schedule
            order = module.schedule.sequences[computation.id].instruction_ids
            is_entry = computation.id == module.entry_computation_id
            order[:] = _Probing(computation).order_with_probes(list(order), is_entry)
    if not jaxlib_api.transforms_keep_frames():
        # Before 0.12, jaxlib numbers the ops' stack frames anew, callers first, but keeps its old
        # table. If each frame is called by the one before it, each op keeps its source line.
        for index, frame in enumerate(module.stack_frame_index.stack_frames):
            frame.parent_frame_id = index
    return bytes(module.SerializeToString())


class _Probing:
    """Adds probes to the instructions of an `HloComputationProto`."""

    def __init__(self, computation: Any) -> None:
        self._computation = computation
        self._instructions = {each.id: each for each in computation.instructions}
        self._ids = itertools.count(max(self._instructions) + 1)
        self._order: list[int] = []

    def order_with_probes(self, order: Sequence[int], is_entry: bool) -> list[int]:
        """Adds them, and gives the ids of all the instructions in the order in which they run."""
        instructions = self._instructions
        first = [n for n in order if is_entry and instructions[n].opcode == "parameter"]
        self._order += first
        awaited = [self._start(first)] if is_entry else []
        for number in itertools.filterfalse(set(first).__contains__, order):
            instruction = instructions[number]
            if is_collective := instruction.opcode in _COLLECTIVES:
                self._probe("enter", instruction.operand_ids)
            self._order.append(number)
            if is_collective:
                self._probe("leave", [number])
            if instruction.custom_call_has_side_effect or number == self._computation.root_id:
                is_tuple = instruction.shape.element_type == protos().PrimitiveType.TUPLE
                is_empty = is_tuple and not instruction.shape.tuple_shapes
                awaited += instruction.operand_ids if is_empty else [number]
        if is_entry:
            self._probe("end", awaited)
        return self._order

    def _start(self, parameters: Sequence[int]) -> int:
        """XLA orders ops by their buffers, so this claims to write each parameter in place."""
        shapes = {n: self._instructions[n].shape for n in parameters}
        arrays = {n: s for n, s in shapes.items() if s.element_type != protos().PrimitiveType.TOKEN}
        probe = self._probe("start", list(arrays))
        probe.shape.tuple_shapes.add(element_type="S32", layout=protos().LayoutProto())
        probe.shape.tuple_shapes.extend(arrays.values())
        for index in range(len(arrays)):
            probe.output_operand_aliasing.add(output_shape_index=[index + 1], operand_index=index)
        return int(probe.id)

    def _probe(self, kind: str, operands: Sequence[int]) -> Any:
        number, target = next(self._ids), probes.PREFIX + kind
        self._order.append(number)
        return self._computation.instructions.add(
            id=number,
            name=f"{target}.{number}",
            opcode="custom-call",
            shape={"element_type": "TUPLE"},
            operand_ids=operands,
            backend_config=b"{}",
            custom_call_target=target,
            custom_call_has_side_effect=True,
            custom_call_api_version="API_VERSION_TYPED_FFI",
        )
