"""Backends that a test defines for itself."""

import contextlib
import itertools
import warnings
from unittest import mock

import numpy as np

import ifrt_py as ifrt
from ifrt_py import backend
from ifrt_py.backend.registry import backends

X = np.ones(2, np.float32)
NUMBERS = itertools.count()


@contextlib.contextmanager
def registered(backend_class):
    """Registers a backend for the length of a block, so that other tests never see it."""
    with mock.patch.dict(backends._registered):
        yield ifrt.register_backend(backend_class).name


@contextlib.contextmanager
def options_set(name, **values):
    before = ifrt.get_options(name, list(values))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "option .* has no effect on")
        ifrt.set_options(name, values)
        try:
            yield
        finally:
            ifrt.set_options(name, before)


def toy(run=lambda args, launch: args, *, inline=False, asynchronous=False, **attributes):
    """Registers a backend around `run`, and gives its name. Use the fixture `own_registry`."""
    executable = type("Exe", (backend.Executable,), {"run": lambda _, *call: run(*call)})
    executable.inline, executable.asynchronous = inline, asynchronous
    options = (
        backend.Option("verbose", bool, default=False, per_call=True, help="Log."),
        backend.Option("low", int, default=0, minimum=0),
        backend.Option("high", int, default=0),
        backend.Option("level", str, default="O1", choices=("O1", "O2"), applies_to="compile"),
        backend.Option("share", float, default=0.5, applies_to="client"),
    )
    members = {"name": f"toy{next(NUMBERS)}", "options": options, **attributes}
    members["compile"] = lambda _, program, options: executable(program)
    return ifrt.register_backend(type("Toy", (backend.Backend,), members)).name


def compiled(name):
    client = ifrt.get_client(name)
    return client, client.compile(ifrt.Program.from_jax(abs, X))
