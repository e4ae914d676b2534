"""Gives a module the one calling convention that backends see: `@main`, arrays in, arrays out."""

from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo

from ifrt_py.core.errors import CompileError

_ALIAS = "tf.aliasing_output"
_DONOR = "jax.buffer_donor"
_MODULE_ALIASES = "mhlo.input_output_alias"
_LAYOUT = "mhlo.layout_mode"


def find_entry(module: Any) -> Any:
    """The function `@main`, or else the only public one."""
    functions = [op for op in module.body.operations if isinstance(op, func.FuncOp)]
    defined = [fn for fn in functions if not fn.is_external]
    public = [fn for fn in defined if '"private"' not in str(attributes(fn).get("sym_visibility"))]
    candidates = [fn for fn in defined if fn.name.value == "main"] or public
    if len(candidates) != 1:
        names = ", ".join(f"@{fn.name.value}" for fn in candidates) or "no public function"
        raise CompileError(f"the module has {names}; name the entry function @main")
    return candidates[0]


def normalize_entry(module: Any) -> Any:
    """Rewrites the entry function in place, and returns it.

    Tokens are made and dropped inside the function, so effects keep their order within an
    execution, streams order executions, and one failure cannot poison the next call.
    """
    main = find_entry(module)
    with module.context, main.location:
        main.attributes["sym_name"] = ir.StringAttr.get("main")
        main.attributes["sym_visibility"] = ir.StringAttr.get("public")
        donors = _take_aliases(module, main)
        if any(map(_is_composite, [*main.type.inputs, *main.type.results])):
            _flatten(main)
        if donors:
            _mark_donors(main, donors)
        _drop_layouts(module, main)
    return main


def fix_shapes(main: Any, shapes: Sequence[tuple[int, ...]]) -> None:
    """Gives each dimension of the arguments that has no size the one in `shapes`."""
    arguments = list(main.entry_block.arguments)
    if not any(map(_is_open, main.type.inputs)):
        return
    if len(shapes) != len(arguments):
        raise CompileError(f"@main has {len(arguments)} inputs, got {len(shapes)}")
    with main.context, main.location, ir.InsertionPoint.at_block_begin(main.entry_block):
        for index, (argument, shape) in enumerate(zip(arguments, shapes, strict=True)):
            if not _is_open(declared := argument.type):
                continue
            pairs = zip(declared.shape, shape, strict=False)
            if declared.rank != len(shape) or any(0 <= own != given for own, given in pairs):
                raise CompileError(f"argument {index} of @main is a {declared}, got shape {shape}")
            argument.set_type(ir.RankedTensorType.get(shape, declared.element_type))
            # The ops that use it still expect the old type, until shapes are refined.
            widened = stablehlo.ConvertOp(declared, argument)
            argument.replace_all_uses_except(widened.result, widened.operation)
        type_ = ir.FunctionType.get([argument.type for argument in arguments], main.type.results)
        main.attributes["function_type"] = ir.TypeAttr.get(type_)


def attributes(operation: Any) -> dict[str, Any]:
    """An operation's attributes by name."""
    return {name: operation.attributes[name] for name in operation.attributes}


def argument_attributes(function: Any) -> list[dict[str, Any]]:
    """The attributes of each argument."""
    return _listed(function, "arg_attrs", len(function.type.inputs))


def donated_arguments(function: Any) -> tuple[int, ...]:
    """The indices of the arguments that are marked as donated."""
    return tuple(
        index
        for index, marks in enumerate(argument_attributes(function))
        if _ALIAS in marks or (_DONOR in marks and bool(marks[_DONOR]))
    )


def _listed(function: Any, name: str, count: int) -> list[dict[str, Any]]:
    if name not in function.attributes:
        return [{} for _ in range(count)]
    return [{a.name: a.attr for a in ir.DictAttr(marks)} for marks in function.attributes[name]]


def _is_open(type_: Any) -> bool:
    return isinstance(type_, ir.RankedTensorType) and not type_.has_static_shape


