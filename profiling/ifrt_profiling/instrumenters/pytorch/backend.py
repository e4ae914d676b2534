"""What stands for one of PyTorch's devices in the runtime."""

import sys
from collections.abc import Mapping

from ifrt_py import extend

_NO_OPS = "PyTorch's ops are its modules as the host times them, which is true only on a CPU"


class PyTorchBackend(extend.LibraryBackend):
    name = "pytorch"

    def target(self) -> Mapping[str, str]:
        return {"torch": str(sys.modules["torch"].__version__)}

    def obstacle_to_sampling(self) -> str | None:
        return None if self.is_processor else _NO_OPS


LIBRARY = extend.Library(PyTorchBackend)
