"""What a function's calls of jitted functions ask for. JAX forgets it inside another jit."""

from collections.abc import Mapping
from typing import Any

import jax
from jax.extend import core

from ifrt_py.core.errors import CompileError


def settings(jaxpr: Any, result: Any) -> dict[str, Any]:
    """Arguments for `jax.jit` that keep the donation and the memory kinds of the calls in `jaxpr`.

    They are for a function of its flat inputs, whose result has the structure `result`.
    """
    donated, placed = set(), {}
    for call in jaxpr.eqns:
        if call.primitive is not core.primitives.jit_p:
            continue
        given = call.params
        donated |= {id(v) for v, d in zip(call.invars, given["donated_invars"], strict=True) if d}
        for value, sharding in zip(
            [*call.invars, *call.outvars],
            [*given["in_shardings"], *given["out_shardings"]],
            strict=True,
        ):
            if has_memory_kind(sharding):
                placed[id(value)] = sharding
    inputs = [placed.get(id(value)) for value in jaxpr.invars]
    outputs = [placed.get(id(value)) for value in jaxpr.outvars[: result.num_leaves]]
    found = {
        "donate_argnums": [i for i, value in enumerate(jaxpr.invars) if id(value) in donated],
        "in_shardings": any(inputs) and tuple(inputs),
        "out_shardings": any(outputs) and result.unflatten(outputs),
    }
    return {name: value for name, value in found.items() if value}


def compiler_options(name: str, jaxpr: Any, lifted: Mapping[Any, dict[str, Any]]) -> dict[str, Any]:
    """The options of the jitted function that is all of `jaxpr`. `lifted` has each one's."""
    if not lifted:
        return {}
    whole = lifted.get(jaxpr.eqns[0].params.get("jaxpr")) if len(jaxpr.eqns) == 1 else None
    if whole is None or any(options != whole for options in lifted.values()):
        raise CompileError(
            f"{name}: only a part of it is jitted with the compiler_options "
            f"{next(iter(lifted.values()))}, and they would apply to the whole program; "
            "pass them to client.compile, in CompileOptions(compiler_options=...)"
        )
    return whole


def has_memory_kind(sharding: Any) -> bool:
    """Whether `sharding` names another memory than the device's own."""
    is_sharding = isinstance(sharding, jax.sharding.Sharding)
    return is_sharding and sharding.memory_kind not in (None, "device")
