import numpy as np
import pytest

import ifrt_py as ifrt
from ifrt_py import backend
from ifrt_py.backend import registry


class Doubler(backend.Executable):
    def run(self, args, launch):
        return [args[0] * 2]

    def serialize(self):
        return b"native code"


@pytest.fixture
def toy(monkeypatch):
    """A backend with native code, which lists what it compiles and what it is given to load."""

    class Toy(backend.Backend):
        name = "toy"
        options = (backend.Option("level", int, default=0, help="Effort.", applies_to="compile"),)
        processor, platform = "first", "cpu"
        compiled, loaded = [], []

        def target(self):
            return {"processor": self.processor}

        def lower(self, program):
            return program.for_platform(self.platform)

        def compile(self, program, options):
            self.compiled.append(program)
            return Doubler(self.lower(program))

        def deserialize(self, native, program, options):
            self.loaded.append(native)
            return Doubler(program)

    monkeypatch.setitem(registry.backends._registered, "toy", Toy)
    return Toy


@pytest.fixture
def program():
    def double(inputs):
        return {"y": inputs["x"] * 2}

    return ifrt.Program.from_jax(double, {"x": np.zeros(2, np.float32)})