def _take_aliases(module: Any, main: Any) -> set[int]:
    """Removes the donation that a module from HLO states, and gives its flat positions."""
    listed = attributes(module.operation).get(_MODULE_ALIASES)
    if not listed:
        return set()
    del module.operation.attributes[_MODULE_ALIASES]
    arrays = [(i, *path) for i, type_ in enumerate(main.type.inputs) for path in _paths(type_)]
    aliases = [item["alias"] for item in listed]
    named = {(alias["parameter_number"].value, *alias["parameter_index"]) for alias in aliases}
    if all(len(path) == 2 and path[0] == 0 for path in named - set(arrays)):
        named = {path if path in arrays else path[1:] for path in named}  # one tuple, unpacked
    return {position for position, path in enumerate(arrays) if path in named}


def _paths(type_: Any) -> list[tuple[int, ...]]:
    """Where each array is in a value of this type."""
    if isinstance(type_, ir.TupleType):
        return [(i, *path) for i in range(type_.num_types) for path in _paths(type_.get_type(i))]
    return [] if _is_composite(type_) else [()]


def _mark_donors(main: Any, donors: set[int]) -> None:
    marks = argument_attributes(main)
    for index in donors - set(donated_arguments(main)):
        marks[index][_DONOR] = ir.BoolAttr.get(True)
    main.attributes["arg_attrs"] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, marks)))


def _drop_layouts(module: Any, main: Any) -> None:
    """Arguments come in the default layout, and XLA would misread them in the one named here."""
    for name in attributes(module.operation):
        if name.startswith("mhlo.xla_entry_computation_"):
            del module.operation.attributes[name]
    for name in ("arg_attrs", "res_attrs"):
        if name in main.attributes and _LAYOUT in str(main.attributes[name]):
            kept = [
                {k: v for k, v in marks.items() if k != _LAYOUT} for marks in _listed(main, name, 0)
            ]
            main.attributes[name] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, kept)))


def _is_composite(type_: Any) -> bool:
    return isinstance(type_, ir.TupleType) or str(type_) == "!stablehlo.token"


def _flatten(main: Any) -> None:
    block = main.entry_block
    old_arguments = list(block.arguments)
    old_marks = argument_attributes(main)
    old_result_marks = _listed(main, "res_attrs", len(main.type.results))
    marks: list[dict[str, Any]] = []

    def rebuild(type_: Any, own_marks: dict[str, Any]) -> Any:
        if isinstance(type_, ir.TupleType):
            return stablehlo.tuple([rebuild(type_.get_type(i), {}) for i in range(type_.num_types)])
        if _is_composite(type_):
            return stablehlo.after_all([])
        if own_marks.pop(_ALIAS, None) is not None:  # output indices are about to shift
            own_marks[_DONOR] = ir.BoolAttr.get(True)
        marks.append(own_marks)
        return block.add_argument(type_, main.location)

    with ir.InsertionPoint.at_block_begin(block):
        for argument, own_marks in zip(old_arguments, old_marks, strict=True):
            argument.replace_all_uses_with(rebuild(argument.type, own_marks))
    for _ in old_arguments:
        block.erase_argument(0)

    old_return = block.operations[len(block.operations) - 1]
    with ir.InsertionPoint(old_return):
        results = [
            (leaf, {} if _is_composite(value.type) else own_marks)
            for value, own_marks in zip(old_return.operands, old_result_marks, strict=True)
            for leaf in _leaves(value)
        ]
        func.ReturnOp([value for value, _ in results])
    old_return.erase()

    type_ = ir.FunctionType.get([a.type for a in block.arguments], [v.type for v, _ in results])
    main.attributes["function_type"] = ir.TypeAttr.get(type_)
    main.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(m) for m in marks])
    main.attributes["res_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(m) for _, m in results])


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value.type, ir.TupleType):
        for index in range(value.type.num_types):
            yield from _leaves(stablehlo.get_tuple_element(value, index))
    elif not _is_composite(value.type):
        yield value
